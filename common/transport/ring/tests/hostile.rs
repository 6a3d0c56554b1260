//! A producer may write anything at all to the shared words.

use std::cell::Cell;
use std::convert::identity;
use std::sync::atomic::Ordering;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zcstore_ring::{Consumer, Layout, Words};

struct Plain<'a>(&'a [Cell<u64>]);

impl Words for Plain<'_> {
    fn load(&self, index: usize, _: Ordering) -> u64 {
        self.0[index].get()
    }

    fn store(&self, index: usize, value: u64, _: Ordering) {
        self.0[index].set(value);
    }

    fn swap(&self, index: usize, value: u64, _: Ordering) -> u64 {
        self.0[index].replace(value)
    }

    fn fence(&self, _: Ordering) {}
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7420),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_wild_position_is_refused_and_nothing_outside_is_read(
        positions in prop::collection::vec(prop_oneof![0..40u64, any::<u64>()], 1..30),
    ) {
        let layout = Layout::<4>::new(8);
        let cells = vec![Cell::new(0); layout.words()];
        let mut consumer = Consumer::new(Plain(&cells), layout);
        let mut taken = 0u64;
        for position in positions {
            cells.iter().for_each(|cell| cell.set(position));
            let claimed = position.wrapping_sub(taken);
            let popped = consumer.pop(&mut [[0; 4]; 16], identity).ok().map(|count| count as u64);
            prop_assert_eq!(popped, (claimed <= 8).then_some(claimed));
            taken += popped.unwrap_or(0);
        }
    }
}
