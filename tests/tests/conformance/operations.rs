//! Flushes, zeroes and claims, and the library's other ways to wait.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use zcstore_client::{Access, Error, Failure, Queue, Request, Volume};
use zcstore_harness::{Backend, BlockingIo, PATIENCE, Stack, complete};
use zcstore_volume::Tuning;

fn run(queue: &mut Queue, request: Request) -> Result<(), Error> {
    queue.submit(request).map_err(|rejected| rejected.error)?;
    complete(queue).remove(0).result
}

pub fn zeroes_and_discards_reach_their_range_and_no_further(backend: Backend) {
    const K: usize = 4096;
    let stack = Stack::new(backend);
    let mut disk = BlockingIo::new(stack.connect(), 8 * K);
    let mut buffer = disk.connection.lend(1, 8 * K).unwrap().remove(0);
    let mut queue = disk.connection.open_queue(1).unwrap();
    buffer.fill(7);
    for request in [
        Request::write(0, buffer).force_unit_access(),
        Request::write_zeroes(512, K - 512),
        Request::write_zeroes(2 * K as u64, K).keep_allocated().force_unit_access(),
        Request::discard(4 * K as u64, 2 * K),
        Request::flush(),
    ] {
        run(&mut queue, request).unwrap();
    }
    let mut expected = [7; 8 * K];
    [512..K, 2 * K..3 * K, 4 * K..6 * K].into_iter().for_each(|range| expected[range].fill(0));
    assert!(disk.read(0, 8 * K).unwrap() == expected);

    let past_the_end = Request::discard(disk.connection.geometry().capacity, K);
    assert!(matches!(run(&mut queue, past_the_end), Err(Error::Invalid(_))));
}

pub fn blocking_calls_match_the_model_at_any_alignment(backend: Backend) {
    let stack = Stack::new(backend);
    let mut volume = Volume::new(stack.connect()).unwrap();
    let (mut model, mut rng) = (vec![0; 1 << 20], fastrand::Rng::with_seed(6));
    for _ in 0..60 {
        let longest = [10, 2000, 300_000][rng.usize(..3)];
        let length = rng.usize(..=longest);
        let start = rng.usize(..=model.len() - length);
        let part = &mut model[start..start + length];
        if rng.u8(..3) == 0 {
            part.fill(0);
            volume.write_zeroes(start as u64, length as u64).unwrap();
        } else {
            rng.fill(part);
            volume.write_at(part, start as u64).unwrap();
        }
    }
    for range in [0..model.len(), 1..2, 5..5, 4000..200_001] {
        let mut found = vec![0xEE; range.len()];
        volume.read_at(&mut found, range.start as u64).unwrap();
        assert!(found == model[range]);
    }
    assert!(matches!(volume.read_at(&mut [0; 2], u64::MAX), Err(Error::Invalid(_))));
}

pub fn a_claim_keeps_other_writers_out(backend: Backend) {
    let stack = Stack::new(backend);
    let open = |access| stack.connect_with(|options| options.access = access);
    let claim = open(Access::Exclusive).unwrap();
    for access in [Access::ReadWrite, Access::Exclusive] {
        assert!(open(access).unwrap_err().to_string().contains("the volume is claimed"));
    }
    let mut reader = BlockingIo::new(open(Access::ReadOnly).unwrap(), 4096);
    assert_eq!(reader.read(0, 4096).unwrap(), [0; 4096]);
    assert_eq!(reader.write(0, &[1; 4096]), Err(Error::Failed(Failure::ReadOnly)));

    claim.close().unwrap();
    let _writer = open(Access::ReadWrite).unwrap();
    assert!(open(Access::Exclusive).unwrap_err().to_string().contains("another writer"));
}

pub fn a_descriptor_signals_completions_and_the_end(backend: Backend) {
    let stack = Stack::new(backend);
    let mut queue = stack.connect().open_queue(1).unwrap();
    let descriptor = queue.descriptor().unwrap().try_clone_to_owned().unwrap();
    let wait = |queue: &mut Queue| {
        queue.arm();
        let patience = PATIENCE.try_into().unwrap();
        assert_eq!(poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&patience)), Ok(1));
    };
    let mut completions = Vec::new();
    for _ in 0..50 {
        queue.submit(Request::flush()).unwrap();
        while queue.in_flight() > 0 {
            wait(&mut queue);
            queue.poll(&mut completions);
        }
    }
    assert_eq!(completions.iter().filter(|it| it.result.is_ok()).count(), 50);
    stack.nearest().0.request_stop();
    while queue.status().is_ok() {
        wait(&mut queue);
    }
}

pub fn a_flush_is_acknowledged_only_after_a_sync_that_began_after_it(backend: Backend) {
    let ((tell_begun, begun), (finish, may_finish)) = (mpsc::channel(), mpsc::channel());
    let may_finish = Mutex::new(may_finish);
    let sync = Arc::new(move |file: &std::fs::File| {
        tell_begun.send(()).unwrap();
        may_finish.lock().unwrap().recv().map_err(io::Error::other).and_then(|()| file.sync_data())
    });
    let stack = Stack::on_file(backend, Tuning { sync, ..Tuning::default() });
    // Dropped before the stack, so that a failure does not leave the sync waiting.
    let finish = { finish };
    let connection = stack.connect();
    let mut buffer = connection.lend(1, 4096).unwrap().pop();
    let mut queue = connection.open_queue(4).unwrap();
    // A read that is sent after a flush has completed, and nothing else has.
    let mut only_a_read_completes = |queue: &mut Queue| {
        let mut done = Vec::new();
        queue.submit(Request::read(0, buffer.take().unwrap())).unwrap();
        queue.wait(&mut done, PATIENCE);
        queue.wait(&mut done, Duration::from_millis(50));
        assert_eq!(done.iter().map(|it| it.user_data).collect::<Vec<_>>(), [0]);
        buffer = done.remove(0).buffer;
    };

    queue.submit(Request::flush().user_data(1)).unwrap();
    only_a_read_completes(&mut queue);
    begun.recv_timeout(PATIENCE).unwrap();
    queue.submit(Request::flush().user_data(2)).unwrap();
    only_a_read_completes(&mut queue);
    for flush in [1, 2] {
        only_a_read_completes(&mut queue);
        finish.send(()).unwrap();
        let mut done = Vec::new();
        assert_eq!(queue.wait(&mut done, PATIENCE), 1);
        assert_eq!((done[0].user_data, &done[0].result), (flush, &Ok(())));
    }
}

pub fn after_a_failed_flush_none_succeeds(backend: Backend) {
    // As Linux does, it reports the failure once.
    let has_reported = AtomicBool::new(false);
    let sync =
        Arc::new(move |_: &std::fs::File| match has_reported.swap(true, Ordering::Relaxed) {
            false => Err(io::ErrorKind::StorageFull.into()),
            true => Ok(()),
        });
    let stack = Stack::on_file(backend, Tuning { sync, ..Tuning::default() });
    for _ in 0..2 {
        let mut volume = Volume::new(stack.connect()).unwrap();
        volume.write_at(b"data", 0).unwrap();
        assert_eq!(volume.flush(), Err(Error::Failed(Failure::NoSpace)));
    }
}
