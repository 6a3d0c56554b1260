//! Snapshots, and copies of a volume that is being written.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::TryRecvError;

use zcstore_client::{Access, Queue, Request};
use zcstore_harness::{
    Backend, BlockingIo, FileSystem, PATIENCE, Route, Stack, Wire, complete, wait_for,
};

use crate::rig::{Servers, assert_works};

fn a_hold_waits_for_the_writes_in_the_volume_and_lets_no_other_in(route: Route) {
    let (stack, volume) = Stack::late(Backend::plain(route));
    let connection = stack.connect();
    let mut reader =
        BlockingIo::new(stack.connect_with(|it| it.access = Access::ReadOnly).unwrap(), 4096);
    let write = |queue: &mut Queue, byte| {
        let mut buffer = connection.lend(1, 4096).unwrap().remove(0);
        buffer.fill(byte);
        queue.submit(Request::write(0, buffer)).unwrap();
        queue.poll(&mut Vec::new());
    };
    let hold = || {
        let served = stack.volume.clone();
        stack.handle.call(move |it| it.hold_writes(&served)).unwrap()
    };
    let mut early = connection.open_queue(2).unwrap();
    volume.set_stalled(true);
    write(&mut early, 1);
    wait_for("the write to reach the volume", || {
        (early.poll(&mut Vec::new()) + volume.jobs() == 1).then_some(())
    });

    let held = hold().unwrap();
    assert!(hold().is_err());
    // This takes several turns of the workers that were given the order.
    let mut late = connection.open_queue(1).unwrap();
    assert_eq!(held.try_recv(), Err(TryRecvError::Empty));
    volume.set_stalled(false);
    held.recv_timeout(PATIENCE).unwrap();
    assert_eq!(complete(&mut early)[0].result, Ok(()));

    [&mut early, &mut late].into_iter().for_each(|queue| write(queue, 2));
    for _ in 0..100 {
        assert_eq!(early.poll(&mut Vec::new()) + late.poll(&mut Vec::new()), 0);
        assert_eq!(reader.read(0, 4096).unwrap(), [1; 4096]);
    }
    let served = stack.volume.clone();
    stack.handle.call(move |it| it.resume_writes(&served)).unwrap();
    assert_eq!([&mut early, &mut late].map(|it| complete(it).remove(0).result), [Ok(()), Ok(())]);
    assert_eq!(reader.read(0, 4096).unwrap(), [2; 4096]);
}

#[test]
fn a_snapshot_that_cannot_be_made_says_why_and_leaves_nothing() {
    let servers = Servers::new();
    let (mut user, files) = (servers.connect("ann", "disk"), servers.site.files());
    for (command, status, complaint) in [
        ("nowhere copy.img", 2, "there is no volume 'nowhere'"),
        ("db copy.img", 1, "it is not in a file"),
        ("disk disk.img", 1, "disk.img exists"),
        ("disk no/folder.img", 1, "cannot create"),
    ] {
        servers.admin("target", &format!("snapshot {command}")).exited(status).logged(complaint);
    }
    servers.admin("relay", "snapshot disk copy.img").exited(2).logged("a relay has no volumes");
    assert_eq!(servers.site.files(), files);
    assert_works(&mut user);
}

#[test]
fn a_snapshot_by_copying_is_of_one_moment() {
    let memory = zcstore_harness::tempdir_in("/dev/shm").unwrap();
    snapshots_are_of_one_moment_although_writes_go_on(memory.path());
}

#[test]
#[ignore = "needs root, loop devices, ext4 and XFS"]
fn as_root_a_snapshot_is_of_one_moment_with_and_without_reflinks() {
    for kind in ["ext4", "xfs"] {
        snapshots_are_of_one_moment_although_writes_go_on(&FileSystem::new(kind, 400 << 20).path);
    }
}

/// The load writes 1, 2, 3 and so on, one at a time and all over the volume. So whatever one moment
/// has held is told by its highest number.
fn snapshots_are_of_one_moment_although_writes_go_on(folder: &Path) {
    const BYTES: usize = (16 << 20) + 512;
    const PLACES: u64 = 129;
    let offset_of = |number: u64| (number * 50 % PLACES) << 17;
    let site = crate::site::Site::new("");
    let flags = format!(
        "--backing-file {}/disk.img --capacity {BYTES} --volatile --admin-socket {}",
        folder.display(),
        site.path("admin")
    );
    let servers = zcstore_harness::Deployment::with_flags(Wire::Shm, &flags, "");
    let (mut io, acknowledged) = (BlockingIo::new(servers.connect(), 512), AtomicU64::new(0));
    let check = |round| {
        let least = wait_for("a write to each place", || {
            Some(acknowledged.load(SeqCst)).filter(|&it| it > PLACES)
        });
        crate::rig::admin(&site.path("admin"), &format!("snapshot default {round}.img")).exited(0);
        let copy = std::fs::read(folder.join(format!("{round}.img"))).unwrap();
        let number_at =
            |place| u64::from_le_bytes(*copy[offset_of(place) as usize..].first_chunk().unwrap());
        let mut numbers: Vec<_> = (0..PLACES).map(number_at).collect();
        numbers.sort_unstable();
        let last = *numbers.last().unwrap();
        assert!(last >= least && copy.len() == BYTES);
        assert_eq!(numbers, Vec::from_iter(last + 1 - PLACES..=last));
    };
    std::thread::scope(|scope| {
        let snapshots = scope.spawn(|| (0..5).for_each(check));
        for number in (1_u64..).take_while(|_| !snapshots.is_finished()) {
            io.write(offset_of(number), &number.to_le_bytes().repeat(64)).unwrap();
            acknowledged.store(number, SeqCst);
        }
    });
}

#[test]
fn get_minds_only_a_writer_of_its_own_volume() {
    let servers = Servers::new();
    let get = |volume| {
        servers.tool(&format!("get {} --volume {volume}", servers.site.path("copy"))).wait()
    };
    let _others =
        (servers.connect("bob", "db"), servers.open_disk("ann", "disk", Access::ReadOnly).unwrap());
    get("db").exited(1).logged("writer");
    get("disk").exited(0);
}

crate::on_routes!(a_hold_waits_for_the_writes_in_the_volume_and_lets_no_other_in);
