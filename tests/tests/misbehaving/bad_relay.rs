//! A mock relay on the real target, beside the real relay and its initiator.

use zcstore_harness::Wire;
use zcstore_protocol::control::link::{Answer, Call, ToTarget};
use zcstore_protocol::control::{Blob, Cause, Features, Purpose};
use zcstore_protocol::{ConnectionId, Operation, Request, Status, Tag};

use crate::mock::{CREDITS, Frame, Lent, Packets, Queue, READ, Relay, Stream, depth, greetings};
use crate::rig::Rig;
use crate::unsound;

crate::on_shm_and_tcp![
    unsound_requests_are_refused_one_by_one,
    a_call_out_of_turn_fails_its_connection,
    another_links_connection_cannot_be_named,
];

pub fn rig_and_relay(wire: Wire) -> (Rig, Relay) {
    let rig = Rig::new(wire);
    let relay = Relay::link(&rig.servers.address, wire);
    (rig, relay)
}

fn unsound_requests_are_refused_one_by_one(wire: Wire) {
    let (_rig, mut relay) = rig_and_relay(wire);
    let (region, mut queue) = relay.ready();
    unsound::assert_refuses_requests(&mut queue, &region);
    relay.close();
}

fn a_call_out_of_turn_fails_its_connection(wire: Wire) {
    let (mut rig, mut relay) = rig_and_relay(wire);
    let lend = Call::Lend { bytes: 1, handle: Blob::default() };
    for call in [lend, Call::OpenQueue { depth: depth(), address: Blob::default() }] {
        relay.call(call);
        relay.assert_blamed("out of turn");
    }
    relay.open();
    relay.call(greetings::open_on_link(wire));
    relay.assert_blamed("out of turn");
    rig.check();

    relay.call(greetings::open_on_link(if wire == Wire::Shm { Wire::Tcp } else { Wire::Shm }));
    relay.assert_blamed("which is not offered");
}

fn another_links_connection_cannot_be_named(wire: Wire) {
    let (mut rig, mut relay) = rig_and_relay(wire);
    // The bystander has this id on its own link, and a region 0.
    relay.id = ConnectionId(1);
    relay.close();
    rig.check();

    relay.id = ConnectionId(0);
    relay.open();
    let mut queue = relay.open_queue();
    assert_eq!(queue.status_of(READ), Status::OUT_OF_RANGE);
    relay.close();
}

#[test]
fn a_stream_must_open_with_a_preamble_for_the_target() {
    let mut rig = Rig::new(Wire::Tcp);
    let channel = (greetings::preamble(Purpose::Channel).into(), "malformed");
    for (preamble, why) in unsound::preambles(Purpose::Link).into_iter().chain([channel]) {
        Stream::connect(&rig.servers.address, &preamble).assert_refused(why);
        rig.check();
    }
}

#[test]
fn garbage_or_a_message_out_of_turn_ends_the_link() {
    let mut rig = Rig::new(Wire::Shm);
    let address = rig.servers.address.clone();
    let call = ToTarget::Call(ConnectionId(1), Call::Close);
    let cases = [
        (Relay::greet(&address, Wire::Shm), call),
        (Relay::greet(&address, Wire::Shm), ToTarget::Alive),
        (Relay::link(&address, Wire::Shm), greetings::hello()),
    ];
    for (relay, message) in cases {
        relay.link.send(&message);
        relay.link.assert_refused("out of turn");
        rig.check();
    }
    for garbage in [&[][..], &[99], &[1, 1, 99], &[0xFF; 100]] {
        let mut relay = Relay::link(&address, Wire::Shm);
        let _held = relay.ready();
        relay.link.write(&Stream::framed(garbage));
        relay.link.assert_refused("malformed");
        rig.check();
    }
}

#[test]
fn unsound_memory_rings_and_doorbells_are_refused() {
    let (mut rig, mut relay) = rig_and_relay(Wire::Shm);
    for (descriptors, why) in unsound::regions() {
        relay.open();
        relay.ask_to_lend(&descriptors, Lent::BYTES as u64);
        relay.assert_blamed(why);
        rig.check();
    }
    for (descriptors, why) in unsound::queues() {
        relay.open();
        relay.ask_for_queue(&descriptors, depth());
        relay.assert_blamed(why);
        rig.check();
    }
}

#[test]
fn a_wild_ring_count_fails_its_connection() {
    let (mut rig, mut relay) = rig_and_relay(Wire::Shm);
    for count in unsound::ring_counts(1) {
        let (_, mut queue) = relay.ready();
        assert_eq!(queue.status_of(READ), Status::OK);
        queue.rings().claim(count);
        relay.assert_blamed("waiting messages in a ring of 8");
        rig.check();
    }
}

#[test]
fn the_shm_socket_takes_descriptors_only_after_its_token() {
    let (_rig, mut relay) = rig_and_relay(Wire::Shm);
    let socket = Packets::connect(&Packets::invited_by(&relay.invitation()).0);
    socket.send_bytes(&[0; 16]);
    let region = Lent::new();
    socket.pass(&[&region.file]);
    relay.ask_to_lend(&[&region.file], Lent::BYTES as u64);
    relay.assert_blamed("with its token");
}

#[test]
fn a_tcp_stream_needs_a_token_that_has_not_been_used() {
    let (_rig, mut relay) = rig_and_relay(Wire::Tcp);
    relay.open();
    relay.lend();
    relay.call(Call::OpenQueue { depth: depth(), address: Blob::default() });
    let token = relay.queue_address();
    relay.stream(&Blob(vec![0; 16])).assert_refused("no queue is waiting");

    let mut queue = Queue::Tcp(relay.stream(&token));
    assert_eq!(queue.status_of(READ), Status::OK);
    relay.stream(&token).assert_refused("no queue is waiting");
    assert_eq!(queue.status_of(READ), Status::OK);
    relay.close();
}

#[test]
fn an_unsound_frame_fails_its_connection() {
    let (mut rig, mut relay) = rig_and_relay(Wire::Tcp);
    let write = Request { opcode: Operation::Write.into(), ..READ };
    let stale = Tag { generation: 1, ..write.tag };
    let payload = |tag| Frame::<Request> { payloads: &[tag], ..Frame::of(&[]) }.bytes();
    // It starts on the last byte of the 1 MiB.
    let astray = [Request { landing: 1 << 20, ..write }];
    let cases = [
        (vec![0xFF; 256], "more entries than it has credits for"),
        (Frame::of(&[READ; CREDITS + 1]).bytes(), "more entries than it has credits for"),
        (payload(READ.tag), "not the next one asked for"),
        ([Frame::of(&[write]).bytes(), payload(stale)].concat(), "not the next one asked for"),
        (
            Frame { payloads: &[write.tag], ..Frame::of(&astray) }.bytes(),
            "outside its landing memory",
        ),
        (Frame::of(&astray).bytes(), "outside its landing memory"),
    ];
    for (bytes, why) in cases {
        let (_, queue) = relay.ready();
        queue.stream().write(&bytes);
        relay.assert_blamed(why);
        rig.check();
    }
}

#[test]
fn a_relay_that_reads_nothing_or_stops_in_a_frame_blocks_nobody() {
    const LENGTH: u32 = 16 << 20;
    let (mut rig, mut relay) = rig_and_relay(Wire::Tcp);
    relay.open();
    relay.call(Call::Lend { bytes: LENGTH.into(), handle: Blob::default() });
    assert_eq!(relay.answer(), Answer::Lent);
    let (stopped, deaf) = (relay.open_queue(), relay.open_queue());
    stopped.stream().write(&Frame::of(&[READ]).bytes()[..100]);

    // Far more than the sockets hold.
    let reads = Frame::of(&[Request { length: LENGTH, ..READ }; CREDITS]).bytes();
    deaf.stream().write(&reads);
    deaf.stream().read(1);
    rig.check();
    deaf.stream().write(&reads.repeat(3));
    relay.assert_blamed("more messages than it has credits for");
}

#[test]
fn a_peer_of_too_old_a_release_is_told_which_program_to_upgrade() {
    let (mut rig, relay) = rig_and_relay(Wire::Shm);
    let old = Relay::greet(&rig.servers.address, Wire::Shm);
    old.link.send(&greetings::hello_with(Features::default()));
    old.link.assert_refused("upgrade the relay");

    let mut open = greetings::open_on_link(Wire::Shm);
    if let Call::Open { features, .. } = &mut open {
        // It has every feature but a client id.
        features.0 &= !1;
    }
    relay.call(open);
    let Answer::Failed(reason, Cause::Outdated) = relay.answer() else {
        panic!("it is not outdated")
    };
    assert!(reason.as_str().contains("upgrade the initiator"), "{reason}");
    rig.check();
}
