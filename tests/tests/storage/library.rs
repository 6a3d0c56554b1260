//! The client library's examples, and what it says of a volume that it has lost and found again.

use zcstore_client::{Cause, Disk, DiskOptions, DiskStatus};
use zcstore_harness::{Process, wait_for};

use crate::rig::{CAPACITY, FILE, MEMORY, Rig};

/// Restarts the target under a disk, and returns why the disk has ended, if it has.
pub fn fate_after_restart(rig: &mut Rig, disk: &Disk, volume: &str) -> Option<Cause> {
    let before = disk.outages().reconnects;
    rig.restart_target(volume);
    wait_for("the disk to settle", || match disk.status() {
        DiskStatus::Ended(error) => Some(Some(error.cause())),
        _ => (disk.outages().reconnects > before).then_some(None),
    })
}

pub fn open(rig: &Rig) -> Disk {
    let mut options = DiskOptions::default();
    options.connection.channel.clone_from(&rig.servers.channel);
    Disk::open(&options).unwrap()
}

#[test]
fn the_examples_run() {
    let rig = Rig::new(FILE);
    let run = |example| Process::start(example, [&rig.servers.channel]).wait().exited(0).stdout;
    assert_eq!(run("hello"), "run 1 on a volume of 8388608 bytes\n");
    assert_eq!(run("hello"), "run 2 on a volume of 8388608 bytes\n");
    rig.volume().write_at(b"end", 8_388_605).unwrap();
    assert_eq!(run("scan"), "4 of 8388608 bytes are not zero\n");
}

#[test]
fn memory_is_another_volume_once_its_target_has_restarted() {
    let mut rig = Rig::new(MEMORY);
    let disk = open(&rig);
    assert_eq!(fate_after_restart(&mut rig, &disk, MEMORY), Some(Cause::OtherVolume));
}

#[test]
fn a_file_is_known_by_more_than_its_name() {
    let (mut rig, moved) = (Rig::new(FILE), "--backing-file moved.img --capacity 8M");
    let disk = open(&rig);
    assert_eq!(fate_after_restart(&mut rig, &disk, FILE), None);

    std::fs::rename(rig.folder.path("disk.img"), rig.folder.path("moved.img")).unwrap();
    assert_eq!(fate_after_restart(&mut rig, &disk, moved), None);

    // The new file may well get the old one's inode.
    std::fs::remove_file(rig.folder.path("moved.img")).unwrap();
    rig.folder.write("moved.img", &vec![0; CAPACITY]);
    assert_eq!(fate_after_restart(&mut rig, &disk, moved), Some(Cause::OtherVolume));
}
