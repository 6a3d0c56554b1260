//! The ring's consumer, with a producer that may change any word between any two of its reads.

#![no_main]

use std::cell::RefCell;
use std::convert::identity;
use std::sync::atomic::Ordering;

use zcstore_ring::{Consumer, Layout, Words};

const MESSAGE_WORDS: usize = 4;
/// The layout of `docs/protocol.md`, in words.
const PUBLISHED: usize = 0;
const WANTS_WAKING: usize = 16;
const ENTRIES: usize = 32;

/// Memory in which each read finds the input's next value.
struct Shifting {
    values: RefCell<std::vec::IntoIter<u64>>,
    reads: RefCell<Vec<(usize, u64)>>,
}

impl Words for &Shifting {
    fn load(&self, index: usize, _: Ordering) -> u64 {
        let value = self.values.borrow_mut().next().unwrap_or(0);
        self.reads.borrow_mut().push((index, value));
        value
    }

    fn store(&self, index: usize, _: u64, _: Ordering) {
        assert_eq!(index, WANTS_WAKING);
    }

    fn swap(&self, _: usize, _: u64, _: Ordering) -> u64 {
        unreachable!("only a producer swaps")
    }

    fn fence(&self, _: Ordering) {}
}

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<u8>, Vec<u64>)| {
    let (credits, batches, values) = input;
    let credits = usize::from(credits) + 1;
    let (layout, capacity) = (Layout::<MESSAGE_WORDS>::new(credits), credits.next_power_of_two());
    let memory = Shifting { values: values.into_iter().into(), reads: RefCell::default() };
    let mut consumer = Consumer::new(&memory, layout);
    let mut taken = 0;
    for batch in batches.into_iter().map(usize::from) {
        let mut messages = vec![[0; MESSAGE_WORDS]; batch];
        let popped = consumer.pop(&mut messages, identity).ok();
        let reads = memory.reads.take();
        let [(PUBLISHED, published), entries @ ..] = &reads[..] else { panic!("{reads:?}") };
        let waiting = published.wrapping_sub(taken as u64) as usize;
        assert_eq!(popped, (waiting <= capacity).then_some(waiting.min(batch)));

        // Each word of each message is read once, in its place, and handed over as it was read.
        let count = popped.unwrap_or(0);
        let places = (taken * MESSAGE_WORDS..).map(|it| ENTRIES + it % (capacity * MESSAGE_WORDS));
        assert_eq!(entries, places.zip(messages[..count].concat()).collect::<Vec<_>>());
        assert!(entries.iter().all(|&(index, _)| index < layout.words()));
        taken += count;

        let may_sleep = consumer.arm();
        assert_eq!(may_sleep, memory.reads.take() == [(PUBLISHED, taken as u64)]);
    }
});
