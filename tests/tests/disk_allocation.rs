//! A disk allocates nothing for its requests. The count is of the whole process, so this file has
//! one test.

#![expect(clippy::unwrap_used, reason = "this function is a test")]

use std::alloc::System;
use std::time::Duration;

use rustix::fs::MemfdFlags;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use zcstore_client::{Request, SegmentRequest};
use zcstore_harness::virtio::Ram;
use zcstore_harness::{Backend, PATIENCE, Route, Stack, Wire, wait_for};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const DEPTH: usize = 32;

fn settle(counted: &mut Region<'_, System>) {
    wait_for("the control threads to settle", || {
        std::thread::sleep(Duration::from_millis(50));
        (counted.change_and_reset().allocations == 0).then_some(())
    });
}

#[test]
fn requests_allocate_nothing_and_aligned_buffers_stay_in_place() {
    for route in [Wire::Shm.relayed(), Wire::Shm.direct(), Wire::Tcp.direct()] {
        assert_no_allocation(route);
    }
}

fn assert_no_allocation(route: Route) {
    let stack = Stack::new(Backend { has_timers: false, ..Backend::plain(route) });
    let disk = stack.open_disk();
    let (mut idle, mut queue) = (disk.lend(DEPTH, 4096).unwrap(), disk.open_queue(DEPTH).unwrap());
    let mut completions = Vec::with_capacity(DEPTH);
    // A call goes through both control threads behind the last of set-up, so they are done with it.
    let _last = disk.lend(1, 4096).unwrap();
    let mut counted = Region::new(ALLOCATOR);
    settle(&mut counted);

    for round in 0..400 {
        for (block, buffer) in (round..).zip(idle.drain(..)) {
            let kind = if block % 3 == 0 { Request::write } else { Request::read };
            let (offset, address) = (block * 4096 + round % 2, buffer.as_ptr() as u64);
            queue.submit(kind(offset, buffer).user_data(address)).unwrap();
        }
        while queue.in_flight() > 0 {
            assert!(queue.wait(&mut completions, PATIENCE) > 0);
        }
        for completion in completions.drain(..) {
            let buffer = completion.result.map(|()| completion.buffer.unwrap()).unwrap();
            assert_eq!(buffer.as_ptr() as u64, completion.user_data);
            idle.push(buffer);
        }
    }
    let during = counted.change_and_reset();
    assert_eq!(during.allocations + during.reallocations, 0, "{route:?}");

    // Each list of segments is allocated when it is first needed.
    let file = disk.lend_file(&*Ram::memfd(MemfdFlags::empty(), 1 << 20), 0, 1 << 20).unwrap();
    let mut queue = disk.open_queue_for_segments(DEPTH, 4 * DEPTH).unwrap();
    let mut round = |offset| {
        for kind in [SegmentRequest::read, SegmentRequest::write].into_iter().cycle().take(DEPTH) {
            queue
                .submit_segments(kind(
                    offset,
                    [3, 1, 2].map(|page| file.segment(page * 4096, 4096).unwrap()),
                ))
                .unwrap();
        }
        while queue.in_flight() > 0 {
            assert!(queue.wait(&mut completions, PATIENCE) > 0);
        }
        completions.drain(..).for_each(|it| it.result.unwrap());
    };
    round(0);
    settle(&mut counted);
    (0..400).for_each(&mut round);
    let during = counted.change_and_reset();
    assert_eq!(during.allocations + during.reallocations, 0, "{route:?}");
    drop(std::hint::black_box(Box::new(0u8)));
    assert_eq!(counted.change().allocations, 1, "the counter does not count");
}
