//! What is deleted, moved or cut short under a target. librbd would answer with zeros.

use rustix::process::Signal;
use zcstore_client::{Access, Cause, Disk, Error};
use zcstore_harness::{noise, wait_for};

use crate::rig::{Ceph, IMAGE_BYTES, MIB, read, try_read, write};

crate::on_ceph!(
    no_read_of_a_snapshot_is_wrong_while_that_is_deleted,
    a_deleted_snapshot_shows_no_holes_and_its_namesake_is_another_volume,
    a_renamed_snapshot_keeps_its_readers_and_gets_no_more,
    an_image_that_nobody_watches_is_deleted_or_shrunk_under_its_reader,
    an_image_is_deleted_while_its_readers_target_is_frozen,
    nothing_succeeds_once_a_data_pool_has_been_deleted,
    a_clone_needs_its_parents_pool_until_it_is_flattened,
    a_shrunk_image_ends_its_clients,
    a_standby_tells_what_has_become_of_its_image,
    an_image_is_copied_whole_at_each_stage_of_a_migration,
);

#[track_caller]
fn fails_with<T>(result: Result<T, Error>, message: &str) {
    let Err(error) = result else { panic!("it has succeeded") };
    assert!(error.to_string().contains(message), "no '{message}' in: {error}");
}

/// Reads all of `data` again and again during `change`, until a read fails with this message.
fn reads_right_until_it_fails(disk: &Disk, data: &[u8], message: &str, change: impl Fn() + Sync) {
    std::thread::scope(|scope| {
        scope.spawn(&change);
        let failure = wait_for("a read to fail", || {
            try_read(disk, 0, data.len()).map(|found| assert!(found == data, "wrong bytes")).err()
        });
        fails_with::<()>(Err(failure), message);
    });
}

/// The name and the data of a snapshot whose image has since been overwritten.
fn outdated_snapshot(ceph: &Ceph) -> (String, Vec<u8>) {
    let data = noise(1, MIB);
    let image = ceph.import("", &data);
    ceph.rbd(&format!("snap create {image}@night")).unwrap();
    ceph.rbd(&format!("bench --io-type write --io-size 1M --io-total 1M {image}")).unwrap();
    (format!("{image}@night"), data)
}

fn no_read_of_a_snapshot_is_wrong_while_that_is_deleted(ceph: &mut Ceph) {
    let (snapshot, data) = outdated_snapshot(ceph);
    let (_targets, relay) = ceph.serve(&ceph.flags(&snapshot));
    let disk = relay.open_impatiently(Access::ReadOnly);
    reads_right_until_it_fails(&disk, &data, "has no snapshot", || {
        ceph.rbd(&format!("snap rm {snapshot}")).unwrap();
    });
}

fn a_deleted_snapshot_shows_no_holes_and_its_namesake_is_another_volume(ceph: &mut Ceph) {
    let (snapshot, _) = outdated_snapshot(ceph);
    let (_targets, relay) = ceph.serve(&ceph.flags(&snapshot));
    let disk = relay.open(Access::ReadOnly).unwrap();
    ceph.rbd(&format!("snap rm {snapshot}")).unwrap();
    ceph.rbd(&format!("snap create {snapshot}")).unwrap();
    disk.extents(0, MIB as u64).unwrap_err();
    assert_eq!(try_read(&disk, 0, 512).unwrap_err().cause(), Cause::OtherVolume);
    assert!(read(&relay.open(Access::ReadOnly).unwrap(), 0, MIB) == ceph.export(&snapshot));
}

fn a_renamed_snapshot_keeps_its_readers_and_gets_no_more(ceph: &mut Ceph) {
    let (snapshot, data) = outdated_snapshot(ceph);
    let (_targets, relay) = ceph.serve(&ceph.flags(&snapshot));
    let disk = relay.open(Access::ReadOnly).unwrap();
    ceph.rbd(&format!("snap rename {snapshot} {snapshot}ly")).unwrap();
    ceph.rbd(&format!("snap create {snapshot}")).unwrap();
    fails_with(relay.open(Access::ReadOnly), "renamed to 'nightly'");
    assert!(read(&disk, 0, MIB) == data && disk.outages().reconnects == 0);
}

fn an_image_that_nobody_watches_is_deleted_or_shrunk_under_its_reader(ceph: &mut Ceph) {
    let (user, data) = (ceph.reading_user(), noise(1, MIB));
    for (command, message) in
        [("rm", "the image has been"), ("resize -s 4K --allow-shrink", "shrunk")]
    {
        let image = ceph.import("", &data);
        let (_targets, relay) = ceph.serve(&format!("--rbd {image} {user}"));
        let disk = relay.open_impatiently(Access::ReadOnly);
        ceph.rbd(&format!("{command} {image}")).unwrap();
        fails_with(try_read(&disk, 0, MIB), message);
    }
}

/// It waits half a minute, until Ceph has ended the target's watch.
fn an_image_is_deleted_while_its_readers_target_is_frozen(ceph: &mut Ceph) {
    let data = noise(1, MIB);
    let image = ceph.import("", &data);
    let (targets, relay) = ceph.serve(&ceph.flags(&image));
    let disk = relay.open_impatiently(Access::ReadOnly);
    assert!(read(&disk, 0, MIB) == data);
    // The relay would otherwise give the target up.
    relay.process.freeze();
    targets[0].process.freeze();
    wait_for("its watch to end", || ceph.watchers(&image).contains("none").then_some(()));
    ceph.rbd(&format!("rm {image}")).unwrap();
    targets[0].process.signal(Signal::CONT);
    relay.process.signal(Signal::CONT);
    fails_with(try_read(&disk, 0, MIB), "has been deleted");
}

fn nothing_succeeds_once_a_data_pool_has_been_deleted(ceph: &mut Ceph) {
    let (pool, data) = (ceph.new_pool(), noise(1, MIB));
    let images = [(); 2].map(|()| ceph.import(&format!("--data-pool {pool}"), &data));
    let stacks = images.map(|image| ceph.serve(&ceph.flags(&image)));
    let reader = stacks[0].1.open_impatiently(Access::ReadOnly);
    let writer = stacks[1].1.open_impatiently(Access::Exclusive);
    write(&writer, 0, &[1; 512]).unwrap();
    reads_right_until_it_fails(&reader, &data, "has been deleted", || ceph.delete_pool(&pool));
    fails_with(write(&writer, 0, &[2; 512]), "has been deleted");
}

fn a_clone_needs_its_parents_pool_until_it_is_flattened(ceph: &mut Ceph) {
    let (pool, data) = (ceph.new_pool(), noise(1, MIB));
    let base = ceph.import(&format!("--data-pool {pool}"), &data);
    let child = ceph.clone_of(&base);
    let grandchild = ceph.clone_of(&child);
    let stacks = [&child, &grandchild].map(|image| ceph.serve(&ceph.flags(image)));
    let [flattened, orphan] =
        stacks.each_ref().map(|(_, relay)| relay.open_impatiently(Access::ReadOnly));
    // The snapshot under the grandchild goes on needing the base.
    ceph.rbd(&format!("feature disable {child} deep-flatten")).unwrap();
    ceph.rbd(&format!("flatten {child}")).unwrap();
    reads_right_until_it_fails(&orphan, &data, "has been deleted", || ceph.delete_pool(&pool));
    assert!(read(&flattened, 0, MIB) == data && flattened.outages().reconnects == 0);
}

fn a_shrunk_image_ends_its_clients(ceph: &mut Ceph) {
    let image = ceph.import("", &noise(1, IMAGE_BYTES));
    let (targets, relay) = ceph.serve(&ceph.flags(&image));
    let disk = relay.open(Access::Exclusive).unwrap();
    ceph.rbd(&format!("resize --size 8 --allow-shrink {image}")).unwrap();
    targets[0].process.logs("has been shrunk");
    fails_with(write(&disk, 8 * MIB - 512, &[1; 1024]), "shrunk");
    assert_eq!(relay.take_over().unwrap().geometry().capacity, 8 * MIB as u64);
}

fn a_standby_tells_what_has_become_of_its_image(ceph: &mut Ceph) {
    let image = ceph.new_image("");
    let (_targets, relay) = ceph.serve(&ceph.flags(&image));
    relay.open(Access::ReadOnly).unwrap().close().unwrap();
    for (command, fate) in [
        (format!("rename {image} {image}-new"), "has been renamed to"),
        (format!("trash mv {image}-new"), "has been moved to the trash"),
        ("trash purge rbd".into(), "has been deleted"),
    ] {
        ceph.rbd(&command).unwrap();
        fails_with(relay.open(Access::ReadOnly), fate);
    }
}

fn an_image_is_copied_whole_at_each_stage_of_a_migration(ceph: &mut Ceph) {
    let data = noise(1, IMAGE_BYTES);
    let image = ceph.import("", &data);
    let (_targets, relay) = ceph.serve(&ceph.flags(&image));
    for stage in ["prepare --data-pool ec", "execute", "commit"] {
        wait_for("the image to be let go", || ceph.rbd(&format!("migration {stage} {image}")).ok());
        assert!(ceph.get(&relay) == data, "after {stage}");
    }
}
