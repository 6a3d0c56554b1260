//! A mock initiator on the real relay.

use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use rustix::net::{AddressFamily, SocketType, socket, sockopt};
use zcstore_harness::{Wire, wait_for};
use zcstore_protocol::control::channel::Call;
use zcstore_protocol::control::{Blob, Features, Purpose};
use zcstore_protocol::{Request, Status, Tag};

use crate::mock::{BLOCK, CREDITS, Initiator, Lent, Queue, READ, Rings, depth, greetings};
use crate::rig::Rig;
use crate::unsound;

crate::on_shm_and_tcp![
    unsound_requests_are_refused_one_by_one,
    an_entry_that_changes_is_served_only_as_it_was_checked,
    memory_that_is_unsafe_to_map_is_refused,
    a_request_beyond_the_depth_ends_the_connection,
];

fn unsound_requests_are_refused_one_by_one(wire: Wire) {
    let rig = Rig::new(wire);
    let (initiator, region, mut queue) = Initiator::ready(&rig.servers.channel);
    unsound::assert_refuses_requests(&mut queue, &region);
    initiator.close();
}

fn an_entry_that_changes_is_served_only_as_it_was_checked(wire: Wire) {
    let mut rig = Rig::new(wire);
    let (initiator, region, mut queue) = Initiator::ready(&rig.servers.channel);
    let ring = queue.rings().outgoing.clone();
    // Reads only, so that no mix of two of them changes the volume.
    let wild = unsound::requests_that_reach_outside().filter(|it| it.opcode == READ.opcode);
    let faces: Vec<_> = wild.flat_map(|wild| [wild, READ]).collect();
    thread::scope(|scope| {
        let sender = scope.spawn(|| {
            let (mut served, mut refused) = (0, 0);
            wait_for("both outcomes", || {
                match queue.status_of(READ) {
                    Status::OK => served += 1,
                    Status::OUT_OF_RANGE => refused += 1,
                    other => panic!("{other}"),
                }
                (served.min(refused) >= 20).then_some(())
            });
        });
        for face in faces.iter().cycle().take_while(|_| !sender.is_finished()) {
            (0..CREDITS as u64).for_each(|position| ring.overwrite(position, face));
        }
    });
    rig.check();
    assert!(region.is_untouched_from(Lent::BYTES));
    initiator.close();
}

fn memory_that_is_unsafe_to_map_is_refused(wire: Wire) {
    let mut rig = Rig::new(wire);
    for (descriptors, why) in unsound::regions() {
        let initiator = Initiator::open(&rig.servers.channel);
        initiator.ask_to_lend(&descriptors, Lent::BYTES as u64);
        initiator.assert_blamed(why);
        rig.check();
    }
}

fn a_request_beyond_the_depth_ends_the_connection(wire: Wire) {
    let rig = Rig::new(wire);
    let (initiator, region, queue) = Initiator::ready(&rig.servers.channel);
    // A full ring at once, so the last one has no slot left.
    for slot in 0..CREDITS as u16 {
        let read = Request { tag: Tag { slot, generation: 0 }, ..READ };
        queue.rings().outgoing.overwrite(slot.into(), &read);
    }
    queue.rings().claim(CREDITS as u64);
    initiator.assert_blamed("beyond the queue's depth");
    assert!(region.is_untouched_from(BLOCK));
}

#[test]
fn a_wild_ring_count_ends_the_connection() {
    let mut rig = Rig::new(Wire::Shm);
    for count in unsound::ring_counts(1) {
        let (initiator, _, mut queue) = Initiator::ready(&rig.servers.channel);
        assert_eq!(queue.status_of(READ), Status::OK);
        queue.rings().claim(count);
        initiator.assert_blamed("waiting messages in a ring of 8");
        rig.check();
    }
}

#[test]
fn the_relay_does_not_believe_its_own_count_in_shared_memory() {
    let rig = Rig::new(Wire::Shm);
    let (initiator, _, mut queue) = Initiator::ready(&rig.servers.channel);
    queue.rings().incoming.published().store(u64::MAX, SeqCst);
    queue.send(READ);
    wait_for("the reply", || (queue.rings().incoming.published().load(SeqCst) == 1).then_some(()));
    assert_eq!(queue.receive().status, Status::OK);
    initiator.close();
}

#[test]
fn unsound_rings_and_doorbells_are_refused() {
    let mut rig = Rig::new(Wire::Shm);
    for (descriptors, why) in unsound::queues() {
        let initiator = Initiator::open(&rig.servers.channel);
        initiator.ask_for_queue(&descriptors, depth());
        initiator.assert_blamed(why);
        rig.check();
    }
}

#[test]
fn a_doorbell_that_leads_nowhere_or_rings_wildly_costs_only_its_queue() {
    let mut rig = Rig::new(Wire::Shm);
    let (initiator, _, mut flooded) = Initiator::ready(&rig.servers.channel);
    let unconnected = socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
    for doorbell in [unconnected, UnixStream::pair().unwrap().0.into()] {
        let (_, [rings, _]) = Rings::create(depth());
        initiator.ask_for_queue(&[rings, doorbell], depth());
        initiator.assert_queue_opened();
    }
    for _ in 0..20 {
        (0..1000).for_each(|_| flooded.rings().doorbell.ring());
        rig.check();
    }
    assert_eq!(flooded.status_of(READ), Status::OK);
    initiator.close();
}

#[test]
fn replies_and_rings_of_the_doorbell_that_are_never_collected_block_nobody() {
    let mut rig = Rig::new(Wire::Shm);
    let initiator = Initiator::open(&rig.servers.channel);
    initiator.lend();
    let (rings, theirs) = Rings::create(depth());
    // The relay's end blocks, and is full after a few bytes.
    sockopt::set_socket_send_buffer_size(&theirs[1], 0).unwrap();
    initiator.ask_for_queue(&theirs, depth());
    initiator.assert_queue_opened();
    let (replies, mut queue) = (rings.incoming.clone(), Queue::Shm(rings));
    for sent in 1..=10 * CREDITS as u64 {
        replies.wants_waking().store(1, SeqCst);
        queue.send(READ);
        wait_for("a reply", || (replies.published().load(SeqCst) == sent).then_some(()));
        rig.check();
    }
    initiator.close();
}

#[test]
fn a_channel_must_open_with_its_preamble() {
    let mut rig = Rig::new(Wire::Shm);
    let others = [
        (greetings::preamble(Purpose::Channel)[..40].into(), "out of turn"),
        (greetings::preamble(Purpose::Link).into(), "out of turn"),
        (greetings::preamble(Purpose::Data).into(), "out of turn"),
    ];
    for (preamble, why) in unsound::preambles(Purpose::Channel).into_iter().chain(others) {
        let initiator = Initiator::connect(&rig.servers.channel);
        initiator.0.send_bytes(&preamble);
        initiator.assert_blamed(why);
        rig.check();
    }
}

#[test]
fn an_outdated_initiator_is_told_to_upgrade() {
    let rig = Rig::new(Wire::Shm);
    let (initiator, mut open) = (Initiator::greet(&rig.servers.channel), greetings::open());
    if let Call::Open { features, .. } = &mut open {
        *features = Features::default();
    }
    initiator.0.send(&open);
    initiator.assert_blamed("upgrade the initiator");
}

#[test]
fn a_call_out_of_turn_ends_the_connection() {
    let mut rig = Rig::new(Wire::Shm);
    let channel = rig.servers.channel.clone();
    let cases = [
        (Initiator::greet(&channel), Call::Lend { bytes: 1, handle: Blob::default() }),
        (Initiator::greet(&channel), Call::OpenQueue { depth: depth(), address: Blob::default() }),
        (Initiator::open(&channel), greetings::open()),
    ];
    for (initiator, call) in cases {
        initiator.0.send(&call);
        initiator.assert_blamed("out of turn");
        rig.check();
    }
}

#[test]
fn a_packet_that_is_no_call_ends_the_connection() {
    let mut rig = Rig::new(Wire::Shm);
    let cases: [(&[&[u8]], _); 5] = [
        (&[&[0]], "malformed"),
        (&[&[0, 99]], "malformed"),
        // A `Lend` whose handle claims to be 4 GiB long.
        (&[&[0, 1, 1, 0xFF, 0xFF, 0xFF, 0xFF, 0x0F]], "malformed"),
        (&[&[2]], "has no place for"),
        (&[&[1], &[1]], "has no place for"),
    ];
    for (packets, why) in cases {
        let initiator = Initiator::open(&rig.servers.channel);
        packets.iter().for_each(|packet| initiator.0.0.send(packet, &[]).unwrap());
        initiator.assert_blamed(why);
        rig.check();
    }
}
