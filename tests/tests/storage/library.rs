//! The client library's examples, and what it says of a volume that it has lost and found again.

use zcstore_client::{Access, Connection, Continuity};
use zcstore_harness::{Process, wait_for};

use crate::rig::{FILE, MEMORY, Rig};

#[track_caller]
fn reopen(connection: &mut Connection) -> Continuity {
    let continuity;
    (*connection, continuity) = wait_for("a new connection", || connection.reopen().ok());
    continuity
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
fn memory_is_intact_until_its_target_restarts() {
    let mut rig = Rig::new(MEMORY);
    let mut connection = rig.connect(Access::Exclusive);
    assert_eq!(reopen(&mut connection), Continuity::Intact);
    rig.restart_relay();
    assert_eq!(reopen(&mut connection), Continuity::Intact);
    rig.restart_target(MEMORY);
    assert_eq!(reopen(&mut connection), Continuity::OtherVolume);
}

#[test]
fn a_file_is_known_by_more_than_its_name() {
    let (mut rig, moved) = (Rig::new(FILE), "--backing-file moved.img --capacity 8M");
    let mut connection = rig.connect(Access::Exclusive);
    rig.restart_target(FILE);
    assert_eq!(reopen(&mut connection), Continuity::Intact);

    std::fs::rename(rig.folder.path("disk.img"), rig.folder.path("moved.img")).unwrap();
    rig.restart_target(moved);
    assert_eq!(reopen(&mut connection), Continuity::Intact);

    // The new file may well get the old one's inode.
    rig.restart_target(MEMORY);
    std::fs::remove_file(rig.folder.path("moved.img")).unwrap();
    rig.restart_target(moved);
    assert_eq!(reopen(&mut connection), Continuity::OtherVolume);
}

#[test]
fn only_a_claim_is_told_of_another_writer_and_never_of_a_reader() {
    for (ours, theirs, expected) in [
        (Access::Exclusive, Access::ReadWrite, Continuity::OtherWriter),
        (Access::Exclusive, Access::Exclusive, Continuity::OtherWriter),
        (Access::Exclusive, Access::ReadOnly, Continuity::Intact),
        (Access::ReadWrite, Access::Exclusive, Continuity::Intact),
    ] {
        let mut rig = Rig::new(MEMORY);
        let mut connection = rig.connect(ours);
        rig.restart_relay();
        rig.connect(theirs).close().unwrap();
        assert_eq!(reopen(&mut connection), expected, "{ours:?} after {theirs:?}");
    }
}
