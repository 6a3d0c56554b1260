//! The client library's live connections and its `Disk`, against real servers.

#![expect(clippy::unwrap_used, reason = "these functions are tests, or parts of them")]

mod claims;
mod file;
mod live;
mod partial_blocks;
mod proxy;
mod recovery;
mod requests;
#[path = "../storage/rig.rs"]
#[allow(dead_code, reason = "the storage tests use the rest")]
mod rig;
mod stepped;

use zcstore_client::{Completion, Disk, DiskOptions, DiskQueue, Options, Request};
use zcstore_harness::PATIENCE;

/// Options for a claim that a busy machine does not time out.
fn options(connection: Options) -> DiskOptions {
    let mut options = DiskOptions::default();
    let access = options.connection.access;
    options.connection = connection;
    options.connection.access = access;
    options
}

fn open(connection: Options) -> Disk {
    Disk::open(&options(connection)).unwrap()
}

/// Waits for everything in flight.
#[track_caller]
fn complete(queue: &mut DiskQueue) -> Vec<Completion> {
    let mut completions = Vec::new();
    while queue.in_flight() > 0 {
        assert!(queue.wait(&mut completions, PATIENCE) > 0, "a request never completed");
    }
    completions
}

#[track_caller]
fn run(queue: &mut DiskQueue, request: Request) -> Completion {
    queue.submit(request).unwrap();
    complete(queue).remove(0)
}
