//! Block-device semantics.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use zcstore_client::{Error, Failure, MAX_DEPTH, Request};
use zcstore_harness::{Backend, BlockingIo, InjectedFault, Stack, complete, model, noise};

pub fn every_size_comes_back_as_written(backend: Backend) {
    let stack = Stack::new(backend);
    let connection = stack.connect();
    let (unit, longest) = (connection.geometry().io_alignment, connection.geometry().max_transfer);
    let mut disk = BlockingIo::new(connection, longest);
    for length in [unit, 3 * unit, 4096, 4096 + unit, 128 << 10, (1 << 20) - unit, longest] {
        let data = noise(length as u64, length);
        let offset = (Stack::CAPACITY - length) as u64;
        disk.write(offset, &data).unwrap();
        assert!(disk.read(offset, length).unwrap() == data, "{length} bytes");
    }
}

pub fn unwritten_blocks_read_as_zeros(backend: Backend) {
    let stack = Stack::new(backend);
    let mut disk = BlockingIo::new(stack.connect(), 16 << 10);
    disk.write(4096, &[7; 4096]).unwrap();
    assert_eq!(disk.read(0, 12 << 10).unwrap(), [[0; 4096], [7; 4096], [0; 4096]].concat());
}

pub fn a_random_load_matches_the_model(backend: Backend) {
    let stack = Stack::new(backend);
    model::run(&stack.connect(), 0..2 << 20, 1, 2000);
}

pub fn a_full_queue_completes_each_request_once(backend: Backend) {
    let stack = Stack::new(backend);
    let connection = stack.connect();
    let mut buffers = connection.lend(MAX_DEPTH + 1, 512).unwrap();
    for depth in [1, 3, 128, MAX_DEPTH] {
        let mut queue = connection.open_queue(depth).unwrap();
        let sent: BTreeSet<_> = (0..depth as u64).map(|index| u64::MAX - (index << 32)).collect();
        for (index, &user_data) in sent.iter().enumerate() {
            let kind = if index % 2 == 0 { Request::read } else { Request::write };
            let request = kind(index as u64 * 512, buffers.pop().unwrap());
            queue.submit(request.user_data(user_data)).unwrap();
        }
        let rejected = queue.submit(Request::read(0, buffers.pop().unwrap())).unwrap_err();
        assert_eq!(rejected.error, Error::QueueFull);
        buffers.extend(rejected.buffer);

        let completions = complete(&mut queue);
        assert_eq!(completions.len(), depth);
        assert!(completions.iter().all(|completion| completion.result.is_ok()));
        assert_eq!(completions.iter().map(|it| it.user_data).collect::<BTreeSet<_>>(), sent);
        buffers.extend(completions.into_iter().map(|completion| completion.buffer.unwrap()));
    }
}

pub fn a_write_is_visible_on_another_connection(backend: Backend) {
    let stack = Stack::new(backend);
    let [mut writer, mut reader] = [(); 2].map(|()| BlockingIo::new(stack.connect(), 4096));
    for value in 1..=100 {
        writer.write(8192, &[value; 4096]).unwrap();
        assert_eq!(reader.read(8192, 4096).unwrap(), [value; 4096]);
    }
}

pub fn threads_share_a_connection_with_a_region_each(backend: Backend) {
    let stack = Stack::new(backend);
    let connection = stack.connect();
    thread::scope(|scope| {
        for index in 0..3 {
            let (connection, area) = (&connection, index << 20..(index + 1) << 20);
            scope.spawn(move || model::run(connection, area, index as u64, 300));
        }
    });
    connection.close().unwrap();
}

pub fn a_parked_queue_wakes_up(backend: Backend) {
    let stack = Stack::new(backend);
    // With a timeout this long, no probe comes to the rescue of a lost wake-up.
    let connection = stack.connect_with(|options| options.io_timeout = Duration::from_secs(3600));
    let mut disk = BlockingIo::new(connection.unwrap(), 4096);
    // Pauses on both sides of the moment at which the workers park.
    for (value, pause_us) in (0..100).zip((0..).step_by(10)) {
        thread::sleep(Duration::from_micros(pause_us));
        disk.write(0, &[value; 4096]).unwrap();
    }
    assert_eq!(disk.read(0, 4096).unwrap(), [99; 4096]);
}

pub fn offsets_have_64_bits(backend: Backend) {
    let (stack, _) = Stack::late(backend);
    let mut disk = BlockingIo::new(stack.connect(), 4096);
    let places = [(0, 1), (1 << 32, 2), ((1 << 40) - 4096, 3)];
    for (offset, value) in places {
        disk.write(offset, &[value; 4096]).unwrap();
    }
    for (offset, value) in places {
        assert_eq!(disk.read(offset, 4096).unwrap(), [value; 4096]);
    }
}

pub fn an_io_error_fails_only_its_request(backend: Backend) {
    let (stack, volume) = Stack::late(backend);
    volume.inject_fault(3 * 4096, InjectedFault::Fail);
    let connection = stack.connect();
    let mut buffers = connection.lend(8, 4096).unwrap();
    let mut queue = connection.open_queue(8).unwrap();
    for kind in [Request::write, Request::read] {
        for (block, buffer) in (0..).zip(buffers.drain(..)) {
            queue.submit(kind(block * 4096, buffer).user_data(block)).unwrap();
        }
        for completion in complete(&mut queue) {
            let failure = (completion.user_data == 3).then_some(Error::Failed(Failure::Io));
            assert_eq!(completion.result.err(), failure);
            buffers.push(completion.buffer.unwrap());
        }
    }
}
