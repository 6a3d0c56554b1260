//! A program that stops polling a queue on which long transfers are under way.

use rustix::process::Signal;
use zcstore_client::{Disk, DiskQueue, Request};
use zcstore_harness::{BlockingIo, Deployment, Route, Wire, suite, wait_for};

use crate::rig::{MIB, SHORT, complete, open_disk};

/// Together they are far more than the sockets can buffer.
const LENGTH: usize = 4 * MIB;
const WRITES: usize = 4;
/// Nothing writes there, so the reads give zeros.
const READ_OFFSET: usize = WRITES * LENGTH;
const OTHER_OFFSET: usize = READ_OFFSET + LENGTH;

struct Rig {
    unpolled: DiskQueue,
    other: DiskQueue,
    disk: Disk,
    servers: Deployment,
}

impl Rig {
    fn new(route: Route) -> Self {
        let servers = Deployment::with_flags(route, "--capacity 32M", "--write-mode pull");
        let mut options = servers.relay.client_options();
        options.io_timeout = if zcstore_harness::is_guest() { 5 * SHORT } else { SHORT };
        let disk = open_disk(options);
        let [mut unpolled, other] = [(); 2].map(|()| disk.open_queue(2 * WRITES).unwrap());
        let mut buffers = disk.lend(2 * WRITES, LENGTH).unwrap();
        buffers.iter_mut().for_each(|buffer| buffer.fill(1));
        // No payload moves before the last poll.
        servers.target.freeze();
        for offset in (0..READ_OFFSET as u64).step_by(LENGTH) {
            unpolled.submit(Request::write(offset, buffers.remove(0)).user_data(1)).unwrap();
            unpolled.submit(Request::read(READ_OFFSET as u64, buffers.remove(0))).unwrap();
        }
        assert_eq!(unpolled.poll(&mut Vec::new()), 0);
        servers.target.signal(Signal::CONT);
        Self { unpolled, other, disk, servers }
    }

    /// Lends memory, uses it on the other queue, and takes it back.
    fn use_other_queue(&mut self) {
        let mut buffers = self.disk.lend(1, 4096).unwrap();
        self.other.submit(Request::write(OTHER_OFFSET as u64, buffers.remove(0))).unwrap();
        let completion = complete(&mut self.other).remove(0);
        assert_eq!(completion.result, Ok(()));
        buffers.extend(completion.buffer);
        self.disk.reclaim(&mut buffers).unwrap();
    }

    fn writes_have_landed(&self) -> bool {
        let mut reader = BlockingIo::new(self.servers.connect(), 4096);
        (1..=WRITES)
            .all(|write| reader.read((write * LENGTH - 4096) as u64, 4096).unwrap() == [1; 4096])
    }

    fn assert_all_succeed(&mut self) {
        let completions = complete(&mut self.unpolled);
        assert_eq!(completions.len(), 2 * WRITES);
        for completion in completions {
            assert_eq!(completion.result, Ok(()));
            assert!(*completion.buffer.unwrap() == vec![completion.user_data as u8; LENGTH]);
        }
        assert!(self.writes_have_landed());
    }
}

fn it_holds_up_no_other_queue_and_outlasts_the_io_timeout(route: Route) {
    let mut rig = Rig::new(route);
    rig.use_other_queue();
    rig.disk.open_queue(1).unwrap();
    wait_for("the writes to land", || rig.writes_have_landed().then_some(()));
    std::thread::sleep(SHORT * 5 / 4);
    rig.use_other_queue();
    rig.assert_all_succeed();
    assert_eq!(rig.disk.outages().reconnects, 0);
}

fn it_holds_up_no_reconnect(route: Route) {
    let mut rig = Rig::new(route);
    rig.disk.reconnect();
    rig.use_other_queue();
    assert_eq!(rig.disk.outages().reconnects, 1);
    rig.assert_all_succeed();
}

fn it_holds_up_no_close(route: Route) {
    let mut rig = Rig::new(route);
    rig.disk.close().unwrap();
    // The target admits a writer only once it is done with those before.
    rig.servers.connect();
    assert_eq!(complete(&mut rig.unpolled).len(), 2 * WRITES);
}

fn it_holds_up_no_shutdown_of_the_target(route: Route) {
    let mut rig = Rig::new(route);
    rig.use_other_queue();
    let stats = rig.servers.target.stop().exited(0).stdout;
    // It had taken them all, so it has finished them all.
    let counts = stats.lines().filter_map(|line| line.strip_prefix("| Operation count: "));
    assert_eq!(counts.map(|count| count.parse::<usize>().unwrap()).sum::<usize>(), 2 * WRITES + 1);
}

macro_rules! unpolled {
    ($module:ident, $wire:expr, $attributes:tt) => {
        suite!(
            $module,
            $wire.direct(),
            $attributes,
            [
                it_holds_up_no_other_queue_and_outlasts_the_io_timeout,
                it_holds_up_no_reconnect,
                it_holds_up_no_close,
                it_holds_up_no_shutdown_of_the_target,
            ]
        );
    };
}

unpolled!(shm, Wire::Shm, []);
unpolled!(tcp, Wire::Tcp, []);
unpolled!(verbs, Wire::Verbs, [ignore = "needs an RDMA device: tests/scripts/verbs"]);
