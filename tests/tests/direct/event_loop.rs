//! A queue that is polled only when its descriptor says so.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Signal;
use zcstore_client::{Completion, Connection, Queue, Request};
use zcstore_harness::{Deployment, PATIENCE, Route, Wire, suite, wait_for};

use crate::rig::MIB;

/// Long enough for the client's worker to take over a queue that is not polled.
const LULL: Duration = Duration::from_millis(600);

struct EventLoop {
    queue: Queue,
    descriptor: OwnedFd,
    completions: Vec<Completion>,
}

impl EventLoop {
    fn new(connection: &Connection, depth: usize) -> Self {
        let mut queue = connection.open_queue(depth).unwrap();
        let descriptor = queue.descriptor().unwrap().try_clone_to_owned().unwrap();
        Self { queue, descriptor, completions: Vec::new() }
    }

    fn is_signalled_within(&self, timeout: Duration) -> bool {
        let mut watched = [PollFd::new(&self.descriptor, PollFlags::IN)];
        poll(&mut watched, Some(&timeout.try_into().unwrap())).unwrap() == 1
    }

    /// Runs until it would sleep, and leaves the queue armed.
    fn run_until_idle(&mut self) {
        wait_for("the queue to have nothing to do", || {
            self.queue.poll(&mut self.completions);
            self.queue.arm();
            (!self.is_signalled_within(Duration::from_millis(5))).then_some(())
        });
    }

    fn turn(&mut self) {
        self.queue.arm();
        assert!(self.is_signalled_within(PATIENCE), "the descriptor never signalled");
        self.queue.poll(&mut self.completions);
    }

    fn assert_all_succeed(&mut self) {
        while self.queue.in_flight() > 0 {
            self.turn();
        }
        self.completions.drain(..).for_each(|completion| completion.result.unwrap());
    }

    /// Thaws the target, which must have signalled by the time that it has done all that it can.
    /// The queue's timer would signal too, but later.
    fn assert_woken_by_thaw(&mut self, servers: &Deployment) {
        self.run_until_idle();
        servers.target.signal(Signal::CONT);
        servers.target.comes_to_rest();
        assert!(self.is_signalled_within(Duration::ZERO));
    }
}

fn an_idle_queue_is_woken_by_a_reply_or_the_end_and_by_nothing_else(route: Route) {
    let servers = Deployment::new(route);
    let mut events = EventLoop::new(&servers.connect(), 1);
    for _ in 0..2 {
        events.run_until_idle();
        assert!(!events.is_signalled_within(LULL));
        servers.target.freeze();
        events.queue.submit(Request::flush()).unwrap();
        events.assert_woken_by_thaw(&servers);
        events.assert_all_succeed();
    }
    events.run_until_idle();
    servers.target.signal(Signal::KILL);
    assert!(events.is_signalled_within(PATIENCE));
    while events.queue.status().is_ok() {
        events.turn();
    }
}

suite!(
    shm,
    Wire::Shm.direct(),
    [],
    [an_idle_queue_is_woken_by_a_reply_or_the_end_and_by_nothing_else]
);
suite!(
    tcp,
    Wire::Tcp.direct(),
    [],
    [an_idle_queue_is_woken_by_a_reply_or_the_end_and_by_nothing_else]
);

#[test]
fn a_queue_whose_socket_is_full_sleeps_until_there_is_room() {
    // More than the sockets can buffer. No reply comes before all of it has been sent.
    const LENGTH: usize = 16 * MIB;
    let servers = Deployment::new(Wire::Tcp.direct());
    let connection = servers.connect();
    let mut events = EventLoop::new(&connection, 1);
    let write = Request::write(0, connection.lend(1, LENGTH).unwrap().remove(0));
    events.queue.submit(write).unwrap();
    events.queue.send();
    // It has asked for the payload by then.
    servers.target.comes_to_rest();
    servers.target.freeze();
    events.run_until_idle();

    let (start, mut turns) = (Instant::now(), 0);
    while start.elapsed() < LULL && events.queue.in_flight() > 0 {
        events.turn();
        turns += 1;
    }
    assert!(turns < 100, "it was woken {turns} times while nothing could be sent");
    match events.queue.in_flight() {
        // On a busy machine, the client's worker may have sent it all before the freeze.
        0 => servers.target.signal(Signal::CONT),
        _ => events.assert_woken_by_thaw(&servers),
    }
    events.assert_all_succeed();
}
