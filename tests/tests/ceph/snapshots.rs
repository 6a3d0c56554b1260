//! Snapshots that a target makes of its image.

use rustix::process::Signal;
use zcstore_client::Access;
use zcstore_harness::wait_for;

use crate::rig::{Ceph, Relay, read, write};

crate::on_ceph!(
    a_snapshot_keeps_its_content_and_is_served_for_reading,
    writers_come_and_go_during_snapshots_and_nobody_is_blocklisted,
    a_snapshot_is_made_while_a_dead_target_has_the_lock,
    a_snapshot_does_not_wait_for_a_dead_standby,
);

fn a_snapshot_keeps_its_content_and_is_served_for_reading(ceph: &mut Ceph) {
    let image = ceph.new_image("");
    let (targets, relay) = ceph.pair(&image);
    let disk = relay.open(Access::Exclusive).unwrap();
    // At the target that has the lock, and at the one that does not.
    for (index, target) in targets.iter().enumerate() {
        write(&disk, 0, &[index as u8 + 1; 4096]).unwrap();
        target.admin(&format!("snapshot default s{index}")).exited(0);
    }
    write(&disk, 0, &[9; 4096]).unwrap();
    targets[0].admin("snapshot default s0").exited(1).logged("exists");
    assert_eq!(ceph.export(&format!("{image}@s0"))[..4096], [1; 4096]);

    let targets = [ceph.target(&ceph.flags(&format!("{image}@s1")))];
    let relay = Relay::new(&targets);
    let snapshot = relay.open(Access::ReadOnly).unwrap();
    assert!(snapshot.geometry().read_only);
    assert_eq!(read(&snapshot, 0, 4096), [2; 4096]);
    assert_eq!(disk.outages().reconnects, 0);
}

fn writers_come_and_go_during_snapshots_and_nobody_is_blocklisted(ceph: &mut Ceph) {
    let (image, blocklisted) = (ceph.new_image(""), ceph.blocklisted());
    let targets = [ceph.target(&ceph.flags(&image))];
    let relay = Relay::new(&targets);
    for round in 0..3 {
        let mut snapshot = targets[0].start_admin(&format!("snapshot default s{round}"));
        // The snapshot's own login has the lock for about a second, if this sees it at all.
        wait_for("the snapshot to start", || {
            let is_made = || ceph.rbd(&format!("info {image}@s{round}")).is_ok();
            (ceph.lock(&image).is_some() || is_made()).then_some(())
        });
        let disk = relay.take_over().unwrap();
        write(&disk, 0, &[1; 512]).unwrap();
        disk.close().unwrap();
        snapshot.wait().exited(0);
    }
    assert_eq!(ceph.blocklisted(), blocklisted);
}

fn a_snapshot_is_made_while_a_dead_target_has_the_lock(ceph: &mut Ceph) {
    let image = ceph.new_image("");
    let mut targets = [ceph.target(&ceph.flags(&image))];
    let mut relay = Relay::new(&targets);
    let disk = relay.open(Access::Exclusive).unwrap();
    write(&disk, 0, &[1; 512]).unwrap();
    targets[0].stop(Signal::KILL);
    relay.process.stop();

    // An entry ends its watch, which saves the half minute that Ceph would take to notice.
    let address = ceph.lock(&image).unwrap()["address"].as_str().unwrap().to_owned();
    ceph.ceph(&format!("osd blocklist add {address}")).unwrap();
    wait_for("its watch to end", || (!ceph.watchers(&image).contains(&address)).then_some(()));
    ceph.let_short_entries_lapse();

    targets[0].start_again();
    targets[0].admin("snapshot default s").exited(0);
    assert_eq!(ceph.export(&format!("{image}@s"))[..512], [1; 512]);
    assert!(ceph.blocklist().contains_key(&address) && ceph.short_entries().is_empty());
}

fn a_snapshot_does_not_wait_for_a_dead_standby(ceph: &mut Ceph) {
    let image = ceph.new_image("");
    let mut targets = [(); 2].map(|()| ceph.target(&ceph.flags(&image)));
    let relays = [Relay::new(&targets[..1]), Relay::new(&targets[1..])];
    let disk = relays[0].open(Access::Exclusive).unwrap();
    let _reader = relays[1].open(Access::ReadOnly).unwrap();
    targets[1].stop(Signal::KILL);

    let mut snapshot = targets[0].start_admin("snapshot default s");
    write(&disk, 0, &[1; 512]).unwrap();
    snapshot.wait().exited(0);
    let dead = format!("{}:", targets[1].machine.host);
    assert!(ceph.watchers(&image).contains(&dead), "it has waited until Ceph noticed");
    assert_eq!(disk.outages().reconnects, 0);
}
