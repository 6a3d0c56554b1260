//! A ring of fixed-size messages from one process to another, and the handshake that lets the
//! consumer sleep.
//!
//! Neither end trusts the other: each keeps its own position privately, a message is copied out
//! once, and the producer's published position is checked before use.
//!
//! The consumer publishes no position, which saves a cache line's round trip for each batch.
//! Credits stand in for it: a producer may have at most `capacity` messages unanswered, and an
//! answer, which comes on a second ring, is what orders the reuse of an entry after its reading.
//! A producer that breaks this rule garbles only its own messages.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

/// Words that two writers must keep apart: two cache lines, as CPUs prefetch them in pairs.
const APART: usize = 16;
/// The count of messages ever published. Written by the producer.
const TAIL: usize = 0;
/// Non-zero while the consumer wants to be woken. Set by the consumer, cleared by the producer.
const ARMED: usize = APART;
const ENTRIES: usize = 2 * APART;

/// Zero-initialised atomic words that both ends see: shared memory, or a model checker's cells.
pub trait Words {
    /// Reads a word.
    fn load(&self, index: usize, order: Ordering) -> u64;
    /// Writes a word.
    fn store(&self, index: usize, value: u64, order: Ordering);
    /// Writes a word and returns what it held.
    fn swap(&self, index: usize, value: u64, order: Ordering) -> u64;
    /// A memory fence.
    fn fence(&self, order: Ordering);
}

/// The shape of a ring whose messages are `N` words long.
#[derive(Clone, Copy, Debug)]
pub struct Layout<const N: usize> {
    capacity: u64,
}

impl<const N: usize> Layout<N> {
    /// A ring that holds at least `messages`.
    pub fn new(messages: usize) -> Self {
        Self { capacity: messages.next_power_of_two() as u64 }
    }

    /// How many words it needs, padded so that another ring can follow.
    pub fn words(self) -> usize {
        (ENTRIES + self.capacity as usize * N).next_multiple_of(APART)
    }

    #[inline]
    fn entry(self, position: u64) -> usize {
        ENTRIES + (position & (self.capacity - 1)) as usize * N
    }
}

/// The sending end.
#[derive(Debug)]
pub struct Producer<W, const N: usize> {
    words: W,
    layout: Layout<N>,
    tail: u64,
    published: u64,
}

impl<W: Words, const N: usize> Producer<W, N> {
    /// The producer of a fresh ring.
    pub fn new(words: W, layout: Layout<N>) -> Self {
        Self { words, layout, tail: 0, published: 0 }
    }

    /// Writes a message, which the consumer sees after [`Self::publish`].
    #[inline]
    pub fn push(&mut self, message: [u64; N]) {
        let entry = self.layout.entry(self.tail);
        for (index, word) in message.into_iter().enumerate() {
            self.words.store(entry + index, word, Relaxed);
        }
        self.tail = self.tail.wrapping_add(1);
    }

    /// Shows the consumer what was pushed. Returns whether it has to be woken.
    #[inline]
    #[must_use]
    pub fn publish(&mut self) -> bool {
        if self.published == self.tail {
            return false;
        }
        self.published = self.tail;
        self.words.store(TAIL, self.tail, Release);
        // Pairs with the fence in `arm`: either we see the flag, or the consumer sees the tail.
        self.words.fence(SeqCst);
        self.words.load(ARMED, Relaxed) != 0 && self.words.swap(ARMED, 0, Relaxed) != 0
    }
}

/// The receiving end.
#[derive(Debug)]
pub struct Consumer<W, const N: usize> {
    words: W,
    layout: Layout<N>,
    head: u64,
}

/// The producer published a position that cannot be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("claims {claimed} waiting messages in a ring of {capacity}")]
pub struct Overrun {
    claimed: u64,
    capacity: u64,
}

impl<W: Words, const N: usize> Consumer<W, N> {
    /// The consumer of a fresh ring.
    pub fn new(words: W, layout: Layout<N>) -> Self {
        Self { words, layout, head: 0 }
    }

    /// Copies waiting messages into `into`, oldest first, and returns how many.
    #[inline]
    pub fn pop<T>(
        &mut self,
        into: &mut [T],
        decode: impl Fn([u64; N]) -> T,
    ) -> Result<usize, Overrun> {
        let waiting = self.words.load(TAIL, Acquire).wrapping_sub(self.head);
        if waiting > self.layout.capacity {
            return Err(Overrun { claimed: waiting, capacity: self.layout.capacity });
        }
        let count = into.len().min(waiting as usize);
        for message in &mut into[..count] {
            let entry = self.layout.entry(self.head);
            *message = decode(std::array::from_fn(|word| self.words.load(entry + word, Relaxed)));
            self.head = self.head.wrapping_add(1);
        }
        Ok(count)
    }

    /// Asks to be woken by the next publication. Returns whether it is safe to sleep until then.
    #[must_use]
    pub fn arm(&mut self) -> bool {
        self.words.store(ARMED, 1, Relaxed);
        self.words.fence(SeqCst);
        self.words.load(TAIL, Relaxed) == self.head
    }
}
