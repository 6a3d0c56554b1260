//! Other users of an image: `rbd` commands, and targets that do not list themselves as holders.

use rustix::process::Signal;
use zcstore_client::{Access, Cause, Disk};
use zcstore_harness::{Process, wait_for};

use crate::rig::{Ceph, Relay, read, write};

crate::on_ceph!(
    a_target_that_restarts_during_a_flatten_is_handed_the_lock,
    a_silent_strangers_lock_is_broken_only_for_a_take_over,
    an_unlisted_target_keeps_its_lock_until_a_take_over,
    writes_stop_when_the_lock_is_disabled,
    a_clone_and_a_copy_inherit_no_claim_and_no_holder,
    a_listed_peer_is_given_time_to_leave,
);

/// A clone with so many objects that no test sees the end of its flattening. The parent has no
/// object map, since `rbd` is slow to yield the lock while it skips objects that a map calls absent.
fn vast_clone(ceph: &Ceph) -> String {
    let parent = ceph.new_image("--object-size 4K --image-feature layering,exclusive-lock");
    ceph.rbd(&format!("resize --size 16G {parent}")).unwrap();
    ceph.clone_of(&parent)
}

fn start_flatten(ceph: &Ceph, image: &str) -> Process {
    let arguments = ["flatten", "--rbd-concurrent-management-ops=1", image];
    let flatten = Process::spawn(&mut ceph.command("rbd", arguments));
    wait_for("the command to take the lock", || ceph.lock(image));
    flatten
}

fn a_target_that_restarts_during_a_flatten_is_handed_the_lock(ceph: &mut Ceph) {
    let (image, blocklisted) = (vast_clone(ceph), ceph.blocklisted());
    let mut targets = [ceph.target(&ceph.flags(&image))];
    let relay = Relay::new(&targets);
    let disk = relay.open(Access::Exclusive).unwrap();
    write(&disk, 0, &[1; 512]).unwrap();
    targets[0].stop(Signal::TERM).exited(0);
    let _flatten = start_flatten(ceph, &image);

    targets[0].start_again();
    write(&disk, 512, &[1; 512]).unwrap();
    // The command asks for the lock back at once, so one hand-over may be luck.
    for _ in 0..10 {
        targets[0].stop(Signal::TERM).exited(0);
        wait_for("the command to take the lock back", || ceph.lock(&image));
        targets[0].start_again();
        write(&disk, 512, &[1; 512]).unwrap();
    }
    assert_eq!((read(&disk, 0, 1024), ceph.blocklisted()), (vec![1; 1024], blocklisted));
    assert!(ceph.rbd(&format!("info {image}")).unwrap().contains("parent"), "it had ended");
}

fn a_silent_strangers_lock_is_broken_only_for_a_take_over(ceph: &mut Ceph) {
    let (image, blocklisted) = (vast_clone(ceph), ceph.blocklisted());
    let targets = [ceph.target(&ceph.flags(&image))];
    let (relay, flatten) = (Relay::new(&targets), start_flatten(ceph, &image));
    flatten.freeze();
    assert_eq!(relay.open(Access::Exclusive).unwrap_err().cause(), Cause::Locked);
    assert_eq!(ceph.blocklisted(), blocklisted);
    write(&relay.take_over().unwrap(), 0, &[1; 512]).unwrap();
    assert_eq!((ceph.blocklisted(), ceph.short_entries()), (blocklisted + 1, vec![]));
}

/// Release 1f41fcf's targets are not listed.
fn an_unlisted_target_keeps_its_lock_until_a_take_over(ceph: &mut Ceph) {
    let (image, blocklisted) = (ceph.new_image(""), ceph.blocklisted());
    let targets = [(); 2].map(|()| ceph.target(&ceph.flags(&image)));
    let relays = [Relay::new(&targets[..1]), Relay::new(&targets[1..])];
    let first = relays[0].open(Access::ReadWrite).unwrap();
    let [key] = &ceph.keys(&image, "zcstore.holder.")[..] else { panic!("not one holder") };
    ceph.rbd(&format!("image-meta remove {image} {key}")).unwrap();

    assert_eq!(relays[1].open(Access::ReadWrite).unwrap_err().cause(), Cause::Locked);
    write(&first, 0, &[1; 512]).unwrap();
    assert_eq!((first.outages().reconnects, ceph.blocklisted()), (0, blocklisted));
    let second = relays[1].take_over().unwrap();
    write(&first, 0, &[2; 512]).unwrap_err();
    assert_eq!((read(&second, 0, 512), ceph.blocklisted()), (vec![1; 512], blocklisted + 1));
}

fn writes_stop_when_the_lock_is_disabled(ceph: &mut Ceph) {
    let image = ceph.new_image("--image-feature exclusive-lock");
    let targets = [ceph.target(&ceph.flags(&image))];
    let relay = Relay::new(&targets);
    let disk = relay.open_impatiently(Access::ReadWrite);
    write(&disk, 0, &[1; 512]).unwrap();
    ceph.rbd(&format!("feature disable {image} exclusive-lock")).unwrap();
    targets[0].process.logs("exclusive-lock has been disabled");

    for error in
        [write(&disk, 0, &[2; 512]).unwrap_err(), relay.open(Access::ReadWrite).unwrap_err()]
    {
        assert!(error.to_string().contains("rbd feature enable"), "{error}");
    }
    assert_eq!(ceph.export(&image)[..512], [1; 512]);
    ceph.rbd(&format!("feature enable {image} exclusive-lock")).unwrap();
    write(&relay.open(Access::ReadWrite).unwrap(), 0, &[3; 512]).unwrap();
}

fn a_clone_and_a_copy_inherit_no_claim_and_no_holder(ceph: &mut Ceph) {
    let (image, blocklisted) = (ceph.new_image(""), ceph.blocklisted());
    let targets = [ceph.target(&ceph.flags(&image))];
    let relay = Relay::new(&targets);
    let _export = relay.export(&ceph.path("parent"));
    let copy = format!("{image}-copy");
    ceph.rbd(&format!("copy {image} {copy}")).unwrap();

    for child in [ceph.clone_of(&image), copy] {
        assert_eq!(ceph.keys(&child, "zcstore."), ceph.keys(&image, "zcstore."));
        let targets = [ceph.target(&ceph.flags(&child))];
        write(&Relay::new(&targets).open(Access::Exclusive).unwrap(), 0, &[1; 512]).unwrap();
    }
    assert_eq!(ceph.blocklisted(), blocklisted);
}

/// Each target lists itself before it asks for the lock, so the winner finds the loser on the list.
fn a_listed_peer_is_given_time_to_leave(ceph: &mut Ceph) {
    let (image, blocklisted) = (ceph.new_image(""), ceph.blocklisted());
    let targets = [(); 2].map(|()| ceph.target(&ceph.flags(&image)));
    let relays = [Relay::new(&targets[..1]), Relay::new(&targets[1..])];
    let options = relays.each_ref().map(|relay| relay.options(Access::Exclusive));
    for _ in 0..10 {
        let disks = std::thread::scope(|scope| {
            let racers = options.each_ref().map(|options| scope.spawn(|| Disk::open(options)));
            racers.map(|racer| racer.join().unwrap())
        });
        assert!(disks.iter().any(Result::is_err));
        disks.into_iter().flatten().for_each(|disk| disk.close().unwrap());
    }
    assert_eq!(ceph.blocklisted(), blocklisted);
    wait_for("an empty list", || ceph.keys(&image, "zcstore.holder.").is_empty().then_some(()));
}
