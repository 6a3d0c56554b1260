//! A mock initiator, on the software channel.

use std::os::fd::AsFd;

use zcstore_os::SocketName;
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{Blob, Purpose, Role};
use zcstore_protocol::{Depth, Reply, Request};

use super::{Lent, Packets, Queue, Rings, depth, greetings};

pub struct Initiator(pub Packets);

impl Initiator {
    /// One that has said nothing yet.
    pub fn connect(channel: &str) -> Self {
        Self(Packets::connect(&SocketName::Abstract(format!("zcstore/{channel}"))))
    }

    /// One that has sent its preamble.
    pub fn greet(channel: &str) -> Self {
        let initiator = Self::connect(channel);
        initiator.0.send_bytes(&greetings::preamble(Purpose::Channel));
        initiator
    }

    /// One with a connection.
    #[track_caller]
    pub fn open(channel: &str) -> Self {
        let initiator = Self::greet(channel);
        initiator.0.send(&greetings::open());
        initiator.assert_opened();
        initiator
    }

    /// One with a region and a queue too.
    pub fn ready(channel: &str) -> (Self, Lent, Queue<Request, Reply>) {
        let initiator = Self::open(channel);
        let region = initiator.lend();
        let queue = initiator.open_queue(depth());
        (initiator, region, queue)
    }

    pub fn ask_to_lend(&self, descriptors: &[impl AsFd], bytes: u64) {
        self.0.pass(descriptors);
        self.0.send(&Call::Lend { bytes, handle: Blob::default() });
    }

    #[track_caller]
    pub fn lend(&self) -> Lent {
        let region = Lent::new();
        self.ask_to_lend(&[&region.file], Lent::BYTES as u64);
        assert_eq!(self.answer(), Answer::Lent);
        region
    }

    pub fn ask_for_queue(&self, descriptors: &[impl AsFd], depth: Depth) {
        self.0.pass(descriptors);
        self.0.send(&Call::OpenQueue { depth, address: Blob::default() });
    }

    #[track_caller]
    pub fn open_queue(&self, depth: Depth) -> Queue<Request, Reply> {
        let (rings, theirs) = Rings::create(depth);
        self.ask_for_queue(&theirs, depth);
        self.assert_queue_opened();
        Queue::Shm(rings)
    }

    #[track_caller]
    pub fn answer(&self) -> Answer {
        self.0.receive()
    }

    #[track_caller]
    pub fn assert_opened(&self) {
        let answer = self.answer();
        assert!(matches!(answer, Answer::Opened { .. }), "{answer:?}");
    }

    #[track_caller]
    pub fn assert_queue_opened(&self) {
        let answer = self.answer();
        assert!(matches!(answer, Answer::QueueOpened { .. }), "{answer:?}");
    }

    /// Asserts that the relay ends the connection, blaming `role` for a reason that holds `why`.
    #[track_caller]
    pub fn assert_ended(&self, role: Role, why: &str) {
        let answer = self.answer();
        assert!(
            matches!(&answer, Answer::Ended(it) if it.role == role && it.reason.as_str().contains(why)),
            "{answer:?}, not the {role}'s '{why}'"
        );
    }

    /// Asserts that the connection is ended as our own fault, and then let go of.
    #[track_caller]
    pub fn assert_blamed(self, why: &str) {
        self.assert_ended(Role::Initiator, why);
        assert_eq!(self.answer(), Answer::Closed);
    }

    #[track_caller]
    pub fn close(self) {
        self.0.send(&Call::Close);
        assert_eq!(self.answer(), Answer::Closed);
    }
}
