//! Mock targets behind the real relay. The bystander is a connection that the mock serves well.

use std::net::TcpListener;
use std::sync::atomic::Ordering::SeqCst;

use zcstore_harness::{Deployment, Process, Wire, unique_channel, wait_for};
use zcstore_protocol::control::link::{Answer, Call, ToRelay, ToTarget};
use zcstore_protocol::control::{
    Blob, BootId, Cause, Client, Epoch, Fault, Features, Location, Preamble, Role, Text, VolumeId,
    channel,
};
use zcstore_protocol::limits::MAX_TRANSFER;
use zcstore_protocol::{ConnectionId, Geometry, Operation, Reply, Request, Status, Tag};

use crate::mock::{BLOCK, Frame, Initiator, READ, Served, Stream, Target, greetings};
use crate::rig::{PATIENT, assert_stops_cleanly};
use crate::unsound;

crate::on_shm_and_tcp![
    an_unsound_geometry_never_reaches_the_initiator,
    an_answer_out_of_turn_ends_its_connection,
    a_reply_to_nothing_in_flight_ends_its_connection,
    garbage_ends_the_link_and_the_relay_dials_again,
    an_open_that_a_lost_link_left_unanswered_is_not_sent_again,
];

struct Rig {
    target: Target,
    /// It always has a read in flight, in the slot that the other connections use.
    bystander: Served,
    relay: Process,
}

impl Rig {
    fn new(wire: Wire) -> Self {
        let (listener, channel) = (TcpListener::bind("127.0.0.1:0").unwrap(), unique_channel());
        let address = listener.local_addr().unwrap().to_string();
        // A pushed write's payload has moved before the target can misbehave about it.
        let flags = format!("{} {PATIENT} --write-mode pull", wire.flags());
        let relay = Deployment::start_relay(&address, &channel, &flags);
        let target = Target::new(listener, channel, wire);
        relay.prints("ready");
        Self { bystander: reading(&target), target, relay }
    }

    #[track_caller]
    fn check(&mut self) {
        self.bystander.finish_read();
        assert!(self.bystander.region.is_untouched_from(BLOCK));
        self.bystander.start(READ);
    }

    /// Asserts that `served` is ended for `why`, after only this many replies.
    #[track_caller]
    fn assert_ends(&mut self, served: &Served, replies: u64, why: &str) {
        self.target.assert_blamed(served.id, &served.initiator, why);
        assert_eq!(served.at_initiator.rings().incoming.published().load(SeqCst), replies);
        self.check();
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.bystander.finish_read();
            // Or the relay would wait for us to acknowledge its close.
            self.target.link.send(&ToRelay::Refused(Text::of("is done")));
            assert_stops_cleanly(&mut self.relay);
        }
    }
}

/// A connection with a read in flight.
fn reading(target: &Target) -> Served {
    let mut served = target.serve();
    served.start(READ);
    served
}

fn an_unsound_geometry_never_reaches_the_initiator(wire: Wire) {
    let mut rig = Rig::new(wire);
    let sound = Target::GEOMETRY;
    for geometry in [
        Geometry { io_alignment: 0, ..sound },
        Geometry { buffer_alignment: 0, ..sound },
        Geometry { buffer_alignment: 48, ..sound },
        Geometry { block_size: 0, ..sound },
        Geometry { block_size: sound.max_transfer + 512, ..sound },
        Geometry { max_transfer: MAX_TRANSFER + 1, ..sound },
    ] {
        let (id, initiator) = rig.target.opening();
        rig.target.answer(id, greetings::opened_on_link(geometry, Blob(vec![0; 32])));
        rig.target.assert_blamed(id, &initiator, "geometry");
        rig.check();
    }
}

fn an_answer_out_of_turn_ends_its_connection(wire: Wire) {
    let mut rig = Rig::new(wire);
    let unasked = [Answer::Lent, Answer::QueueOpened { address: Blob::default() }, Answer::Closed];
    for answer in unasked.clone() {
        let (id, initiator) = rig.target.opening();
        rig.target.answer(id, answer);
        rig.target.assert_blamed(id, &initiator, "out of turn");
    }
    let opened = greetings::opened_on_link(Target::GEOMETRY, Blob::default());
    for answer in unasked.into_iter().chain([opened]) {
        // One for a connection that the relay does not have is passed over.
        rig.target.answer(ConnectionId(u64::MAX), answer.clone());
        let served = reading(&rig.target);
        rig.target.answer(served.id, answer);
        rig.assert_ends(&served, 0, "out of turn");
    }
}

fn a_reply_to_nothing_in_flight_ends_its_connection(wire: Wire) {
    let mut rig = Rig::new(wire);
    for tag in unsound::TAGS {
        let mut served = reading(&rig.target);
        served.at_target.send(Reply::new(tag, Status::OK));
        rig.assert_ends(&served, 0, "which is not in flight");
    }
    let mut served = reading(&rig.target);
    served.finish_read();
    served.at_target.send(Reply::new(READ.tag, Status::OK));
    rig.assert_ends(&served, 1, "answered");
}

fn garbage_ends_the_link_and_the_relay_dials_again(wire: Wire) {
    let mut rig = Rig::new(wire);
    for (message, why) in unsound::link_messages(wire) {
        rig.target.link.write(&Stream::framed(&message));
        rig.bystander.initiator.assert_ended(Role::Target, why);
        assert_eq!(rig.bystander.initiator.answer(), channel::Answer::Closed);
        rig.target.link_anew();
        rig.bystander = reading(&rig.target);
        rig.check();
    }
}

#[test]
fn an_invitation_that_leads_nowhere_ends_its_connection() {
    let mut rig = Rig::new(Wire::Shm);
    let unclaimed = zcstore_os::host::random::<32>().unwrap();
    for (bytes, why) in [(31, "malformed address"), (32, "is on another machine")] {
        let (id, initiator) = rig.target.opening();
        let invitation = Blob(unclaimed[..bytes].into());
        rig.target.answer(id, greetings::opened_on_link(Target::GEOMETRY, invitation));
        rig.target.assert_blamed(id, &initiator, why);
        rig.check();
    }
}

#[test]
fn a_token_that_is_too_short_ends_its_connection() {
    let mut rig = Rig::new(Wire::Tcp);
    let (id, initiator, _) = rig.target.opened();
    let _queue = rig.target.opening_queue(&initiator);
    rig.target.answer(id, Answer::QueueOpened { address: Blob(vec![0; 15]) });
    initiator.assert_queue_opened();
    rig.target.assert_blamed(id, &initiator, "malformed address");
    rig.check();
}

#[test]
fn a_wild_ring_count_ends_its_connection() {
    let mut rig = Rig::new(Wire::Shm);
    // The relay has taken the answer to its probe.
    for count in unsound::ring_counts(1) {
        let served = reading(&rig.target);
        served.at_target.rings().claim(count);
        rig.assert_ends(&served, 0, "waiting messages in a ring of 8");
    }
}

#[test]
fn an_unsound_frame_ends_its_connection_and_reaches_no_memory() {
    let mut rig = Rig::new(Wire::Tcp);
    let tag = Tag { slot: 1, generation: 0 };
    let write = Request { tag, opcode: Operation::Write.into(), ..READ };
    for (bytes, why) in unsound::reply_frames(READ.tag, write.tag) {
        let mut served = reading(&rig.target);
        served.start(write);
        served.at_target.stream().write(&bytes);
        rig.assert_ends(&served, 0, why);
        assert!(served.region.is_untouched_from(0));
    }
}

#[test]
fn a_target_that_stops_in_a_payload_blocks_no_other_connection() {
    let mut rig = Rig::new(Wire::Tcp);
    let mut served = reading(&rig.target);
    let reply = [Reply::new(READ.tag, Status::OK)];
    let frame = Frame { payloads: &[READ.tag], ..Frame::of(&reply) }.bytes();
    served.at_target.stream().write(&frame[..BLOCK]);
    rig.check();
    served.at_target.stream().write(&frame[BLOCK..]);
    assert_eq!([served.at_initiator.receive()], reply);
    assert!(served.region.is_untouched_from(BLOCK));
}

/// The target may have recorded its epoch.
fn an_open_that_a_lost_link_left_unanswered_is_not_sent_again(wire: Wire) {
    let mut rig = Rig::new(wire);
    let (_, initiator) = rig.target.opening();
    rig.target.link.hang_up();
    assert_eq!(fault_of(&initiator).cause(), Cause::Disconnected);
    rig.target.link_anew();
    rig.bystander = reading(&rig.target);
}

#[test]
fn a_client_supersedes_only_its_connections_of_the_same_boot() {
    let (_relay, channel, [listener]) = relay_with_targets();
    let link = welcome(&listener, Features::OURS);
    let client = greetings::new_client();
    let open = |boot, epoch| {
        let mut call = greetings::open();
        if let channel::Call::Open { client: sent, host, .. } = &mut call {
            (*sent, host.boot) = (Client { epoch: Epoch(epoch), ..client }, BootId([boot; 16]));
        }
        let initiator = Initiator::greet(&channel);
        initiator.0.send(&call);
        initiator
    };
    // Clones are for the target to judge, whichever has the higher epoch.
    let [(first, first_id), _later_clone, _earlier_clone] =
        [(1, 5), (2, 6), (3, 4)].map(|(boot, epoch)| (open(boot, epoch), next_open(&link)));

    assert_eq!(fault_of(&open(1, 5)).cause(), Cause::Superseded);
    let _successor = open(1, 6);
    assert_eq!(fault_of(&first).cause(), Cause::Superseded);
    assert_eq!(next_call(&link), (first_id, Call::Close));
    link.send(&ToRelay::Answer(first_id, Answer::Closed));
    next_open(&link);
}

#[test]
fn an_outdated_target_is_named_at_once_and_dialed_until_it_is_upgraded() {
    let (relay, channel, [listener]) = relay_with_targets();
    for _ in 0..2 {
        let _link = welcome(&listener, Features::default());
        assert_outdated(&fault_of(&opening(&channel)));
    }
    let link = welcome(&listener, Features::OURS);
    relay.logs("linked to the target");
    let _initiator = opening(&channel);
    next_open(&link);

    let log = relay.log();
    let waits: Vec<_> = log.lines().filter(|line| line.contains("waiting for the")).collect();
    assert!(matches!(waits[..], [line] if line.contains(": it is of an older release")), "{log}");
}

#[test]
fn an_outdated_target_counts_only_if_no_other_has_the_volume() {
    let (relay, channel, [old, new]) = relay_with_targets();
    let (_old, new) = (welcome(&old, Features::default()), welcome(&new, Features::OURS));
    relay.logs("upgrade the target");

    let _served = opening(&channel);
    locate(&new, Ok(MULTI_TARGET));
    next_open(&new);

    let refused = opening(&channel);
    locate(&new, Err(Fault::new(Role::Target, Cause::NoSuchVolume, "has no such volume")));
    assert_outdated(&fault_of(&refused));
}

#[test]
fn a_release_reaches_only_a_target_whose_claims_last() {
    for features in [Features::OURS, Features::REQUIRED] {
        let (_relay, channel, [listener]) = relay_with_targets();
        let (link, initiator) = (welcome(&listener, features), opening(&channel));
        let (id, invitation) = (next_open(&link), Blob(vec![0; 32]));
        link.send(&ToRelay::Answer(id, greetings::opened_on_link(Target::GEOMETRY, invitation)));
        initiator.assert_opened();

        initiator.0.send(&channel::Call::Release);
        if features == Features::OURS {
            assert_eq!(next_call(&link), (id, Call::Release));
            link.send(&ToRelay::Answer(id, Answer::Released));
            assert_eq!(initiator.answer(), channel::Answer::Released);
        } else {
            let channel::Answer::Refused(fault) = initiator.answer() else { panic!("no refusal") };
            assert_outdated(&fault);
        }
        initiator.0.send(&channel::Call::Summarize(0));
        assert_eq!(next_call(&link), (id, Call::Summarize(0)));
    }
}

#[test]
fn an_open_goes_on_to_another_target_only_if_the_first_has_recorded_nothing() {
    use Cause::{Disconnected, Io, Locked, NoSpace, OtherFabric, System, Unknown, Unreachable};

    for cause in [Locked, Unreachable, System, OtherFabric, Disconnected, Io, NoSpace, Unknown] {
        let (relay, channel, listeners) = relay_with_targets::<2>();
        let links = listeners.each_ref().map(|listener| welcome(listener, Features::OURS));
        wait_for("both links", || (relay.log().matches("linked to").count() == 2).then_some(()));
        let located = || {
            let initiator = opening(&channel);
            links.iter().for_each(|link| locate(link, Ok(MULTI_TARGET)));
            initiator
        };
        let (initiator, id) = (located(), next_open(&links[0]));
        links[0].send(&ToRelay::Answer(id, Answer::Failed(Text::of("refuses"), cause)));
        assert_eq!(next_call(&links[0]), (id, Call::Close));
        if matches!(cause, Locked | Unreachable | System | OtherFabric) {
            assert_eq!(next_open(&links[1]), id);
            continue;
        }
        assert_eq!(fault_of(&initiator).cause(), cause);
        // The client's next try avoids a target that has failed to store a record.
        let _next_try = located();
        next_open(&links[usize::from(cause != Unknown)]);
    }
}

const MULTI_TARGET: Location =
    Location { id: Some(VolumeId([1; 16])), is_shared: true, has_lock: false };

/// A relay on `tcp`, its channel, and where it dials its targets.
fn relay_with_targets<const N: usize>() -> (Process, String, [TcpListener; N]) {
    let listeners = [(); N].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let channel = unique_channel();
    let mut flags = format!("--command-channel-name {channel} {} {PATIENT}", Wire::Tcp.flags());
    for listener in &listeners {
        listener.set_nonblocking(true).unwrap();
        flags += &format!(" --target {}", listener.local_addr().unwrap());
    }
    (Process::start("comch_to_rdma", flags.split_whitespace()), channel, listeners)
}

/// Takes the relay's next link as a target with these features.
fn welcome(listener: &TcpListener, features: Features) -> Stream {
    let link = Stream::new(wait_for("the relay", || listener.accept().ok()).0);
    link.read(Preamble::BYTES);
    assert!(matches!(link.receive(), ToTarget::Hello { .. }));
    let mut welcome = greetings::welcome(Wire::Tcp);
    if let ToRelay::Welcome { features: sent, .. } = &mut welcome {
        *sent = features;
    }
    link.send(&welcome);
    link
}

fn opening(channel: &str) -> Initiator {
    let initiator = Initiator::greet(channel);
    initiator.0.send(&greetings::open());
    initiator
}

#[track_caller]
fn next_call(link: &Stream) -> (ConnectionId, Call) {
    match link.receive() {
        ToTarget::Call(_, Call::List) => next_call(link),
        ToTarget::Call(id, call) => (id, call),
        other => panic!("{other:?} is no call"),
    }
}

#[track_caller]
fn next_open(link: &Stream) -> ConnectionId {
    let (id, call) = next_call(link);
    assert!(matches!(call, Call::Open { .. }), "{call:?}");
    id
}

/// Answers the relay's next call, which must be `Locate`.
#[track_caller]
fn locate(link: &Stream, answer: Result<Location, Fault>) {
    let (id, call) = next_call(link);
    assert!(matches!(call, Call::Locate { .. }), "{call:?}");
    link.send(&ToRelay::Answer(id, Answer::Located(answer)));
}

#[track_caller]
fn fault_of(initiator: &Initiator) -> Fault {
    match initiator.answer() {
        channel::Answer::Ended(fault) => fault,
        other => panic!("{other:?} does not end it"),
    }
}

#[track_caller]
fn assert_outdated(fault: &Fault) {
    assert_eq!((fault.role, fault.cause()), (Role::Target, Cause::Outdated), "{fault}");
    assert!(fault.reason.as_str().ends_with("upgrade the target"), "{fault}");
}
