//! A mock relay, on a control link of its own to a real target.

use std::os::fd::AsFd;

use zcstore_harness::Wire;
use zcstore_protocol::control::link::{Answer, Call, ToRelay, ToTarget};
use zcstore_protocol::control::{Blob, Fault, Purpose, Role};
use zcstore_protocol::{ConnectionId, Depth, Reply, Request};

use super::{Lent, Packets, Queue, Rings, Stream, depth, greetings};

/// It has one connection at a time.
pub struct Relay {
    pub link: Stream,
    pub id: ConnectionId,
    /// The connection's socket, on `shm`.
    socket: Option<Packets>,
    address: String,
    wire: Wire,
}

impl Relay {
    /// One that has sent its preamble.
    pub fn greet(address: &str, wire: Wire) -> Self {
        let link = Stream::connect(address, &greetings::preamble(Purpose::Link));
        Self { link, id: ConnectionId(0), socket: None, address: address.into(), wire }
    }

    /// One that has been welcomed.
    pub fn link(address: &str, wire: Wire) -> Self {
        let relay = Self::greet(address, wire);
        relay.link.send(&greetings::hello());
        assert!(matches!(relay.link.receive(), ToRelay::Welcome { .. }));
        relay
    }

    pub fn call(&self, call: Call) {
        self.link.send(&ToTarget::Call(self.id, call));
    }

    #[track_caller]
    pub fn answer(&self) -> Answer {
        match self.link.receive() {
            ToRelay::Answer(id, answer) if id == self.id => answer,
            other => panic!("{other:?} is no answer on {}", self.id),
        }
    }

    /// Opens the next connection. The ids are those of a real relay's first connections.
    #[track_caller]
    pub fn invitation(&mut self) -> Blob {
        self.id.0 += 1;
        self.call(greetings::open_on_link(self.wire));
        match self.answer() {
            Answer::Opened { invitation, .. } => invitation,
            other => panic!("{other:?}"),
        }
    }

    /// As [`Self::invitation`], and takes it up.
    pub fn open(&mut self) {
        let invitation = self.invitation();
        self.socket = (self.wire == Wire::Shm).then(|| {
            let (name, token) = Packets::invited_by(&invitation);
            let socket = Packets::connect(&name);
            socket.send_bytes(token);
            socket
        });
    }

    /// Opens a connection with a region and a queue.
    pub fn ready(&mut self) -> (Lent, Queue<Request, Reply>) {
        self.open();
        (self.lend(), self.open_queue())
    }

    pub fn ask_to_lend(&self, descriptors: &[impl AsFd], bytes: u64) {
        self.socket.iter().for_each(|socket| socket.pass(descriptors));
        self.call(Call::Lend { bytes, handle: Blob::default() });
    }

    #[track_caller]
    pub fn lend(&self) -> Lent {
        let region = Lent::new();
        self.ask_to_lend(&[&region.file], Lent::BYTES as u64);
        assert_eq!(self.answer(), Answer::Lent);
        region
    }

    pub fn ask_for_queue(&self, descriptors: &[impl AsFd], depth: Depth) {
        self.socket.iter().for_each(|socket| socket.pass(descriptors));
        self.call(Call::OpenQueue { depth, address: Blob::default() });
    }

    #[track_caller]
    pub fn queue_address(&self) -> Blob {
        match self.answer() {
            Answer::QueueOpened { address } => address,
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    pub fn open_queue(&self) -> Queue<Request, Reply> {
        let (rings, theirs) = Rings::create(depth());
        self.ask_for_queue(&theirs, depth());
        let address = self.queue_address();
        if self.wire == Wire::Shm { Queue::Shm(rings) } else { Queue::Tcp(self.stream(&address)) }
    }

    /// A stream of the `tcp` fabric.
    pub fn stream(&self, token: &Blob) -> Stream {
        Stream::connect(&self.address, &[&greetings::preamble(Purpose::Data), &*token.0].concat())
    }

    /// Asserts that the connection fails as our own fault, and closes it. The link goes on.
    #[track_caller]
    pub fn assert_blamed(&self, why: &str) {
        let answer = self.answer();
        let fits = |reason: &str| reason.contains("its peer") && reason.contains(why);
        assert!(
            matches!(&answer, Answer::Failed(it, _) if fits(it.as_str())),
            "{answer:?}, not {why}"
        );
        self.close();
    }

    /// Asserts that the call is refused as our own fault, and closes the connection.
    #[track_caller]
    pub fn assert_refused(&self, why: &str) {
        let Answer::Refused(fault) = self.answer() else { panic!("it was not refused") };
        assert!(fault.role == Role::Relay && fault.reason.as_str().contains(why), "{fault}");
        self.close();
    }

    #[track_caller]
    pub fn close(&self) {
        self.call(Call::Close);
        assert_eq!(self.answer(), Answer::Closed);
    }
}

impl Stream {
    /// Asserts that the target drops this stream for a reason that holds `why`.
    #[track_caller]
    pub fn assert_refused(&self, why: &str) {
        match self.receive() {
            ToRelay::Refused(reason) | ToRelay::Dropped(Fault { reason, .. }) => {
                assert!(reason.as_str().contains(why), "'{reason}', not '{why}'");
            }
            other => panic!("{other:?}"),
        }
    }
}
