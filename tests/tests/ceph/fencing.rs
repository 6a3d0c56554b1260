//! Whoever has lost an image stays out of it.

use rustix::process::Signal;
use zcstore_client::{Access, Cause, Request};
use zcstore_harness::{PATIENCE, wait_for};

use crate::rig::{Ceph, IMAGE_BYTES, MIB, Relay, read, write};

crate::on_ceph!(
    a_target_that_wakes_with_writes_queued_changes_nothing,
    an_evicted_client_cannot_return_through_the_other_target,
    a_replaced_client_cannot_return_through_the_other_target,
    of_two_relays_with_one_target_each_only_one_writes,
    a_reader_at_a_deposed_target_sees_the_new_data,
    a_killed_exports_claim_is_shown_and_released_at_the_other_target,
    records_of_version_1_are_read,
);

fn a_target_that_wakes_with_writes_queued_changes_nothing(ceph: &mut Ceph) {
    let image = ceph.new_image("");
    let (mut targets, relay) = ceph.pair(&image);
    let disk = relay.open(Access::Exclusive).unwrap();
    let (buffers, mut queue) = (disk.lend(16, 4096).unwrap(), disk.open_queue(16).unwrap());
    write(&disk, 0, &vec![1; IMAGE_BYTES]).unwrap();
    let frozen = relay.active(&targets);
    targets[frozen].process.freeze();

    // These wait in its socket with their payloads, and are then carried out by the other target.
    for (index, mut buffer) in buffers.into_iter().enumerate() {
        buffer.fill(2);
        queue.submit(Request::write((index * MIB) as u64, buffer)).unwrap();
    }
    let mut completions = Vec::new();
    while completions.len() < 16 {
        assert!(queue.wait(&mut completions, PATIENCE) > 0);
    }
    assert!(completions.iter().all(|it| it.result.is_ok()));
    write(&disk, 0, &vec![3; IMAGE_BYTES]).unwrap();

    let host = format!("{}:", targets[frozen].machine.host);
    assert!(ceph.blocklist().keys().any(|address| address.starts_with(&host)));
    assert!(!ceph.short_entries().iter().any(|address| address.starts_with(&host)));

    targets[frozen].process.signal(Signal::CONT);
    targets[frozen].process.logs("going on as a standby");
    // Once it serves again, it has done all that it was going to do with them.
    relay.wait_for_paths(2);
    targets[1 - frozen].stop(Signal::TERM).exited(0);
    assert!(read(&disk, 0, IMAGE_BYTES) == vec![3; IMAGE_BYTES]);
    assert!(ceph.export(&image) == vec![3; IMAGE_BYTES]);
}

fn an_evicted_client_cannot_return_through_the_other_target(ceph: &mut Ceph) {
    let image = ceph.new_image("");
    let (mut targets, relay) = ceph.pair(&image);
    let disk = relay.open(Access::Exclusive).unwrap();
    write(&disk, 0, &[1; 512]).unwrap();
    let active = relay.active(&targets);

    let id = &targets[active].connection("default").unwrap()["id"];
    // So that only the image can tell the client that it was evicted.
    relay.process.freeze();
    targets[active].admin(&format!("evict {id}")).exited(0);
    targets[active].stop(Signal::KILL);

    let relay = relay.restarted(&targets);

    assert_eq!(write(&disk, 0, &[2; 512]).unwrap_err().cause(), Cause::Evicted);
    assert_eq!(read(&relay.open(Access::ReadOnly).unwrap(), 0, 512), [1; 512]);
}

fn a_replaced_client_cannot_return_through_the_other_target(ceph: &mut Ceph) {
    let image = ceph.new_image("");
    let (mut targets, relay) = ceph.pair(&image);
    let old = relay.open(Access::Exclusive).unwrap();
    write(&old, 0, &[1; 512]).unwrap();
    // It hears nothing of its replacement, and then has only the other target left.
    let active = relay.active(&targets);
    relay.process.freeze();
    let rival = Relay::new(&targets[active..=active]);
    let new = rival.take_over().unwrap();
    write(&new, 0, &[2; 512]).unwrap();
    targets[active].stop(Signal::KILL);
    let (blocklisted, _relay) = (ceph.blocklisted(), relay.restarted(&targets));

    assert_eq!(write(&old, 0, &[3; 512]).unwrap_err().cause(), Cause::TakenOver);
    assert_eq!((&ceph.export(&image)[..512], ceph.blocklisted()), (&[2; 512][..], blocklisted));
}

fn of_two_relays_with_one_target_each_only_one_writes(ceph: &mut Ceph) {
    let image = ceph.new_image("");
    let targets = [(); 2].map(|()| ceph.target(&ceph.flags(&image)));
    let relays = [Relay::new(&targets[..1]), Relay::new(&targets[1..])];
    let (first, blocklisted) = (relays[0].open(Access::Exclusive).unwrap(), ceph.blocklisted());
    for access in [Access::Exclusive, Access::ReadWrite] {
        relays[1].open(access).unwrap_err();
    }
    write(&first, 0, &[1; 512]).unwrap();
    assert_eq!((first.outages().reconnects, ceph.blocklisted()), (0, blocklisted));

    let second = relays[1].take_over().unwrap();
    write(&second, 0, &[2; 512]).unwrap();
    assert_eq!(write(&first, 0, &[3; 512]).unwrap_err().cause(), Cause::TakenOver);
    assert_eq!(read(&second, 0, 512), [2; 512]);
    assert_eq!((second.outages().reconnects, ceph.blocklisted()), (0, blocklisted + 1));
}

/// The former holder's object map still says that the block was never written.
fn a_reader_at_a_deposed_target_sees_the_new_data(ceph: &mut Ceph) {
    let image = ceph.new_image("");
    let targets = [(); 2].map(|()| ceph.target(&ceph.flags(&image)));
    let relays = [Relay::new(&targets[..1]), Relay::new(&targets[1..])];
    let (old, reader) =
        (relays[0].open(Access::Exclusive).unwrap(), relays[0].open(Access::ReadOnly).unwrap());
    write(&old, 0, &[1; 512]).unwrap();
    targets[0].process.freeze();
    write(&relays[1].take_over().unwrap(), 8 * MIB, &[2; 512]).unwrap();
    targets[0].process.signal(Signal::CONT);
    assert_eq!(read(&reader, 8 * MIB, 512), [2; 512]);
    write(&old, 0, &[3; 512]).unwrap_err();
    assert_eq!(ceph.export(&image)[..512], [1; 512]);
}

fn a_killed_exports_claim_is_shown_and_released_at_the_other_target(ceph: &mut Ceph) {
    let (image, blocklisted) = (ceph.new_image(""), ceph.blocklisted());
    let targets = [(); 2].map(|()| ceph.target(&ceph.flags(&image)));
    let relays = [Relay::new(&targets[..1]), Relay::new(&targets[1..])];
    drop(relays[0].export(&ceph.path("export")));
    wait_for("the standby to notice by itself", || {
        let listed = targets[1].admin("connections --output-format json").exited(0).json();
        listed["away"].get(0).cloned()
    });
    assert!(ceph.watchers(&image).contains("none"));

    assert_eq!(relays[1].open(Access::Exclusive).unwrap_err().cause(), Cause::Claimed);
    targets[1].admin("release default").exited(0);
    write(&relays[0].open(Access::Exclusive).unwrap(), 0, &[1; 512]).unwrap();
    assert_eq!(ceph.blocklisted(), blocklisted);
}

/// Both records are rewritten as release 1f41fcf would have stored them, while no target runs.
fn records_of_version_1_are_read(ceph: &mut Ceph) {
    let image = ceph.new_image("");
    let mut targets = [ceph.target(&ceph.flags(&image))];
    let relay = Relay::new(&targets);
    let writer = relay.open(Access::Exclusive).unwrap();
    targets[0].stop(Signal::TERM).exited(0);
    let set = |key: &str, line: String| ceph.run("rbd", ["image-meta", "set", &image, key, &line]);
    let claim = ceph.rbd(&format!("image-meta get {image} zcstore.claim")).unwrap();
    let words: Vec<_> = claim.split(' ').collect();
    let (generation, client, epoch) = (words[2], words[7], words[8]);

    set("zcstore.claim", format!("zcstore-claim-1 client {generation} {client} {epoch}\n"))
        .unwrap();
    targets[0].start_again();
    write(&writer, 0, &[1; 512]).unwrap();

    targets[0].stop(Signal::TERM).exited(0);
    set(&format!("zcstore.evicted.{client}"), format!("zcstore-evicted-1 {client}\n")).unwrap();
    targets[0].start_again();
    assert_eq!(write(&writer, 0, &[2; 512]).unwrap_err().cause(), Cause::Evicted);
}
