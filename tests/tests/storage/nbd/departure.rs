//! What a client that has gone leaves behind, and what its successor finds.

use rustix::process::Signal;
use zcstore_harness::{Backend, Stack, Wire, wait_for};

use super::Export;
use super::client::{Client, DISC, EIO, ESHUTDOWN, OPT_GO, READ, Request, TRIM, WRITE_ZEROES};
use crate::rig::{FILE, MEMORY, Rig};

const BLOCK: usize = 4096;

/// One for each of the first `blocks` blocks.
fn writes(blocks: usize, bytes: usize, byte: u8) -> Vec<Request> {
    (0..blocks).map(|block| Request::write(block * bytes, &vec![byte; bytes])).collect()
}

/// In one call, since many short ones fill a socket sooner.
fn encode(batch: &[Request]) -> Vec<u8> {
    batch.iter().flat_map(|request| request.encode(0)).collect()
}

#[test]
fn a_successor_waits_for_what_it_overlaps_and_for_nothing_else() {
    const BLOCKS: usize = 24;
    let (stack, volume) = Stack::late(Backend::plain(Wire::Shm));
    let export = Export::on(&stack.channel, "--io-timeout 1h");
    for ending in [None, Some(Request::new(DISC, 0, 0))] {
        let mut old = writes(BLOCKS, BLOCK, 1);
        old[0] = Request::new(TRIM, 0, BLOCK);
        old[1] = Request::new(WRITE_ZEROES, BLOCK, BLOCK);
        old.extend(ending);
        volume.set_stalled(true);
        let departed = export.client();
        departed.send(&old);
        wait_for("the requests to start", || (volume.jobs() == BLOCKS).then_some(()));
        drop(departed);

        let (successor, mut new) = (export.client(), writes(BLOCKS, BLOCK, 2));
        new.push(Request::new(READ, BLOCKS * BLOCK, BLOCK));
        successor.send(&new);
        wait_for("the read to start", || (volume.jobs() > BLOCKS).then_some(()));
        export.process.comes_to_rest();
        let started = volume.jobs();
        volume.set_stalled(false);
        assert_eq!(started, BLOCKS + 1);
        assert!(successor.receive(&new).iter().all(Result::is_ok));
        assert!(successor.read(0, BLOCKS * BLOCK).unwrap() == [2; BLOCKS * BLOCK]);
    }
}

/// More requests than a client may have under way, so that some stay in its socket.
const MANY: usize = 600;

#[test]
fn all_before_a_disconnect_is_served_and_comes_before_a_successors_requests() {
    let (stack, volume) = Stack::late(Backend::plain(Wire::Shm));
    let export = Export::on(&stack.channel, "--io-timeout 1h");
    for (has_disconnect, expected) in [(false, 0), (true, 1)] {
        let mut batch = writes(MANY, 128, 1);
        batch.extend(has_disconnect.then(|| Request::new(DISC, 0, 0)));
        volume.set_stalled(true);
        export.client().0.send(&encode(&batch));

        let (successor, last) = (export.client(), (MANY - 1) * 128);
        let batch = [Request::write(last, &[2; 64])];
        successor.send(&batch);
        export.process.comes_to_rest();
        volume.set_stalled(false);
        successor.receive(&batch).remove(0).unwrap();
        let found = successor.read(0, MANY * 128).unwrap();
        assert_eq!([last - 1, last, last + 64].map(|at| found[at]), [expected, 2, expected]);
        assert!(!has_disconnect || found[..last].iter().all(|&it| it == 1));
    }
}

#[test]
fn requests_before_a_disconnect_outlast_their_socket_and_the_exports_stop() {
    for is_stopped in [false, true] {
        let rig = Rig::new(MEMORY);
        let mut export = Export::new(&rig, "");
        let (client, mut batch) = (export.client(), writes(64, 512, 1));
        batch.push(Request::new(DISC, 0, 0));
        client.read(0, 1).unwrap();
        export.process.freeze();
        client.0.send(&encode(&batch));
        drop(client);
        if is_stopped {
            export.process.signal(Signal::TERM);
        }
        export.process.signal(Signal::CONT);
        if is_stopped {
            export.process.wait().exited(0);
        }
        wait_for("the writes", || (rig.contents()[..64 * 512] == [1; 64 * 512]).then_some(()));
    }
}

/// The export finds both at once, and would take turns at them.
#[test]
fn a_successor_follows_a_client_whose_departure_has_not_been_noticed() {
    const WRITES: usize = 250;
    let rig = Rig::new(MEMORY);
    let export = Export::new(&rig, "--control-timeout 1h");
    let (mut old, last) = (writes(WRITES, 256, 1), (WRITES - 1) * 256);
    old.push(Request::new(DISC, 0, 0));
    let new = [Request::write(last, &[2; 256])];
    for _ in 0..20 {
        let (departed, successor) = (export.client(), export.haggle());
        export.process.freeze();
        departed.0.send(&encode(&old));
        drop(departed);
        successor.send(OPT_GO, &[0; 6]);
        successor.0.send(&encode(&new));
        export.process.signal(Signal::CONT);
        successor.replies(OPT_GO);
        let successor = Client(successor.0);
        successor.receive(&new).remove(0).unwrap();
        export.process.comes_to_rest();
        assert_eq!(successor.read(last, 1), Ok(vec![2]));
    }
}

#[test]
fn a_client_that_waits_for_buffers_at_a_stop_holds_up_no_departed_ones_write() {
    let rig = Rig::new(FILE);
    let mut export = Export::new(&rig, "");
    let [waiting, departed] = [(); 2].map(|()| export.client());
    rig.servers.target.freeze();
    waiting.send(&[Request::new(READ, 0, 1 << 20)]);
    wait_for("a lender", || (export.process.threads_named("lender") > 0).then_some(()));
    departed.send(&[Request::write(0, b"last"), Request::new(DISC, 0, 0)]);
    drop(departed);
    export.process.signal(Signal::TERM);
    assert_eq!(waiting.receive(&[Request::new(READ, 0, 1 << 20)]), [Err(ESHUTDOWN)]);
    rig.servers.target.signal(Signal::CONT);
    export.process.wait();
    assert_eq!(rig.folder.read("disk.img")[..4], *b"last");
}

#[test]
fn a_write_that_waits_for_buffers_is_not_overtaken_by_a_later_clients_zeroes() {
    let rig = Rig::new(MEMORY);
    let export = Export::new(&rig, "");
    let (first, zeroes) = (export.client(), [Request::new(WRITE_ZEROES, 0, 8192)]);
    rig.servers.target.freeze();
    first.send(&[Request::write(0, &[1; 8192]), Request::new(DISC, 0, 0)]);
    wait_for("a lender", || (export.process.threads_named("lender") > 0).then_some(()));
    let second = export.client();
    second.send(&zeroes);
    export.process.comes_to_rest();
    rig.servers.target.signal(Signal::CONT);
    assert!(second.receive(&zeroes)[0].is_ok() && first.receive(&zeroes)[0].is_ok());
    assert_eq!(second.read(0, 4).unwrap(), [0; 4]);
}

#[test]
fn after_the_reconnect_timeout_a_request_that_lacks_buffers_fails_and_drops_nobody() {
    let mut rig = Rig::new(FILE);
    let export = Export::new(&rig, "--reconnect-timeout 100ms --io-timeout 60s");
    let ([paused, other], long) =
        ([(); 2].map(|()| export.client()), [Request::new(READ, 0, 1 << 20)]);
    paused.send(&long);
    // Its reply has begun.
    paused.0.take(16);
    rig.servers.target.stop();
    assert_eq!(other.read(0, 8192), Err(EIO));
    assert_eq!(paused.0.take(1 << 20).len(), 1 << 20);
}
