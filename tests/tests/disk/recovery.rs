//! A disk whose relay, target or claim is lost.

use std::fs::File;
use std::time::Duration;

use rustix::process::Signal;
use zcstore_client::{Cause, Disk, DiskFile, DiskStatus, Error, Request, StateFile};
use zcstore_harness::{Route, wait_for};

use crate::rig::{CAPACITY, FILE, MEMORY, Rig};
use crate::{complete, open, options, run};

fn resize(rig: &mut Rig, bytes: usize, flags: &str) {
    rig.servers.target.freeze();
    let file = File::options().write(true).open(rig.folder.path("disk.img")).unwrap();
    file.set_len(bytes as u64).unwrap();
    rig.restart_target(&format!("--backing-file disk.img {flags}"));
}

fn it_goes_on_with_a_volume_that_has_grown_or_changed_its_blocks_and_not_one_that_has_shrunk(
    route: Route,
) {
    let mut rig = Rig::on(route, &format!("{FILE} --block-size 512"));
    let disk = open(rig.options());
    let mut file = DiskFile::new(&disk).unwrap();
    file.write_at(&[1; 512], 512).unwrap();
    assert_eq!(file.write_at(&[2], CAPACITY as u64).unwrap_err().cause(), Cause::Invalid);

    resize(&mut rig, 2 * CAPACITY, "--block-size 4096");
    file.write_at(&[3; 512], 1024).unwrap();
    assert_eq!((disk.geometry().capacity, disk.geometry().block_size), (2 * CAPACITY as u64, 4096));
    file.write_at(&[2], CAPACITY as u64).unwrap();
    let image = rig.folder.read("disk.img");
    assert_eq!([511, 512, 1024, 1536, CAPACITY].map(|at| image[at]), [0, 1, 3, 0, 2]);

    resize(&mut rig, CAPACITY + 4096, "");
    assert_eq!(file.read_at(&mut [0], 0).unwrap_err().cause(), Cause::OtherVolume);
}

fn requests_that_are_held_too_long_fail_and_keep_their_buffers(route: Route) {
    let mut rig = Rig::on(route, FILE);
    let mut options = options(rig.options());
    options.reconnect_timeout = Duration::from_millis(50);
    let disk = Disk::open(&options).unwrap();
    let (mut buffer, mut queue) =
        (disk.lend(1, 4096).unwrap().remove(0), disk.open_queue(1).unwrap());
    buffer.fill(7);
    let exposed = buffer.as_ptr();
    rig.servers.target.freeze();
    queue.submit(Request::write(0, buffer)).unwrap();
    assert_eq!(queue.poll(&mut Vec::new()), 0);
    rig.servers.target.signal(Signal::KILL);
    let failed = complete(&mut queue).remove(0);
    assert!(matches!(failed.result, Err(Error::Unavailable { .. })), "{:?}", failed.result);
    let buffer = failed.buffer.unwrap();
    assert!(buffer.as_ptr() != exposed && *buffer == [7; 4096]);

    rig.restart_target(FILE);
    wait_for("a connection", || (disk.status() == DiskStatus::Connected).then_some(()));
    run(&mut queue, Request::write(4096, buffer)).result.unwrap();
    assert_eq!(rig.folder.read("disk.img")[4096..8192], [7; 4096]);
}

fn a_disk_that_is_taken_over_fails_for_good(route: Route) {
    // Memory would not outlast a direct client's only server.
    let volume = if route.is_direct { FILE } else { MEMORY };
    let mut rig = Rig::on(route, volume);
    let mut options = options(rig.options());
    let mut old = DiskFile::new(&Disk::open(&options).unwrap()).unwrap();
    assert_eq!(Disk::open(&options).unwrap_err().cause(), Cause::Claimed);
    options.take_over = true;
    let mut new = DiskFile::new(&Disk::open(&options).unwrap()).unwrap();
    new.write_at(b"new", 0).unwrap();
    assert_eq!(old.write_at(b"old", 0).unwrap_err().cause(), Cause::TakenOver);

    rig.restart_nearest(volume);
    new.write_at(b"er", 3).unwrap();
    assert_eq!(old.write_at(b"old", 0).unwrap_err().cause(), Cause::TakenOver);
    assert_eq!(&rig.contents()[..5], b"newer");
}

fn a_state_file_stays_until_all_is_flushed_and_refuses_another_volume(route: Route) {
    let mut rig = Rig::on(route, FILE);
    let (options, path) = (options(rig.options()), rig.folder.path("state"));
    let open = || Disk::open_with_state(&options, StateFile::open(&path).unwrap());
    let disk = open().unwrap();
    DiskFile::new(&disk).unwrap().write_at(b"unflushed", 0).unwrap();
    disk.close().unwrap();

    rig.restart_target(MEMORY);
    rig.contents();
    let error = open().unwrap_err();
    assert!(
        error.cause() == Cause::OtherVolume && error.to_string().contains("start afresh"),
        "{error}"
    );

    rig.restart_target(FILE);
    rig.contents();
    let disk = open().unwrap();
    assert!(!disk.is_flushed());
    DiskFile::new(&disk).unwrap().sync().unwrap();
    disk.close().unwrap();
    assert!(!path.exists());
}

zcstore_harness::both_ways!(
    Shm,
    Tcp,
    [
        it_goes_on_with_a_volume_that_has_grown_or_changed_its_blocks_and_not_one_that_has_shrunk,
        requests_that_are_held_too_long_fail_and_keep_their_buffers,
        a_disk_that_is_taken_over_fails_for_good,
        a_state_file_stays_until_all_is_flushed_and_refuses_another_volume,
    ]
);
