//! What a mock shares with a server: a region, and a queue's rings.

use std::marker::PhantomData;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use zcstore_harness::wait_for;
use zcstore_os::{Doorbell, Memory, MemoryFile};
use zcstore_protocol::{Depth, Reply, Request};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::BLOCK;

const WORD: usize = size_of::<u64>();
const UNTOUCHED: u8 = 0xC3;

/// A region, and behind it in the same memfd as much again that is not lent.
pub struct Lent {
    pub file: MemoryFile,
    memory: Memory,
}

impl Lent {
    pub const BYTES: usize = 2 * BLOCK;

    pub fn new() -> Self {
        let file = MemoryFile::create("mock-region", 2 * Self::BYTES).unwrap();
        let memory = Memory::shared(&file).unwrap();
        memory.span(0, memory.bytes()).unwrap().write(&[UNTOUCHED; 2 * Self::BYTES]);
        Self { file, memory }
    }

    /// Whether nothing has been written at `offset` or after it.
    pub fn is_untouched_from(&self, offset: usize) -> bool {
        let mut bytes = vec![0; self.memory.bytes() - offset];
        self.memory.span(offset as u64, bytes.len()).unwrap().read(&mut bytes);
        bytes.iter().all(|&byte| byte == UNTOUCHED)
    }
}

/// One ring of `T`, with no check on what is done to it.
#[derive(Clone)]
pub struct Ring<T> {
    memory: Memory,
    start: usize,
    entries: usize,
    /// How many messages we have put in, or taken out.
    position: u64,
    message: PhantomData<T>,
}

impl<T: FromBytes + IntoBytes + Immutable> Ring<T> {
    fn bytes(depth: Depth) -> usize {
        (256 + depth.credits().next_power_of_two() * size_of::<T>()).next_multiple_of(128)
    }

    fn new(memory: &Memory, start: usize, depth: Depth) -> Self {
        let entries = depth.credits().next_power_of_two();
        Self { memory: memory.clone(), start, entries, position: 0, message: PhantomData }
    }

    pub fn published(&self) -> &AtomicU64 {
        self.memory.word(self.start / WORD)
    }

    pub fn wants_waking(&self) -> &AtomicU64 {
        self.memory.word((self.start + 128) / WORD)
    }

    fn entry(&self, position: u64) -> impl Iterator<Item = &AtomicU64> {
        let offset = self.start + 256 + position as usize % self.entries * size_of::<T>();
        (0..size_of::<T>() / WORD).map(move |word| self.memory.word(offset / WORD + word))
    }

    pub fn overwrite(&self, position: u64, message: &T) {
        for (word, bytes) in self.entry(position).zip(message.as_bytes().as_chunks().0) {
            word.store(u64::from_le_bytes(*bytes), SeqCst);
        }
    }

    fn push(&mut self, message: &T) {
        self.overwrite(self.position, message);
        self.position += 1;
        self.published().store(self.position, SeqCst);
    }

    #[track_caller]
    fn pop(&mut self) -> T {
        wait_for("a message", || (self.published().load(SeqCst) > self.position).then_some(()));
        let words: Vec<_> = self.entry(self.position).map(|word| word.load(SeqCst)).collect();
        self.position += 1;
        T::read_from_bytes(words.as_bytes()).unwrap()
    }
}

/// One end of a queue in shared memory.
pub struct Rings<Out, In> {
    pub outgoing: Ring<Out>,
    pub incoming: Ring<In>,
    pub doorbell: Doorbell,
}

impl Rings<Request, Reply> {
    /// The size of their memfd.
    pub fn bytes(depth: Depth) -> usize {
        Ring::<Request>::bytes(depth) + Ring::<Reply>::bytes(depth)
    }

    /// The requesting end, and the descriptors for the other.
    pub fn create(depth: Depth) -> (Self, [OwnedFd; 2]) {
        let file = MemoryFile::create("mock-rings", Self::bytes(depth)).unwrap();
        let (outgoing, incoming) = map(&file, depth);
        let (doorbell, theirs) = Doorbell::pair().unwrap();
        (
            Self { outgoing, incoming, doorbell },
            [file.as_fd().try_clone_to_owned().unwrap(), theirs],
        )
    }
}

impl Rings<Reply, Request> {
    pub fn accept(depth: Depth, descriptors: Vec<OwnedFd>) -> Self {
        let [file, doorbell] = descriptors.try_into().unwrap();
        let file = MemoryFile::accept(file, Rings::bytes(depth) as u64).unwrap();
        let (incoming, outgoing) = map(&file, depth);
        Self { outgoing, incoming, doorbell: Doorbell::accept(doorbell).unwrap() }
    }
}

fn map(file: &MemoryFile, depth: Depth) -> (Ring<Request>, Ring<Reply>) {
    let memory = Memory::shared(file).unwrap();
    (Ring::new(&memory, 0, depth), Ring::new(&memory, Ring::<Request>::bytes(depth), depth))
}

impl<Out: FromBytes + IntoBytes + Immutable, In: FromBytes + IntoBytes + Immutable> Rings<Out, In> {
    pub fn send(&mut self, message: Out) {
        self.outgoing.push(&message);
        self.doorbell.ring();
    }

    #[track_caller]
    pub fn receive(&mut self) -> In {
        self.incoming.pop()
    }

    /// Claims to have published `count` messages in all.
    pub fn claim(&self, count: u64) {
        self.outgoing.published().store(count, SeqCst);
        self.doorbell.ring();
    }
}
