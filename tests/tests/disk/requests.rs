//! What a disk makes of requests that the volume would not take as they are.

use std::thread;

use zcstore_client::{Access, Cause, Disk, Error, Failure, Request};
use zcstore_harness::{Backend, Route, Stack, Wire, noise, suite, wait_for};

use crate::rig::{CAPACITY, FILE, MEMORY, MIB, Rig};
use crate::{complete, open, options, run};

fn any_offset_and_length_works(route: Route) {
    let rig = Rig::on(route, &FILE.replace("8M", "20M"));
    let disk = open(rig.options());
    let longest = 17 * MIB + 5;
    assert!(longest > disk.geometry().max_transfer);
    let (mut buffers, mut queue) = (disk.lend(1, longest).unwrap(), disk.open_queue(1).unwrap());
    let mut model = vec![0; 20 * MIB];
    for (offset, length) in [(0, longest), (4096 + 3, longest), (512, 70_000), (4095, 2), (9, 0)] {
        let mut buffer = buffers.remove(0);
        buffer[..length].copy_from_slice(&noise(offset as u64, length));
        model[offset..][..length].copy_from_slice(&buffer[..length]);
        let mut done = run(&mut queue, Request::write(offset as u64, buffer).length(length));
        done.result.unwrap();
        run(&mut queue, Request::write_zeroes(offset as u64 + 1, length / 2)).result.unwrap();
        model[offset + 1..][..length / 2].fill(0);

        done.buffer.iter_mut().for_each(|it| it.fill(0xEE));
        done = run(&mut queue, Request::read(offset as u64, done.buffer.unwrap()).length(length));
        buffers.extend(done.buffer);
        assert!(buffers[0][..length] == model[offset..][..length], "{length} bytes at {offset}");
        assert!(buffers[0][length..].iter().all(|&it| it == 0xEE));
        assert!(rig.contents() == model);
    }
}

/// Each thread counts up in its own byte of the same blocks, while the nearest server is killed.
fn threads_that_share_blocks_lose_no_write(route: Route) {
    const THREADS: usize = 3;
    const BLOCKS: usize = 4;
    const ROUNDS: u8 = 120;
    let volume = if route.is_direct { FILE } else { MEMORY };
    let mut rig = Rig::on(route, volume);
    let disk = open(rig.options());
    let (progress, rounds) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        for byte in 0..THREADS {
            let (disk, progress) = (&disk, progress.clone());
            scope.spawn(move || {
                let (mut queue, mut idle) =
                    (disk.open_queue(BLOCKS).unwrap(), disk.lend(BLOCKS, 1).unwrap());
                for round in 1..=ROUNDS {
                    for make in [Request::read, Request::write] {
                        for (block, buffer) in idle.drain(..).enumerate() {
                            queue.submit(make((4096 * block + byte) as u64, buffer)).unwrap();
                        }
                        for done in complete(&mut queue) {
                            idle.push(done.result.map(|()| done.buffer.unwrap()).unwrap());
                        }
                        assert!(idle.iter().all(|it| it[0] == idle[0][0] && it[0] >= round - 1));
                        idle.iter_mut().for_each(|it| it[0] = round);
                    }
                    progress.send(()).unwrap();
                }
            });
        }
        drop(progress);
        rounds.iter().step_by(60).take(5).for_each(|()| rig.restart_nearest(volume));
    });
    let contents = rig.contents();
    assert!(contents.chunks(4096).take(BLOCKS).all(|it| it[..THREADS] == [ROUNDS; THREADS]));
}

suite!(shm, Wire::Shm, [], [any_offset_and_length_works, threads_that_share_blocks_lose_no_write]);
suite!(tcp, Wire::Tcp, [], [any_offset_and_length_works, threads_that_share_blocks_lose_no_write]);
suite!(shm_direct, Wire::Shm.direct(), [], [threads_that_share_blocks_lose_no_write]);
suite!(
    tcp_direct,
    Wire::Tcp.direct(),
    [],
    [any_offset_and_length_works, threads_that_share_blocks_lose_no_write]
);

#[test]
fn a_bad_request_is_rejected_with_its_buffer() {
    let rig = Rig::new(MEMORY);
    let mut options = options(rig.options());
    options.connection.access = Access::ReadOnly;
    let [disk, other] = [(); 2].map(|()| Disk::open(&options).unwrap());
    let (mut queue, mut ours) = (disk.open_queue(1).unwrap(), disk.lend(5, 8).unwrap());
    let mut buffer = || ours.pop().unwrap();
    for (request, cause) in [
        (Request::read(CAPACITY as u64 - 7, buffer()), Cause::Invalid),
        (Request::read(u64::MAX, buffer()), Cause::Invalid),
        (Request::read(0, buffer()).length(9), Cause::Invalid),
        (Request::read(0, other.lend(1, 8).unwrap().remove(0)), Cause::Invalid),
        (Request::write(0, buffer()), Cause::ReadOnly),
    ] {
        let rejected = queue.submit(request).unwrap_err();
        assert!(rejected.error.cause() == cause && rejected.buffer.is_some(), "{rejected}");
    }
    queue.submit(Request::read(CAPACITY as u64 - 8, buffer())).unwrap();
    assert_eq!(queue.submit(Request::flush()).unwrap_err().error, Error::QueueFull);
    assert_eq!(complete(&mut queue)[0].result, Ok(()));
}

fn a_failure_of_one_part_fails_its_request_and_no_other(route: Route) {
    let (stack, volume) = Stack::late(Backend::plain(route));
    let disk = open(stack.options());
    let mut queue = disk.open_queue(2).unwrap();
    volume.inject_fault(MIB as u64, zcstore_harness::InjectedFault::Fail);
    let failed = run(&mut queue, Request::write_zeroes(0, 3 * MIB));
    assert_eq!(failed.result, Err(Error::Failed(Failure::Io)));
    assert!(!disk.is_flushed());
    run(&mut disk.open_queue(1).unwrap(), Request::flush()).result.unwrap();
    assert!(disk.is_flushed());
}

fn dropping_a_busy_queue_costs_another_only_a_reconnect(route: Route) {
    let (stack, volume) = Stack::late(Backend::plain(route));
    let disk = open(stack.options());
    let (mut buffers, [mut dropped, mut kept]) =
        (disk.lend(2, 512).unwrap(), [(); 2].map(|()| disk.open_queue(1).unwrap()));
    buffers[0].fill(1);
    volume.set_stalled(true);
    dropped.submit(Request::write(0, buffers.remove(0))).unwrap();
    wait_for("the write to start", || {
        (dropped.poll(&mut Vec::new()) + volume.jobs() == 1).then_some(())
    });
    drop(dropped);
    kept.submit(Request::read(0, buffers.remove(0))).unwrap();
    assert_eq!(kept.poll(&mut Vec::new()), 0);
    volume.set_stalled(false);
    assert_eq!(*complete(&mut kept).remove(0).buffer.unwrap(), [1; 512]);
    assert_eq!(kept.connections(), 2);
}

zcstore_harness::both_ways!(
    Shm,
    Tcp,
    [
        a_failure_of_one_part_fails_its_request_and_no_other,
        dropping_a_busy_queue_costs_another_only_a_reconnect,
    ]
);
