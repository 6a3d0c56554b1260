//! A mock's end of a queue on either fabric.

use zcstore_protocol::{Reply, Request, Status, Tag};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{BLOCK, Rings, Stream};

const MIN_HEAD_BYTES: usize = 256;
const COUNTS_BYTES: usize = 8;

/// A frame of the `tcp` fabric. Each payload is a block.
pub struct Frame<'a, M> {
    pub messages: &'a [M],
    pub payloads: &'a [Tag],
    pub fetches: &'a [Tag],
}

impl<'a, M: IntoBytes + Immutable> Frame<'a, M> {
    pub fn of(messages: &'a [M]) -> Self {
        Self { messages, payloads: &[], fetches: &[] }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let Self { messages, payloads, fetches } = *self;
        let counts = [messages.len(), payloads.len(), fetches.len(), 0].map(|count| count as u16);
        let mut bytes =
            [counts.as_bytes(), messages.as_bytes(), payloads.as_bytes(), fetches.as_bytes()]
                .concat();
        bytes.resize(bytes.len().max(MIN_HEAD_BYTES), 0);
        bytes.resize(bytes.len() + payloads.len() * BLOCK, 0x77);
        bytes
    }
}

pub enum Queue<Out, In> {
    Shm(Rings<Out, In>),
    Tcp(Stream),
}

impl<Out: FromBytes + IntoBytes + Immutable, In: FromBytes + IntoBytes + Immutable> Queue<Out, In> {
    pub fn send(&mut self, message: Out) {
        match self {
            Self::Shm(rings) => rings.send(message),
            Self::Tcp(stream) => stream.write(&Frame::of(&[message]).bytes()),
        }
    }

    /// The next message, when no more than one is under way.
    #[track_caller]
    pub fn receive(&mut self) -> In {
        let stream = match self {
            Self::Shm(rings) => return rings.receive(),
            Self::Tcp(stream) => stream,
        };
        loop {
            let head = stream.read(MIN_HEAD_BYTES);
            let [messages, payloads] = <[u16; 2]>::read_from_prefix(&head).unwrap().0;
            stream.read(usize::from(payloads) * BLOCK);
            if messages > 0 {
                return In::read_from_prefix(&head[COUNTS_BYTES..]).unwrap().0;
            }
        }
    }

    pub fn rings(&self) -> &Rings<Out, In> {
        let Self::Shm(rings) = self else { panic!("a queue on tcp has no rings") };
        rings
    }

    pub fn stream(&self) -> &Stream {
        let Self::Tcp(stream) = self else { panic!("a queue on shm has no stream") };
        stream
    }
}

impl Queue<Request, Reply> {
    #[track_caller]
    pub fn status_of(&mut self, request: Request) -> Status {
        self.send(request);
        let reply = self.receive();
        assert_eq!(reply.tag, request.tag);
        reply.status
    }
}

impl Queue<Reply, Request> {
    /// Answers a read of one block as a target should.
    pub fn complete(&mut self, tag: Tag) {
        if let Self::Tcp(stream) = self {
            stream.write(&Frame::<Reply> { payloads: &[tag], ..Frame::of(&[]) }.bytes());
        }
        self.send(Reply::new(tag, Status::OK));
    }
}
