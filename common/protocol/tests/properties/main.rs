//! Seeded property tests of the codecs and state machines.

mod check;
mod codecs;
mod slots;
mod watchdog;

use proptest::test_runner::{Config, RngSeed};

/// A fixed seed, so that a failure repeats. `PROPTEST_CASES` asks for a longer run.
fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(7420), failure_persistence: None, ..Config::default() }
}
