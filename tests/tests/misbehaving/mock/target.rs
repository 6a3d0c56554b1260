//! A mock target. It takes a mock initiator through each step too, with a real relay between them.

use std::net::TcpListener;

use zcstore_harness::{Wire, wait_for};
use zcstore_os::{PacketListener, host};
use zcstore_protocol::control::link::{Answer, Call, ToRelay, ToTarget};
use zcstore_protocol::control::{Blob, Preamble, Role, channel};
use zcstore_protocol::{ConnectionId, Geometry, Reply, Request, Status, Tag};

use super::{Initiator, Lent, Packets, Queue, READ, Rings, Stream, depth, greetings};

const TOKEN: [u8; 16] = [7; 16];

pub struct Target {
    pub link: Stream,
    listener: TcpListener,
    channel: String,
    wire: Wire,
}

/// Both ends of a connection through the relay.
pub struct Served {
    pub id: ConnectionId,
    pub initiator: Initiator,
    pub region: Lent,
    pub at_initiator: Queue<Request, Reply>,
    pub at_target: Queue<Reply, Request>,
    _socket: Option<Packets>,
}

impl Target {
    pub const GEOMETRY: Geometry = Geometry {
        capacity: 1 << 20,
        block_size: 4096,
        io_alignment: 512,
        buffer_alignment: 512,
        max_transfer: 1 << 16,
        max_discard: 1 << 16,
        read_only: false,
    };

    /// Welcomes the relay that has `channel` and comes to `listener`.
    pub fn new(listener: TcpListener, channel: String, wire: Wire) -> Self {
        listener.set_nonblocking(true).unwrap();
        Self { link: welcome(&listener, wire), listener, channel, wire }
    }

    /// Welcomes the relay's next link.
    pub fn link_anew(&mut self) {
        self.link = welcome(&self.listener, self.wire);
    }

    #[track_caller]
    fn next_call(&self) -> (ConnectionId, Call) {
        match self.link.receive() {
            ToTarget::Call(id, call) => (id, call),
            other => panic!("{other:?} is no call"),
        }
    }

    pub fn answer(&self, id: ConnectionId, answer: Answer) {
        self.link.send(&ToRelay::Answer(id, answer));
    }

    /// A new initiator, whose `Open` has reached us.
    pub fn opening(&self) -> (ConnectionId, Initiator) {
        let initiator = Initiator::greet(&self.channel);
        initiator.0.send(&greetings::open());
        (self.next_open(), initiator)
    }

    #[track_caller]
    pub fn next_open(&self) -> ConnectionId {
        let (id, call) = self.next_call();
        assert!(matches!(call, Call::Open { .. }), "{call:?}");
        id
    }

    /// The same with its `Open` answered, and the connection's socket on `shm`.
    pub fn opened(&self) -> (ConnectionId, Initiator, Option<Packets>) {
        let (id, initiator) = self.opening();
        let socket = self.answer_open(id);
        initiator.assert_opened();
        (id, initiator, socket)
    }

    fn answer_open(&self, id: ConnectionId) -> Option<Packets> {
        let invitation = Blob(host::random::<32>().unwrap().into());
        let (name, token) = Packets::invited_by(&invitation);
        let listener = PacketListener::bind(name).unwrap();
        self.answer(id, greetings::opened_on_link(Self::GEOMETRY, invitation.clone()));
        (self.wire == Wire::Shm).then(|| {
            let socket = Packets(wait_for("the relay", || listener.accept().unwrap()));
            assert_eq!(socket.packet().0, token);
            socket
        })
    }

    fn answer_lend(&self, id: ConnectionId, socket: Option<&Packets>) {
        assert!(matches!(self.next_call(), (_, Call::Lend { .. })));
        drop(socket.map(Packets::packet));
        self.answer(id, Answer::Lent);
    }

    /// Answers the `OpenQueue` that has reached us, and then the queue's first probe.
    fn answer_open_queue(
        &self,
        id: ConnectionId,
        socket: Option<&Packets>,
        meanwhile: impl FnOnce(),
    ) -> Queue<Reply, Request> {
        self.answer(id, Answer::QueueOpened { address: Blob(TOKEN.into()) });
        meanwhile();
        let mut queue = match socket {
            Some(socket) => Queue::Shm(Rings::accept(depth(), socket.packet().1)),
            None => {
                let stream = accept(&self.listener);
                assert_eq!(stream.read(TOKEN.len()), TOKEN);
                Queue::Tcp(stream)
            }
        };
        assert_eq!(queue.receive(), Request::probe());
        queue.send(Reply::new(Tag::PROBE, Status::OK));
        queue
    }

    /// Our ends of a direct client that connects, lends a region and opens a queue.
    pub fn serve_direct(&self) -> (Queue<Reply, Request>, Option<Packets>) {
        let id = self.next_open();
        let socket = self.answer_open(id);
        self.answer_lend(id, socket.as_ref());
        assert!(matches!(self.next_call(), (_, Call::OpenQueue { .. })));
        (self.answer_open_queue(id, socket.as_ref(), || ()), socket)
    }

    /// Has the initiator ask for a queue, and waits until that has reached us.
    pub fn opening_queue(&self, initiator: &Initiator) -> Queue<Request, Reply> {
        let (rings, theirs) = Rings::create(depth());
        initiator.ask_for_queue(&theirs, depth());
        assert!(matches!(self.next_call(), (_, Call::OpenQueue { .. })));
        Queue::Shm(rings)
    }

    /// A connection with a region and a queue.
    pub fn serve(&self) -> Served {
        let (id, initiator, socket) = self.opened();
        let region = Lent::new();
        initiator.ask_to_lend(&[&region.file], Lent::BYTES as u64);
        self.answer_lend(id, socket.as_ref());
        assert_eq!(initiator.answer(), channel::Answer::Lent);

        let at_initiator = self.opening_queue(&initiator);
        let at_target =
            self.answer_open_queue(id, socket.as_ref(), || initiator.assert_queue_opened());
        Served { id, initiator, region, at_initiator, at_target, _socket: socket }
    }

    /// Asserts that the relay ends this connection as our fault, and closes it. The link goes on.
    #[track_caller]
    pub fn assert_blamed(&self, id: ConnectionId, initiator: &Initiator, why: &str) {
        initiator.assert_ended(Role::Target, why);
        assert_eq!(self.next_call(), (id, Call::Close));
        self.answer(id, Answer::Closed);
        assert_eq!(initiator.answer(), channel::Answer::Closed);
    }
}

impl Served {
    /// Sends a request as far as the target.
    #[track_caller]
    pub fn start(&mut self, request: Request) {
        self.at_initiator.send(request);
        assert_eq!(self.at_target.receive(), request);
    }

    /// Answers the [`READ`] that was started, and sees the reply arrive.
    #[track_caller]
    pub fn finish_read(&mut self) {
        self.at_target.complete(READ.tag);
        assert_eq!(self.at_initiator.receive(), Reply::new(READ.tag, Status::OK));
    }
}

/// The relay's next stream, after its preamble.
fn accept(listener: &TcpListener) -> Stream {
    let stream = Stream::new(wait_for("the relay", || listener.accept().ok()).0);
    stream.read(Preamble::BYTES);
    stream
}

fn welcome(listener: &TcpListener, wire: Wire) -> Stream {
    let link = accept(listener);
    assert!(matches!(link.receive(), ToTarget::Hello { .. }));
    link.send(&greetings::welcome(wire));
    link
}
