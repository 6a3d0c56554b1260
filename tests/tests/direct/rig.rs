//! Disks, and clients that have a process to themselves.

use std::process::Command;
use std::time::Duration;

use zcstore_client::{Completion, Disk, DiskOptions, DiskQueue, Options};
use zcstore_harness::{Deployment, PATIENCE, Process, client_options};

/// For a timeout that a test waits out. A busy machine must not trip it by itself.
pub const SHORT: Duration = Duration::from_secs(2);

pub const MIB: usize = 1 << 20;

const CLIENT_FLAGS: &str = "ZCSTORE_TEST_CLIENT_FLAGS";

/// A disk that shares its volume.
pub fn open_disk(connection: Options) -> Disk {
    let mut options = DiskOptions::default();
    (options.connection, options.reconnect_timeout) = (connection, PATIENCE);
    Disk::open(&options).unwrap()
}

/// Waits for everything in flight.
#[track_caller]
pub fn complete(queue: &mut DiskQueue) -> Vec<Completion> {
    let mut completions = Vec::new();
    while queue.in_flight() > 0 {
        assert!(queue.wait(&mut completions, PATIENCE) > 0, "a request never completed");
    }
    completions
}

/// Runs the test of this full name again, in a process in which [`as_client`] gives options.
pub fn start_client(test: &str, servers: &Deployment) -> Process {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--nocapture", "--exact", test]).env(CLIENT_FLAGS, servers.relay.client_flags());
    let client = Process::spawn(&mut command);
    client.prints("running 1 test");
    client
}

/// How to reach the target, if this process is a test's client.
pub fn as_client() -> Option<Options> {
    std::env::var(CLIENT_FLAGS).ok().map(|flags| client_options(&flags))
}
