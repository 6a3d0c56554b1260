//! Slowness, shutdown and fencing.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use zcstore_client::{Cause, Connection, Error, Peer, Queue, Request};
use zcstore_harness::{Backend, BlockingIo, LateVolume, Server, Stack, complete, wait_for};

/// A queue with `count` writes of ones that the stalled volume has started.
fn stalled_writes(connection: &Connection, volume: &LateVolume, count: usize) -> Queue {
    let buffers = connection.lend(count, 4096).unwrap();
    let mut queue = connection.open_queue(count).unwrap();
    volume.set_stalled(true);
    for (block, mut buffer) in (0..).zip(buffers) {
        buffer.fill(1);
        queue.submit(Request::write(block * 4096, buffer)).unwrap();
    }
    wait_for("the writes to reach the volume", || {
        assert_eq!(queue.poll(&mut Vec::new()), 0);
        (volume.jobs() == count).then_some(())
    });
    queue
}

pub fn a_slow_request_outlives_the_io_timeout(backend: Backend) {
    const IO_TIMEOUT: Duration = Duration::from_secs(2);
    let (stack, volume) = Stack::late(backend);
    let connection = stack.connect_with(|options| options.io_timeout = IO_TIMEOUT).unwrap();
    let mut queue = stalled_writes(&connection, &volume, 4);
    assert_eq!(queue.wait(&mut Vec::new(), IO_TIMEOUT * 5 / 4), 0);
    volume.set_stalled(false);
    assert!(complete(&mut queue).iter().all(|completion| completion.result.is_ok()));
}

pub fn a_new_connection_waits_for_an_old_write(backend: Backend) {
    let (stack, volume) = Stack::late(backend);
    let old = stack.connect();
    drop(stalled_writes(&old, &volume, 1));
    assert!(matches!(old.lend(1, 4096), Err(Error::Ended { peer: Peer::Initiator, .. })));

    let (tell_opened, opened) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| tell_opened.send(stack.connect()).unwrap());
        let early = opened.recv_timeout(Duration::from_millis(300));
        volume.set_stalled(false);
        assert!(early.is_err(), "admitted while the old write could still land");
    });
    assert_eq!(volume.jobs(), 0);
    assert_eq!(BlockingIo::new(opened.recv().unwrap(), 4096).read(0, 4096).unwrap(), [1; 4096]);
}

/// Stops a server, and returns how that ends an idle connection. It has nothing to drain, so its
/// end shows that the shutdown has begun.
fn begin_shutdown(mut idle: Queue, server: &Server) -> Error {
    server.request_stop();
    wait_for("the shutdown", || {
        idle.arm();
        idle.status().err()
    })
}

fn stopping_finishes_what_was_started(backend: Backend, server: fn(&Stack) -> (&Server, Peer)) {
    let (stack, volume) = Stack::late(backend);
    let idle = stack.connect().open_queue(1).unwrap();
    let connection = stack.connect();
    let mut queue = stalled_writes(&connection, &volume, 8);
    let (server, who) = server(&stack);
    let ended = begin_shutdown(idle, server);
    volume.set_stalled(false);
    assert_eq!(
        (ended.cause(), ended.to_string()),
        (Cause::ShuttingDown, format!("the {who} is shutting down"))
    );
    assert_eq!(complete(&mut queue).iter().filter(|it| it.result.is_ok()).count(), 8);
}

pub fn a_stopping_target_finishes_what_it_started(backend: Backend) {
    stopping_finishes_what_was_started(backend, |stack| (&stack.target, Peer::Target));
}

pub fn a_stopping_relay_finishes_what_it_forwarded(backend: Backend) {
    stopping_finishes_what_was_started(backend, Stack::nearest);
}

pub fn a_write_cut_off_has_an_unknown_outcome(backend: Backend) {
    let (stack, volume) = Stack::late(backend);
    let connection = stack.connect();
    let mut queue = stalled_writes(&connection, &volume, 8);
    stack.nearest().0.request_stop();
    let completions = complete(&mut queue);
    volume.set_stalled(false);
    assert_eq!(completions.len(), 8);
    for completion in completions {
        assert!(matches!(completion.result, Err(Error::OutcomeUnknown { peer: Peer::Relay, .. })));
        assert!(completion.buffer.is_none());
    }
}

pub fn a_close_that_was_never_acknowledged_is_an_error(backend: Backend) {
    let (stack, volume) = Stack::late(backend);
    let idle = stack.connect().open_queue(1).unwrap();
    let connection = stack.connect();
    let _queue = stalled_writes(&connection, &volume, 1);
    begin_shutdown(idle, stack.nearest().0);
    let closed = connection.close();
    volume.set_stalled(false);
    assert!(matches!(closed, Err(Error::Ended { peer: Peer::Relay, .. })), "{closed:?}");
}
