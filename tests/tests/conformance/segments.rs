//! Requests with several segments, in a file that a disk has been lent.

use std::os::unix::fs::FileExt;

use rustix::fs::MemfdFlags;
use zcstore_client::{DiskQueue, LentFile, Segment, SegmentRequest};
use zcstore_harness::virtio::Ram;
use zcstore_harness::{Backend, PATIENCE, Stack, noise};

/// Pieces of `length` bytes from `start` on, in reverse order.
fn backwards(file: &LentFile, start: u64, count: usize, length: usize) -> Vec<Segment> {
    Vec::from_iter(
        (0..count).rev().map(|it| file.segment(start + (it * length) as u64, length).unwrap()),
    )
}

#[track_caller]
fn complete(queue: &mut DiskQueue) {
    let mut completions = Vec::new();
    while queue.in_flight() > 0 {
        assert!(queue.wait(&mut completions, PATIENCE) > 0, "a request never completed");
    }
    completions.into_iter().for_each(|it| it.result.unwrap());
}

pub fn segments_are_used_in_place_and_in_order(backend: Backend) {
    const HALF: u64 = 2 << 20;
    let stack = Stack::new(backend);
    let (disk, memory) = (stack.open_disk(), Ram::memfd(MemfdFlags::empty(), 512 + 2 * HALF));
    let mut queue = disk.open_queue_for_segments(2, 300).unwrap();
    let file = disk.lend_file(&*memory, 512, 2 * HALF).unwrap();
    // More segments than an operation has, than the queue has room for, and more bytes than a transfer.
    for (count, length) in [(1, 4096), (2, 512), (257, 512), (700, 1024), (3, 600 << 10)] {
        let data = noise(count as u64, count * length);
        memory.write_all_at(&data, 512).unwrap();
        queue
            .submit_segments(SegmentRequest::write(512, backwards(&file, 0, count, length)))
            .unwrap();
        complete(&mut queue);
        queue.submit_segments(SegmentRequest::read(512, file.segment(HALF, data.len()))).unwrap();
        queue
            .submit_segments(SegmentRequest::read(
                512,
                backwards(&file, 0, count, length).into_iter().rev(),
            ))
            .unwrap();
        complete(&mut queue);
        for start in [0, HALF] {
            let mut found = vec![0; data.len()];
            file.read_at(&mut found, start).unwrap();
            assert!(found.chunks(length).eq(data.chunks(length).rev()), "{count} of {length}");
        }
    }
    assert_eq!(queue.copied(), 0);
}

pub fn many_segments_reach_the_volume_as_one_operation(backend: Backend) {
    let (stack, volume) = Stack::late(backend);
    let disk = stack.open_disk();
    let file = disk.lend_file(&*Ram::memfd(MemfdFlags::empty(), 1 << 20), 0, 1 << 20).unwrap();
    let mut queue = disk.open_queue_for_segments(1, 256).unwrap();
    for request in [SegmentRequest::write, SegmentRequest::read] {
        let before = volume.jobs_ever();
        queue.submit_segments(request(0, backwards(&file, 0, 256, 512))).unwrap();
        complete(&mut queue);
        assert_eq!(volume.jobs_ever() - before, 1);
    }
}
