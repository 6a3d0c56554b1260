//! The data path of all three roles allocates nothing. The count is of the whole process, so this
//! file runs one test at a time.

#![expect(clippy::unwrap_used, reason = "these functions are tests, called by generated ones")]

use std::alloc::System;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use zcstore_client::Request;
use zcstore_harness::{Backend, PATIENCE, Stack, Wire};
use zcstore_transport::WriteMode;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const DEPTH: usize = 32;
const ROUNDS: u64 = 400;

/// Landing memory is recalled after a second without a write, which can span a few rounds.
const STALL: Duration = Duration::from_millis(250);

#[derive(Debug)]
struct Counted {
    warming_up: usize,
    under_load: usize,
    longest_round: Duration,
}

/// The allocations on one new queue, during `warm_up` rounds and then during a load.
fn allocations(backend: Backend, warm_up: u64) -> Counted {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let stack = Stack::new(Backend { has_timers: false, ..backend });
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

    let (mut longest_round, mut last) = (Duration::ZERO, Instant::now());
    let [warming_up, under_load] = [warm_up, ROUNDS].map(|rounds| {
        for round in 0..rounds {
            for (block, buffer) in (round..).zip(idle.drain(..)) {
                let kind = if block % 3 == 0 { Request::write } else { Request::read };
                queue.submit(kind(block * 4096, buffer)).unwrap();
            }
            let pauses = round % 50 == 49 || round + 1 == rounds;
            while queue.in_flight() > if pauses { 0 } else { DEPTH / 2 } {
                assert!(queue.wait(&mut completions, PATIENCE) > 0);
                idle.extend(
                    completions.drain(..).map(|it| it.result.map(|()| it.buffer.unwrap()).unwrap()),
                );
            }
            // Long enough for the queues to park, which must not allocate either.
            if pauses {
                std::thread::sleep(Duration::from_millis(5));
            }
            let began = std::mem::replace(&mut last, Instant::now());
            longest_round = longest_round.max(last - began);
        }
        let during = counted.change_and_reset();
        during.allocations + during.reallocations
    });
    drop(std::hint::black_box(Box::new(0u8)));
    assert_eq!(counted.change().allocations, 1, "the counter does not count");
    Counted { warming_up, under_load, longest_round }
}

fn both_ways(backend: Backend) -> [Backend; 2] {
    [backend, backend.direct()]
}

#[test]
fn shm_and_tcp_allocate_nothing() {
    let [shm, tcp] = [Wire::Shm, Wire::Tcp].map(Backend::plain);
    for backend in [shm, tcp, Backend { has_key: true, ..tcp }].into_iter().flat_map(both_ways) {
        assert_eq!(allocations(backend, 0).under_load, 0, "{backend:?}");
    }
}

#[test]
#[ignore = "needs an RDMA device: tests/scripts/verbs"]
fn verbs_allocates_nothing_where_writes_are_pulled() {
    let backend = Backend { write_mode: WriteMode::Pull, ..Backend::plain(Wire::Verbs) };
    assert_eq!(both_ways(backend).map(|backend| allocations(backend, 0).under_load), [0, 0]);
}

#[test]
#[ignore = "needs an RDMA device: tests/scripts/verbs"]
fn verbs_allocates_nothing_once_it_has_landing_memory() {
    // Under `push` the first write waits for the grant. Under `auto` writes are pulled meanwhile.
    let cases = [Wire::Verbs.relayed(), Wire::Verbs.direct()]
        .map(|route| [(route, WriteMode::Push, 1), (route, WriteMode::Auto, ROUNDS)]);
    for (route, write_mode, warm_up) in cases.concat() {
        let backend = Backend { write_mode, ..Backend::plain(route) };
        let is_strict = |it: &Counted| it.warming_up < 50 && it.under_load == 0;
        // A stall may have cost the queue its grant. That earns another try, and never a pass.
        let mut tries = (0..3).map(|_| allocations(backend, warm_up));
        let counted = tries.find(|it| is_strict(it) || it.longest_round < STALL);
        let counted = counted.expect("every try allocated, and stalled");
        assert!(is_strict(&counted), "{backend:?}: {counted:?}");
    }
}
