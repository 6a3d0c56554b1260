//! A volume whose file system is frozen, as for a snapshot.

use std::fs::File;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;
use zcstore_client::Request;
use zcstore_harness::{BlockingIo, Process, Wire, complete, wait_for};

use crate::rig::Neighbours;

/// More writes than the kernel gives one thread helpers for.
const WRITES: usize = 128;

/// An ext4 file system on a loop device.
struct FileSystem(PathBuf, #[expect(dead_code, reason = "it holds the image")] TempDir);

/// It has to end before the servers can.
struct Freeze<'a>(&'a FileSystem);

fn run(command: &mut Command) {
    Process::spawn(command).wait().exited(0);
}

impl FileSystem {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [image, mount] = ["image", "mount"].map(|name| folder.path().join(name));
        File::create(&image).unwrap().set_len(32 << 20).unwrap();
        std::fs::create_dir(&mount).unwrap();
        run(Command::new("mkfs.ext4").arg("-qF").arg(&image));
        run(Command::new("mount").args(["-o", "loop"]).args([&image, &mount]));
        Self(mount, folder)
    }

    fn volume(&self) -> String {
        format!(r#"file = "{}/volume", capacity = "1MiB""#, self.0.display())
    }

    fn freeze(&self) -> Freeze<'_> {
        run(Command::new("fsfreeze").arg("--freeze").arg(&self.0));
        Freeze(self)
    }
}

impl Drop for Freeze<'_> {
    fn drop(&mut self) {
        run(Command::new("fsfreeze").arg("--unfreeze").arg(&self.0.0));
    }
}

impl Drop for FileSystem {
    fn drop(&mut self) {
        // The kernel closes a dead target's io_uring a little later.
        run(Command::new("umount").arg("--lazy").arg(&self.0));
    }
}

#[test]
#[ignore = "needs root and loop devices: guest/test-verbs"]
fn as_root_writes_to_a_frozen_file_system_delay_no_other_volume() {
    for wire in [Wire::Shm, Wire::Tcp] {
        let [ours, theirs] = [(); 2].map(|()| FileSystem::new());
        let servers = Neighbours::new(wire, [&ours.volume(), &theirs.volume()]);
        let connection = servers.connect("a").unwrap();
        let buffers = connection.lend(WRITES, 4096).unwrap();
        let mut queue = connection.open_queue(WRITES).unwrap();
        let mut reader = BlockingIo::new(servers.connect("a").unwrap(), 4096);

        let freeze = ours.freeze();
        for (block, buffer) in (0..).zip(buffers) {
            queue.submit(Request::write(block * 4096, buffer)).unwrap();
        }
        queue.send();
        let is_frozen = |thread: std::io::Result<std::fs::DirEntry>| {
            std::fs::read_to_string(thread.unwrap().path().join("stat"))
                .is_ok_and(|it| it.contains(") D "))
        };
        wait_for("the writes to wait for the thaw", || {
            std::fs::read_dir(format!("/proc/{}/task", servers.target.id()))
                .unwrap()
                .any(is_frozen)
                .then_some(())
        });
        (0..8).for_each(|_| servers.serve_b());
        reader.read(255 * 4096, 4096).unwrap();
        assert_eq!(queue.poll(&mut Vec::new()), 0);

        drop(freeze);
        assert!(complete(&mut queue).iter().all(|completion| completion.result.is_ok()));
    }
}
