//! The head of a frame. The payloads that it lists follow it on the stream.

use zcstore_protocol::{Depth, Tag};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Error, Message, Result};

/// Heads are padded to this. A small one then needs no second read, and the start of the next one
/// can be read by the same call as the payload before it.
pub const MIN_HEAD_BYTES: usize = 256;

/// Each queue's landing memory. It is not pinned, and takes up only what its load has touched.
pub const LANDING_BYTES: u32 = 1 << 20;

/// What a frame carries, where `M` is a request or a reply.
#[derive(Debug, PartialEq)]
pub struct Head<M> {
    /// They take effect once the frame's payloads have arrived.
    pub messages: Vec<M>,
    /// The requests whose payloads follow, in order.
    pub payloads: Vec<Tag>,
    /// The writes whose payloads the target wants, in order.
    pub fetches: Vec<Tag>,
    credits: usize,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Counts {
    messages: u16,
    payloads: u16,
    fetches: u16,
    reserved: u16,
}

impl<M: Message> Head<M> {
    pub fn new(depth: Depth) -> Self {
        let credits = depth.credits();
        Self {
            messages: Vec::with_capacity(credits),
            payloads: Vec::with_capacity(credits),
            fetches: Vec::with_capacity(credits),
            credits,
        }
    }

    /// The size of the largest head at this depth.
    pub fn max_bytes(&self) -> usize {
        Self::bytes(self.credits, 2 * self.credits)
    }

    fn bytes(messages: usize, tags: usize) -> usize {
        let used = size_of::<Counts>() + messages * size_of::<M>() + tags * size_of::<Tag>();
        used.max(MIN_HEAD_BYTES)
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty() && self.payloads.is_empty() && self.fetches.is_empty()
    }

    pub fn has_room_for_message(&self) -> bool {
        self.messages.len() < self.credits
    }

    pub fn has_room_for_fetch(&self) -> bool {
        self.fetches.len() < self.credits
    }

    /// Adds as many of `messages` as fit, and returns how many.
    pub fn add_messages(&mut self, messages: impl Iterator<Item = M>) -> usize {
        let before = self.messages.len();
        self.messages.extend(messages.take(self.credits - before));
        self.messages.len() - before
    }

    /// Moves the head into `wire`, in place of what was there.
    pub fn encode(&mut self, wire: &mut Vec<u8>) {
        let [messages, payloads, fetches] =
            [self.messages.len(), self.payloads.len(), self.fetches.len()].map(|it| it as u16);
        wire.clear();
        wire.extend(Counts { messages, payloads, fetches, reserved: 0 }.as_bytes());
        wire.extend(self.messages.as_bytes());
        wire.extend(self.payloads.as_bytes());
        wire.extend(self.fetches.as_bytes());
        wire.resize(wire.len().max(MIN_HEAD_BYTES), 0);
        self.messages.clear();
        self.payloads.clear();
        self.fetches.clear();
    }

    /// Replaces the head with the one that `wire` starts with, if all of it is there. Either way,
    /// returns how many bytes are known to belong to it.
    pub fn decode(&mut self, wire: &[u8]) -> Result<usize> {
        let Ok((counts, mut rest)) = Counts::read_from_prefix(wire) else {
            return Ok(MIN_HEAD_BYTES);
        };
        let counts = [counts.messages, counts.payloads, counts.fetches].map(usize::from);
        if counts.iter().any(|&count| count > self.credits) {
            return Err(Error::peer("sent a frame with more entries than it has credits for"));
        }
        let [messages, payloads, fetches] = counts;
        let bytes = Self::bytes(messages, payloads + fetches);
        if wire.len() >= bytes {
            take(&mut rest, messages, &mut self.messages);
            take(&mut rest, payloads, &mut self.payloads);
            take(&mut rest, fetches, &mut self.fetches);
        }
        Ok(bytes)
    }
}

fn take<T: FromBytes>(wire: &mut &[u8], count: usize, into: &mut Vec<T>) {
    let items;
    (items, *wire) = wire.split_at(count * size_of::<T>());
    into.clear();
    into.extend(items.chunks(size_of::<T>()).flat_map(T::read_from_bytes));
}

#[cfg(test)]
mod tests {
    use zcstore_protocol::{Reply, Status};

    use super::*;

    fn random_head(depth: Depth, seed: u64) -> Head<Reply> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut tags = || -> Vec<_> {
            let count = rng.usize(..=depth.credits());
            (0..count).map(|_| Tag { slot: rng.u16(..), generation: rng.u16(..) }).collect()
        };
        let messages = tags().into_iter().map(|tag| Reply::new(tag, Status(tag.slot))).collect();
        Head { messages, payloads: tags(), fetches: tags(), credits: depth.credits() }
    }

    #[test]
    fn a_head_decodes_once_it_is_whole_and_never_asks_for_a_byte_too_many() {
        for seed in 0..200 {
            let depth = Depth::new(seed as usize + 1).unwrap();
            let (mut wire, mut decoded) = (Vec::new(), Head::<Reply>::new(depth));
            random_head(depth, seed).encode(&mut wire);
            assert!(wire.len() <= decoded.max_bytes());
            for cut in 0..wire.len() {
                assert!((cut + 1..=wire.len()).contains(&decoded.decode(&wire[..cut]).unwrap()));
            }
            assert_eq!(decoded.decode(&wire).unwrap(), wire.len());
            assert_eq!(decoded, random_head(depth, seed));
        }
    }

    #[test]
    fn counts_beyond_the_credits_are_refused_at_once() {
        let mut head = Head::<Reply>::new(Depth::new(4).unwrap());
        for field in 0..3 {
            let mut counts = [5u16, 5, 5, 0];
            assert!(head.decode(counts.as_bytes()).is_ok());
            counts[field] = 6;
            assert!(head.decode(counts.as_bytes()).is_err());
        }
    }
}
