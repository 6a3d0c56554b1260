//! A validated load outlasts the loss of one target after another.

use rustix::process::Signal;
use zcstore_client::{Access, Disk, DiskOptions};
use zcstore_local_ceph::OSDS;
use zcstore_validated_load::ValidatedLoad;

use crate::rig::{Ceph, IMAGE_BYTES, Relay, Target, write};
use crate::servers::direct_options;

crate::on_ceph!(
    no_write_is_lost_in_a_series_of_kills_freezes_and_cuts,
    a_direct_client_loses_no_write_in_a_series_of_kills_freezes_and_cuts,
    a_direct_client_that_has_just_started_goes_to_the_holder_of_the_lock,
    targets_are_upgraded_in_turn_and_none_is_blocklisted,
    a_target_that_has_lost_only_the_cluster_gives_its_volume_up,
    long_series_a_frozen_monitor_and_osd_cause_no_failover,
);

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Freeze,
    Cut,
}

fn no_write_is_lost_in_a_series_of_kills_freezes_and_cuts(ceph: &mut Ceph) {
    run_series(ceph, |_, relay| relay.options(Access::Exclusive));
}

/// The relay only shows which target is active.
fn a_direct_client_loses_no_write_in_a_series_of_kills_freezes_and_cuts(ceph: &mut Ceph) {
    run_series(ceph, |targets, _| direct_options(targets));
}

/// A frozen or cut target is not restarted, and is the only one that the next round can go to.
fn run_series(ceph: &Ceph, options: fn(&[Target], &Relay) -> DiskOptions) {
    let rounds = std::env::var("ZCSTORE_TEST_FAILOVERS").map_or(6, |it| it.parse().unwrap());
    let image = ceph.new_image("");
    let (mut targets, relay) = ceph.pair(&image);
    let disk = Disk::open(&options(&targets, &relay)).unwrap();
    let mut load = ValidatedLoad::start(disk, IMAGE_BYTES, 1).unwrap();
    for fault in [Fault::Kill, Fault::Freeze, Fault::Cut].into_iter().cycle().take(rounds) {
        let active = relay.active(&targets);
        let target = &mut targets[active];
        load.checkpoint().unwrap();
        match fault {
            Fault::Kill => drop(target.stop(Signal::KILL)),
            Fault::Freeze => target.process.freeze(),
            Fault::Cut => target.machine.cut(),
        }
        println!("{fault:?}: {:?}", load.checkpoint().unwrap().longest);
        match fault {
            Fault::Kill => target.start_again(),
            Fault::Freeze => target.process.signal(Signal::CONT),
            Fault::Cut => target.machine.mend(),
        }
        relay.wait_for_paths(2);
        assert_ne!(relay.active(&targets), active);
    }
    assert!(load.finish().unwrap() == ceph.export(&image));
}

/// Each client's two links come up in a race. At the target that it prefers, a client that takes over
/// would break the other's lock.
fn a_direct_client_that_has_just_started_goes_to_the_holder_of_the_lock(ceph: &mut Ceph) {
    let image = ceph.new_image("");
    let targets = [(); 2].map(|()| ceph.target(&ceph.flags(&image)));
    let mut writers = vec![Disk::open(&direct_options(&targets[1..])).unwrap()];
    let (holder, blocklisted) = (ceph.lock(&image).unwrap()["locker"].take(), ceph.blocklisted());
    let mut options = direct_options(&targets);
    options.take_over = true;
    for value in 1..=10 {
        let writer = Disk::open(&options).unwrap();
        write(&writer, 0, &[value; 512]).unwrap();
        writers.push(writer);
    }
    assert!(!targets[0].process.log().contains("opened volume"));
    assert_eq!(ceph.lock(&image).unwrap()["locker"], holder);
    assert_eq!((&ceph.export(&image)[..512], ceph.blocklisted()), (&[10; 512][..], blocklisted));
}

fn targets_are_upgraded_in_turn_and_none_is_blocklisted(ceph: &mut Ceph) {
    let (image, blocklisted) = (ceph.new_image(""), ceph.blocklisted());
    let (mut targets, relay) = ceph.pair(&image);
    let mut load =
        ValidatedLoad::start(relay.open(Access::Exclusive).unwrap(), IMAGE_BYTES, 2).unwrap();
    for _ in 0..4 {
        let active = relay.active(&targets);
        load.checkpoint().unwrap();
        targets[active].stop(Signal::TERM).exited(0);
        println!("Stop: {:?}", load.checkpoint().unwrap().longest);
        targets[active].start_again();
        relay.wait_for_paths(2);
    }
    assert!(load.finish().unwrap() == ceph.export(&image));
    assert_eq!(ceph.blocklisted(), blocklisted);
}

fn a_target_that_has_lost_only_the_cluster_gives_its_volume_up(ceph: &mut Ceph) {
    let image = ceph.new_image("");
    let (targets, relay) = ceph.pair(&image);
    let mut load =
        ValidatedLoad::start(relay.open(Access::Exclusive).unwrap(), IMAGE_BYTES, 3).unwrap();
    let active = relay.active(&targets);
    load.checkpoint().unwrap();
    targets[active].machine.cut_from_cluster();
    println!("Cut from the cluster: {:?}", load.checkpoint().unwrap().longest);
    targets[active].process.logs("no Ceph monitor answers");
    assert!(load.finish().unwrap() == ceph.export(&image));
}

/// The write waits until the other monitors have held an election, and have marked the OSD down.
fn long_series_a_frozen_monitor_and_osd_cause_no_failover(ceph: &mut Ceph) {
    // With so many objects, every OSD has some.
    let image = ceph.new_image("--object-size 64K");
    let (targets, relay) = ceph.pair(&image);
    let (disk, blocklisted) = (relay.open(Access::Exclusive).unwrap(), ceph.blocklisted());
    let target = &targets[relay.active(&targets)];
    let (sockets, map) = (target.machine.run("ss -tn state established"), ceph.json("mon dump"));
    let monitor = map["mons"].as_array().unwrap().iter().find(|monitor| {
        sockets.contains(monitor["public_addrs"]["addrvec"][0]["addr"].as_str().unwrap())
    });
    let frozen = [&format!("mon.{}", monitor.unwrap()["name"].as_str().unwrap()), "osd.0"];
    // Ceph would believe only reports from two hosts.
    ceph.ceph("config set mon mon_osd_reporter_subtree_level osd").unwrap();

    frozen.iter().for_each(|daemon| ceph.signal(daemon, Signal::STOP).unwrap());
    let written = write(&disk, 0, &vec![1; IMAGE_BYTES]);
    frozen.iter().for_each(|daemon| ceph.signal(daemon, Signal::CONT).unwrap());
    ceph.wait_until_clean(OSDS, || true).unwrap();
    ceph.ceph("config rm mon mon_osd_reporter_subtree_level").unwrap();

    written.unwrap();
    assert!(!target.process.log().contains("no Ceph monitor answers"));
    assert_eq!((disk.outages().reconnects, ceph.blocklisted()), (0, blocklisted));
}
