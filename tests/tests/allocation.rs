//! The data path of all three roles allocates nothing. The count is of the whole process, so this
//! file runs one test at a time.

#![expect(clippy::unwrap_used, reason = "these functions are tests, called by generated ones")]

use std::alloc::System;
use std::sync::Mutex;
use std::time::Duration;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use zcstore_client::Request;
use zcstore_harness::{Backend, PATIENCE, Stack, Wire};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const DEPTH: usize = 32;

/// The allocations during each of `LOADS` equal loads on one queue.
fn allocations<const LOADS: usize>(wire: Wire) -> [usize; LOADS] {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let stack = Stack::new(Backend::plain(wire));
    let connection = stack.connect();
    let mut idle = connection.lend(DEPTH, 4096).unwrap();
    let mut queue = connection.open_queue(DEPTH).unwrap();
    let mut completions = Vec::with_capacity(DEPTH);
    // A call goes through both control threads behind the last of set-up, so they are done with it.
    connection.lend(1, 4096).unwrap();
    let mut counted = Region::new(ALLOCATOR);
    zcstore_harness::wait_for("the control threads to settle", || {
        std::thread::sleep(Duration::from_millis(50));
        (counted.change_and_reset().allocations == 0).then_some(())
    });

    let counts = [(); LOADS].map(|()| {
        for round in 0..400 {
            for (block, buffer) in (round..).zip(idle.drain(..)) {
                let kind = if block % 3 == 0 { Request::write } else { Request::read };
                queue.submit(kind(block * 4096, buffer)).unwrap();
            }
            while queue.in_flight() > if round % 50 == 49 { 0 } else { DEPTH / 2 } {
                assert!(queue.wait(&mut completions, PATIENCE) > 0);
                idle.extend(
                    completions.drain(..).map(|it| it.result.map(|()| it.buffer.unwrap()).unwrap()),
                );
            }
            // Long enough for the queues to park, which must not allocate either.
            if round % 50 == 49 {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        let during = counted.change_and_reset();
        during.allocations + during.reallocations
    });
    drop(std::hint::black_box(Box::new(0u8)));
    assert_eq!(counted.change().allocations, 1, "the counter does not count");
    counts
}

#[test]
fn shm_and_tcp_allocate_nothing() {
    assert_eq!([Wire::Shm, Wire::Tcp].map(allocations), [[0], [0]]);
}

#[test]
#[ignore = "needs an RDMA device: guest/test-verbs"]
fn verbs_allocates_only_for_a_grant_of_landing_memory() {
    // The first load brings a grant, and a stall in a later one may bring another.
    let [first, later @ ..] = allocations::<3>(Wire::Verbs);
    assert!(first < 50 && later.contains(&0), "{first} allocations, and then {later:?}");
}
