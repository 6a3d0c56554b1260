//! The fuzz targets' way to the stream reader and to the records.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use zcstore_os::Memory;
use zcstore_protocol::{Depth, Reply, Request, Tag};
use zerocopy::IntoBytes;

use super::frame::Head;
pub use super::record::{Opener, Sealer, open_all, seal_all};
use super::socket::Socket;
use super::stream::{Placement, Reader, Recipient};
use crate::{Message, Result};

const MAX_PAYLOAD_BYTES: usize = 64;

/// What a reader made of a stream.
#[derive(Debug, Default, PartialEq)]
pub struct Reading {
    /// Each whole frame's three counts, and its entries and payloads with no padding.
    pub frames: Vec<([usize; 3], Vec<u8>)>,
    /// Whether it ended in an error.
    pub was_refused: bool,
}

/// The length of the request that has this tag.
pub fn payload_bytes(tag: Tag) -> usize {
    1 + usize::from(tag.slot) % MAX_PAYLOAD_BYTES
}

/// Reads as a target does, after each piece has arrived.
pub fn read_requests<'a>(depth: Depth, pieces: impl Iterator<Item = &'a [u8]>) -> Reading {
    read::<Request>(depth, pieces)
}

/// Reads as a relay does.
pub fn read_replies<'a>(depth: Depth, pieces: impl Iterator<Item = &'a [u8]>) -> Reading {
    read::<Reply>(depth, pieces)
}

fn read<'a, M: Message>(depth: Depth, mut pieces: impl Iterator<Item = &'a [u8]>) -> Reading {
    // The reader cannot tell it from TCP, and it uses up no ports.
    let (mut peer, ours) = UnixStream::pair().expect("two descriptors");
    let mut socket = Socket::new(OwnedFd::from(ours).into());
    let memory = Memory::private(depth.credits() * MAX_PAYLOAD_BYTES).expect("a few pages");
    let memories = [memory.clone()].into_iter().collect();
    let mut recorder = Recorder { memory: &memory, placed: 0, reading: Reading::default() };
    let mut reader = Reader::<M, ()>::new(depth);
    let outcome: Result<()> = pieces.try_for_each(|piece| {
        peer.write_all(piece).expect("the socket is empty");
        while reader.receive(&mut socket, &memories, &mut recorder)? || !reader.can_sleep() {}
        Ok(())
    });
    Reading { was_refused: outcome.is_err(), ..recorder.reading }
}

/// Expects every payload, and puts those of a frame one after the other.
struct Recorder<'a> {
    memory: &'a Memory,
    placed: usize,
    reading: Reading,
}

impl<M: Message> Recipient<M, ()> for Recorder<'_> {
    fn place(&mut self, tag: Tag, _: &mut std::slice::Iter<'_, M>) -> Result<Placement<()>> {
        let (offset, bytes) = (self.placed as u64, payload_bytes(tag));
        self.placed += bytes;
        Ok(Placement { memory: 0, offset, bytes, token: () })
    }

    fn deliver(&mut self, head: &Head<M>, landed: impl Iterator<Item = ()>) -> Result<()> {
        let Head { messages, payloads, fetches, .. } = head;
        let mut payload = vec![0; std::mem::take(&mut self.placed)];
        self.memory.span(0, payload.len()).expect("credits bound a frame").read(&mut payload);
        let parts = [messages.as_bytes(), payloads.as_bytes(), fetches.as_bytes(), &payload];
        self.reading.frames.push(([messages.len(), landed.count(), fetches.len()], parts.concat()));
        Ok(())
    }
}
