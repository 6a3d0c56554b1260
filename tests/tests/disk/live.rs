//! Refusals and notices on a live connection.

use std::thread;

use zcstore_client::{Cause, Connection, Error, Peer, Request};
use zcstore_harness::{Backend, Deployment, Stack, Wire, round_trip, wait_for};
use zcstore_protocol::RegionId;
use zcstore_protocol::control::Notice;
use zcstore_protocol::control::channel::{Answer, Call};

use crate::proxy::Proxy;

fn connect(stack: &Stack, proxy: &Proxy) -> Connection {
    let (channel, options) = (proxy.dial(&stack.channel), Deployment::options(&stack.channel));
    Connection::open_on(channel.unwrap(), &options).unwrap()
}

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
    wait_for("the notices", || proxy.script().inserted.is_empty().then_some(()));
    assert_eq!(connection.geometry().capacity, 2 * end);
    assert!(queue.submit(Request::read(end, buffers.remove(0))).is_ok());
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
