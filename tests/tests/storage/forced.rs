//! Force-unit-access, as the disk under a target sees it.

use zcstore_client::{Access, Request};
use zcstore_harness::{Wire, complete, noise};

use crate::drive::Drive;
use crate::rig::{Folder, Rig};

const LENGTH: usize = 16 << 10;

/// Leaves the target as our own child, and ends with it.
const WITHOUT_IO_URING: &[&str] = &[
    "strace",
    "--daemonize",
    "--follow-forks",
    "--seccomp-bpf",
    "--output=/dev/null",
    "--trace=io_uring_setup",
    "--inject=io_uring_setup:error=ENOSYS",
];

fn forced_changes_reach_the_medium(wrapper: &[&str], engine: &str) {
    // io_uring has one kind of write for registered buffers, as on `shm`, and one for others.
    for wire in [Wire::Shm, Wire::Tcp] {
        let drive = Drive::new();
        let rig = Rig::under(wrapper, wire, Folder::new(), &drive.flags());
        rig.servers.target.logs(&format!("through {engine} and"));
        let mut volume = rig.volume();
        drive.caches(|data| volume.write_at(data, 0).unwrap());

        let connection = rig.connect(Access::ReadWrite);
        let buffers = connection.lend(4, LENGTH).unwrap();
        let mut queue = connection.open_queue(1).unwrap();
        let mut force = |what: &str, offset, data: &[u8], request: Request| {
            drive.is_forced_by(&format!("{what} on {}", wire.name()), offset, data, || {
                queue.submit(request.force_unit_access()).unwrap();
                assert_eq!(complete(&mut queue)[0].result, Ok(()));
            });
        };
        for (index, mut buffer) in buffers.into_iter().enumerate() {
            let (offset, data) = (index * LENGTH, noise(index as u64, LENGTH));
            buffer.copy_from_slice(&data);
            force("a write", offset, &data, Request::write(offset as u64, buffer));
            let zeroes = Request::write_zeroes(offset as u64, LENGTH);
            let zeroes = if index % 2 == 0 { zeroes } else { zeroes.keep_allocated() };
            force("a write of zeroes", offset, &[0; LENGTH], zeroes);
        }
    }
}

#[test]
#[ignore = "needs root and loop devices: tests/scripts/verbs"]
fn as_root_forced_changes_reach_the_medium_through_io_uring() {
    forced_changes_reach_the_medium(&[], "io_uring");
}

#[test]
#[ignore = "needs root, loop devices and strace: tests/scripts/verbs"]
fn as_root_forced_changes_reach_the_medium_through_threads() {
    forced_changes_reach_the_medium(WITHOUT_IO_URING, "threads");
}
