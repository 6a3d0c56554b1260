//! The limits of `docs/protocol.md`, each reached and then passed by one. The numbers are that
//! page's, not the code's constants.

use std::time::Duration;

use zcstore_harness::Wire;
use zcstore_protocol::control::link::{self, ToRelay, ToTarget};
use zcstore_protocol::control::{Blob, Role, channel, encode};
use zcstore_protocol::{ConnectionId, Depth, Request, Status};

use crate::bad_relay::rig_and_relay;
use crate::live::assert_refused;
use crate::mock::{Initiator, Lent, READ, Relay, Rings, Stream, depth, greetings};
use crate::rig::Rig;

crate::on_shm_and_tcp![regions, queues, request_length];

const CONNECTIONS: usize = 16_384;
const CONTROL_BYTES: usize = 4080;

/// The number of `OpenQueue` among the calls, for depths that its type cannot hold.
const OPEN_QUEUE: u8 = 2;

fn regions(wire: Wire) {
    let (rig, mut relay) = rig_and_relay(wire);
    let region = Lent::new();
    for (earlier, bytes, why) in [
        (576, Lent::BYTES as u64, "at most 576 regions"),
        (0, 0, "outside the allowed range"),
        (0, (256 << 30) + 1, "outside the allowed range"),
    ] {
        let initiator = Initiator::open(&rig.servers.channel);
        (0..earlier).for_each(|_| drop(initiator.lend()));
        initiator.ask_to_lend(&[&region.file], bytes);
        assert_refused(&initiator, why);
        initiator.close();

        relay.open();
        (0..earlier).for_each(|_| drop(relay.lend()));
        relay.ask_to_lend(&[&region.file], bytes);
        relay.assert_refused(why);
    }
}

/// Only a target on `tcp` takes a region's size on trust, so only there does this need no memory.
#[test]
fn the_largest_region() {
    let (_rig, mut relay) = rig_and_relay(Wire::Tcp);
    relay.open();
    relay.call(link::Call::Lend { bytes: 256 << 30, handle: Blob::default() });
    assert_eq!(relay.answer(), link::Answer::Lent);
    relay.close();
}

fn queues(wire: Wire) {
    let (mut rig, mut relay) = rig_and_relay(wire);
    let initiator = Initiator::open(&rig.servers.channel);
    let _held: Vec<_> = (0..256).map(|_| initiator.open_queue(depth())).collect();
    rig.check();
    initiator.ask_for_queue(&Rings::create(depth()).1, depth());
    assert_refused(&initiator, "at most 256 queues");

    relay.open();
    let _held: Vec<_> = (0..256).map(|_| relay.open_queue()).collect();
    rig.check();
    relay.ask_for_queue(&Rings::create(depth()).1, depth());
    relay.assert_refused("at most 256 queues");
}

fn request_length(wire: Wire) {
    const LONGEST: u32 = 16 << 20;
    // The next length that is aligned.
    let too_long = Request { length: LONGEST + 64, ..READ };
    let bytes = too_long.length as usize;
    let (region, _) = zcstore_os::Region::create(1, bytes, bytes).unwrap();
    let (rig, mut relay) = rig_and_relay(wire);

    let initiator = Initiator::open(&rig.servers.channel);
    initiator.ask_to_lend(&[region.file()], bytes as u64);
    assert_eq!(initiator.answer(), channel::Answer::Lent);
    let mut queue = initiator.open_queue(depth());
    assert_eq!(queue.status_of(Request { length: LONGEST, ..READ }), Status::OK);
    assert_eq!(queue.status_of(too_long), Status::OUT_OF_RANGE);
    initiator.close();

    relay.open();
    relay.ask_to_lend(&[region.file()], bytes as u64);
    assert_eq!(relay.answer(), link::Answer::Lent);
    let mut queue = relay.open_queue();
    assert_eq!(queue.status_of(too_long), Status::OUT_OF_RANGE);
    relay.close();
}

#[test]
fn queue_depth() {
    let rig = Rig::new(Wire::Shm);
    for depth in [0u16, 4097] {
        let initiator = Initiator::open(&rig.servers.channel);
        initiator.lend();
        let mut deepest = initiator.open_queue(Depth::new(4096).unwrap());
        assert_eq!(deepest.status_of(READ), Status::OK);
        initiator.0.send(&(OPEN_QUEUE, depth, Blob::default()));
        initiator.assert_blamed("malformed");

        let mut relay = Relay::link(&rig.servers.address, Wire::Shm);
        relay.open();
        relay.link.send(&(1u8, relay.id, OPEN_QUEUE, depth, Blob::default()));
        relay.link.assert_refused("malformed");
    }
}

#[test]
fn control_message() {
    let (rig, relay) = rig_and_relay(Wire::Shm);
    let padded = |mut message: Vec<u8>, bytes| {
        message.resize(bytes, 0);
        message
    };
    let open = encode(&greetings::open()).unwrap();
    let initiator = Initiator::greet(&rig.servers.channel);
    initiator.0.send_bytes(&padded(open.clone(), CONTROL_BYTES));
    initiator.assert_opened();
    initiator.0.send_bytes(&padded(open, CONTROL_BYTES + 1));
    initiator.assert_blamed("sent a message of more than");

    let probe = |bytes| Stream::framed(&padded(encode(&ToTarget::Probe).unwrap(), bytes));
    relay.link.write(&probe(CONTROL_BYTES));
    assert_eq!(relay.link.receive::<ToRelay>(), ToRelay::Alive);
    relay.link.write(&probe(CONTROL_BYTES + 1));
    relay.link.assert_refused("4081 bytes; the limit is 4080");

    // The target does not wait for a message that it would refuse.
    let relay = Relay::link(&rig.servers.address, Wire::Shm);
    relay.link.write(&u32::MAX.to_le_bytes());
    relay.link.assert_refused("the limit is 4080");
}

#[test]
fn io_timeout() {
    let rig = Rig::new(Wire::Shm);
    let open = |timeout| {
        let initiator = Initiator::greet(&rig.servers.channel);
        initiator.0.send(&greetings::open_with("", timeout));
        initiator
    };
    let [least, most] = [Duration::from_millis(10), Duration::from_secs(24 * 60 * 60)];
    for timeout in [least, most] {
        open(timeout).assert_opened();
    }
    let one = Duration::from_nanos(1);
    for timeout in [least - one, most + one, Duration::MAX] {
        open(timeout).assert_blamed("outside the allowed range");
    }
}

#[test]
fn name() {
    let rig = Rig::new(Wire::Shm);
    // `Text` would cut it before it is sent, so a byte is added on the wire. 0x80 0x08 is 1024.
    let mut open =
        encode(&greetings::open_with(&"n".repeat(1024), Duration::from_secs(1))).unwrap();
    let length = open.windows(3).position(|it| it == [0x80, 0x08, b'n']).unwrap();
    open[length] += 1;
    open.insert(length + 2, b'n');

    let initiator = Initiator::greet(&rig.servers.channel);
    initiator.0.send_bytes(&open);
    let channel::Answer::Ended(fault) = initiator.answer() else { panic!("it was opened") };
    assert!(fault.reason.as_str().starts_with("has no volume 'nnn"), "{fault}");
    assert_eq!(fault.reason.as_str().len(), 1024);
}

#[test]
fn connections_on_a_link() {
    let (mut rig, relay) = rig_and_relay(Wire::Tcp);
    let open = |id: usize| {
        let call = ToTarget::Call(ConnectionId(id as u64), greetings::open_on_link(Wire::Tcp));
        Stream::framed(&encode(&call).unwrap())
    };
    relay.link.write(&(0..CONNECTIONS).flat_map(open).collect::<Vec<_>>());
    for _ in 0..CONNECTIONS {
        assert!(matches!(relay.link.receive(), ToRelay::Answer(_, link::Answer::Opened { .. })));
    }
    rig.check();
    relay.link.write(&open(CONNECTIONS));
    relay.link.assert_refused("more than 16384 connections");
}

#[test]
#[ignore = "needs a hard limit of 20,000 descriptors"]
fn connections_on_a_relay() {
    let mut rig = Rig::new(Wire::Tcp);
    // The bystander has one.
    let mut held: Vec<_> =
        (1..CONNECTIONS).map(|_| Initiator::open(&rig.servers.channel)).collect();
    Initiator::connect(&rig.servers.channel)
        .assert_ended(Role::Relay, "limit of 16384 connections");
    rig.check();
    held.pop().unwrap().close();
    Initiator::open(&rig.servers.channel).close();
}
