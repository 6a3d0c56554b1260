//! A volume whose file system is frozen, as for a snapshot.

use std::process::Command;

use rustix::process::Signal;
use zcstore_client::Request;
use zcstore_harness::{BlockingIo, FileSystem, Process, Wire, complete, wait_for};

use crate::rig::{MEMORY, Neighbours, assert_works};

/// More writes than the kernel gives one thread helpers for.
const WRITES: usize = 128;

/// It has to end before the servers can.
struct Freeze<'a>(&'a FileSystem);

impl<'a> Freeze<'a> {
    fn new(file_system: &'a FileSystem) -> Self {
        fsfreeze("--freeze", file_system);
        Self(file_system)
    }
}

impl Drop for Freeze<'_> {
    fn drop(&mut self) {
        fsfreeze("--unfreeze", self.0);
    }
}

fn fsfreeze(flag: &str, file_system: &FileSystem) {
    Process::spawn(Command::new("fsfreeze").arg(flag).arg(&file_system.path)).wait().exited(0);
}

fn wait_until_stuck(target: &Process) {
    let is_frozen = |thread: std::io::Result<std::fs::DirEntry>| {
        std::fs::read_to_string(thread.unwrap().path().join("stat"))
            .is_ok_and(|stat| stat.contains(") D "))
    };
    wait_for("the writes to wait for the thaw", || {
        std::fs::read_dir(format!("/proc/{}/task", target.id()))
            .unwrap()
            .any(is_frozen)
            .then_some(())
    });
}

fn volume_on(file_system: &FileSystem) -> String {
    format!(r#"file = "{}/volume", capacity = "1MiB""#, file_system.path.display())
}

#[test]
#[ignore = "needs root and loop devices: tests/scripts/verbs"]
fn as_root_writes_to_a_frozen_file_system_delay_no_other_volume() {
    for wire in [Wire::Shm, Wire::Tcp] {
        let [ours, theirs] = [(); 2].map(|()| FileSystem::new("ext4", 32 << 20));
        let servers = Neighbours::new(wire, [&volume_on(&ours), &volume_on(&theirs)]);
        let connection = servers.connect("a").unwrap();
        let buffers = connection.lend(WRITES, 4096).unwrap();
        let mut queue = connection.open_queue(WRITES).unwrap();
        let mut reader = BlockingIo::new(servers.connect("a").unwrap(), 4096);

        let freeze = Freeze::new(&ours);
        for (block, buffer) in (0..).zip(buffers) {
            queue.submit(Request::write(block * 4096, buffer)).unwrap();
        }
        queue.send();
        wait_until_stuck(&servers.target);
        (0..8).for_each(|_| servers.serve_b());
        reader.read(255 * 4096, 4096).unwrap();
        assert!(servers.target.logs("volume 'a' is unavailable").contains("has stalled"));
        assert_eq!(queue.poll(&mut Vec::new()), 0);

        drop(freeze);
        assert!(complete(&mut queue).iter().all(|completion| completion.result.is_ok()));
        servers.target.logs("volume 'a' is available again");
    }
}

#[test]
#[ignore = "needs root and loop devices: tests/scripts/verbs"]
fn as_root_a_volume_whose_opening_hangs_keeps_no_other_from_starting() {
    let file_system = FileSystem::new("ext4", 32 << 20);
    let path = file_system.path.join("volume");
    std::fs::write(&path, vec![0; 1 << 20]).unwrap();
    // Declared first, so that the thaw comes before its end.
    let servers;
    let freeze = Freeze::new(&file_system);
    servers = Neighbours::new(Wire::Shm, [&volume_on(&file_system), MEMORY]);
    servers.serve_b();
    assert!(servers.connect("a").unwrap_err().to_string().contains("does not answer"));
    drop(freeze);
    assert_works(wait_for("the volume", || servers.connect("a").ok()));
}

#[test]
#[ignore = "needs root and loop devices: tests/scripts/verbs"]
fn as_root_a_target_that_cannot_end_leaves_its_other_volumes_to_its_successor() {
    let [ours, theirs] = [(); 2].map(|()| FileSystem::new("ext4", 32 << 20));
    let servers = Neighbours::new(Wire::Shm, [&volume_on(&ours), &volume_on(&theirs)]);
    let (connection, _other) = (servers.connect("a").unwrap(), servers.connect("b").unwrap());
    let buffer = connection.lend(1, 4096).unwrap().remove(0);
    let mut queue = connection.open_queue(1).unwrap();
    // Declared first, so that the thaw comes before its end.
    let successor;
    let _freeze = Freeze::new(&ours);
    queue.submit(Request::write(0, buffer)).unwrap();
    queue.send();
    wait_until_stuck(&servers.target);

    servers.target.signal(Signal::TERM);
    servers.target.logs("gave up on an orderly teardown");
    successor = servers.start_successor();
    successor.prints("listening on ");
    assert_works(wait_for("the other volume", || servers.connect("b").ok()));
    assert!(std::fs::File::open(ours.path.join("volume")).unwrap().try_lock().is_err());
}
