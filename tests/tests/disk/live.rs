//! Regions and queues that come and go while their connection lasts.

use std::sync::Arc;
use std::thread;

use zcstore_client::{Buffer, Cause, Connection, Error, MAX_QUEUES, Peer, Queue, Request};
use zcstore_harness::{Backend, Deployment, Stack, Wire, complete, suite, wait_for};
use zcstore_os::SystemClock;
use zcstore_protocol::RegionId;
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{Notice, Role};
use zcstore_protocol::limits::MAX_REGIONS;

use crate::proxy::Proxy;

fn connect(stack: &Stack, proxy: &Proxy) -> Connection {
    let (channel, options) = (proxy.dial(&stack.channel), Deployment::options(&stack.channel));
    Connection::open_on(channel.unwrap(), Arc::new(SystemClock), &options).unwrap()
}

/// Writes `byte` through one buffer, and reads it back through the other.
#[track_caller]
fn round_trip(queue: &mut Queue, buffers: &mut Vec<Buffer>, byte: u8) {
    buffers[0].fill(byte);
    for make in [Request::write, Request::read] {
        queue.submit(make(0, buffers.remove(0))).unwrap();
        let completion = complete(queue).remove(0);
        assert_eq!(completion.result, Ok(()));
        buffers.extend(completion.buffer);
    }
    assert!(buffers[1].iter().all(|&it| it == byte));
}

fn regions_come_and_go_under_an_open_queue(wire: Wire) {
    let stack = Stack::new(Backend::plain(wire));
    let connection = stack.connect();
    let mut queue = connection.open_queue(1).unwrap();
    for round in 1..=2 * MAX_REGIONS {
        let mut buffers = connection.lend(2, 4096 * round).unwrap();
        round_trip(&mut queue, &mut buffers, round as u8);
        connection.reclaim(&mut buffers).unwrap();
        assert!(buffers.is_empty());
    }
}

fn queues_that_are_closed_or_dropped_give_up_their_ids(wire: Wire) {
    let stack = Stack::new(Backend::plain(wire));
    let connection = stack.connect();
    let (mut buffers, mut lasting) =
        (connection.lend(2, 4096).unwrap(), connection.open_queue(1).unwrap());
    for end in [drop, |queue: Queue| queue.close().unwrap()] {
        for round in 0..MAX_QUEUES {
            let mut queue = connection.open_queue(1).unwrap();
            round_trip(&mut queue, &mut buffers, round as u8);
            end(queue);
        }
    }
    round_trip(&mut lasting, &mut buffers, 1);
    drop(lasting);
    connection.close().unwrap();
}

suite!(
    shm,
    Wire::Shm,
    [],
    [regions_come_and_go_under_an_open_queue, queues_that_are_closed_or_dropped_give_up_their_ids]
);
suite!(
    tcp,
    Wire::Tcp,
    [],
    [regions_come_and_go_under_an_open_queue, queues_that_are_closed_or_dropped_give_up_their_ids]
);

#[test]
fn a_region_is_taken_back_only_with_all_its_buffers() {
    let stack = Stack::new(Backend::plain(Wire::Shm));
    let connection = stack.connect();
    let [mut ours, mut others] = [(); 2].map(|()| connection.lend(2, 4096).unwrap());
    let missing = ours.pop();
    assert_eq!(connection.reclaim(&mut ours).unwrap_err().cause(), Cause::Invalid);
    ours.extend(others.pop());
    assert_eq!(connection.reclaim(&mut ours).unwrap_err().cause(), Cause::Invalid);
    drop((missing, ours.pop()));
    connection.reclaim(&mut ours).unwrap();
}

#[test]
fn a_refused_call_fails_by_itself() {
    let (stack, proxy) = (Stack::new(Backend::plain(Wire::Shm)), Proxy::default());
    let connection = connect(&stack, &proxy);
    proxy.script().refuses_regions = true;
    let error = connection.lend(2, 4096).unwrap_err();
    assert!(matches!(error, Error::Refused { peer: Peer::Target, cause: Cause::Shortage, .. }));
    assert_eq!(proxy.script().withdrawn, [RegionId(0)]);
    proxy.script().refuses_regions = false;
    round_trip(&mut connection.open_queue(1).unwrap(), &mut connection.lend(2, 4096).unwrap(), 1);
}

#[test]
fn a_notice_of_growth_reaches_the_connection_and_its_queues() {
    let (stack, proxy) = (Stack::new(Backend::plain(Wire::Shm)), Proxy::default());
    let connection = connect(&stack, &proxy);
    let (mut buffers, mut queue) =
        (connection.lend(2, 4096).unwrap(), connection.open_queue(1).unwrap());
    let end = connection.geometry().capacity;
    assert!(queue.submit(Request::read(end, buffers.remove(0))).is_err());
    proxy.script().inserted.extend([2 * end, end].map(|it| Answer::Notice(Notice::Grown(it))));
    assert_eq!(connection.geometry().capacity, 2 * end);
    assert!(queue.submit(Request::read(end, buffers.remove(0))).is_ok());
}

#[test]
fn what_an_old_peer_lacks_is_refused_in_its_name() {
    let stack = Stack::new(Backend::plain(Wire::Shm));
    for (role, old) in [(Role::Relay, Peer::Relay), (Role::Target, Peer::Target)] {
        let proxy = Proxy::default();
        proxy.script().old = Some(role);
        let connection = connect(&stack, &proxy);
        let (mut queue, mut buffers) =
            (connection.open_queue(1).unwrap(), connection.lend(3, 4096).unwrap());
        let late = queue.submit(Request::read(0, buffers.remove(0))).unwrap_err().error;
        assert!(late.to_string().contains(&format!("upgrade the {old}")), "{late}");
        for error in [connection.reclaim(&mut buffers).unwrap_err(), queue.close().unwrap_err()] {
            assert!(
                matches!(error, Error::Refused { peer, cause: Cause::Unsupported, .. } if peer == old)
            );
        }
        round_trip(&mut connection.open_queue(1).unwrap(), &mut buffers, 1);
        let is_new = |call: &Call| matches!(call, Call::Reclaim(_) | Call::CloseQueue(_));
        assert!(!proxy.script().calls.iter().any(is_new));
    }
}

#[test]
fn a_queue_reports_its_failure_while_another_thread_waits_for_an_answer() {
    let (stack, proxy) = (Stack::new(Backend::plain(Wire::Shm)), Proxy::default());
    let connection = connect(&stack, &proxy);
    let mut queue = connection.open_queue(1).unwrap();
    proxy.script().is_deaf = true;
    thread::scope(|scope| {
        let call = scope.spawn(|| connection.lend(1, 4096));
        wait_for("the call", || {
            matches!(proxy.script().calls.last()?, Call::Lend { .. }).then_some(())
        });
        drop(stack);
        let error = wait_for("the queue to fail", || {
            queue.arm();
            queue.status().err()
        });
        // Had the queue waited for the call, that would have timed out first.
        assert_eq!(error.cause(), Cause::Disconnected);
        assert_eq!(call.join().unwrap().unwrap_err(), error);
    });
}
