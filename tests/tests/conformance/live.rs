//! Regions and queues that come and go while their connection lasts.

use zcstore_client::{MAX_QUEUES, Queue};
use zcstore_harness::{Backend, Stack, Wire, round_trip};
use zcstore_protocol::limits::MAX_REGIONS;

/// Ids are given out in the same way on every back end, so only the quickest goes past their limit.
fn rounds(backend: Backend, limit: usize) -> usize {
    if backend.route.wire == Wire::Shm && !backend.awkward { limit + 1 } else { 3 }
}

pub fn regions_come_and_go_under_an_open_queue(backend: Backend) {
    let stack = Stack::new(backend);
    let connection = stack.connect();
    let mut queue = connection.open_queue(1).unwrap();
    for round in 1..=rounds(backend, MAX_REGIONS) {
        let mut buffers = connection.lend(2, 4096 * (1 + round % 64)).unwrap();
        round_trip(&mut queue, &mut buffers, round as u8);
        connection.reclaim(&mut buffers).unwrap();
        assert!(buffers.is_empty());
    }
}

pub fn queues_that_are_closed_or_dropped_give_up_their_ids(backend: Backend) {
    let stack = Stack::new(backend);
    let connection = stack.connect();
    let (mut buffers, mut lasting) =
        (connection.lend(2, 4096).unwrap(), connection.open_queue(1).unwrap());
    for end in [drop, |queue: Queue| queue.close().unwrap()] {
        for round in 0..rounds(backend, MAX_QUEUES) {
            let mut queue = connection.open_queue(1).unwrap();
            round_trip(&mut queue, &mut buffers, round as u8);
            end(queue);
        }
    }
    round_trip(&mut lasting, &mut buffers, 1);
    drop(lasting);
    connection.close().unwrap();
}
