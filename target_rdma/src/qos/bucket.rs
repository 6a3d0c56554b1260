//! A rate with a bounded burst, which any number of threads can draw on without a lock.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::model::Nanos;

/// Time is kept this much finer than it is told, so that rounding does not add up to a drift.
const TICKS_PER_NANO: u64 = 16;

/// It keeps no tokens, only the time up to which they have been spent.
#[derive(Debug)]
pub struct Bucket {
    ticks_per_unit: f64,
    burst: Nanos,
    spent_until: AtomicU64,
}

impl Bucket {
    /// One that saves up at most `burst` of its rate.
    pub fn new(units_per_second: f64, burst: Nanos) -> Self {
        let ticks_per_unit = 1e9 * TICKS_PER_NANO as f64 / units_per_second;
        Self { ticks_per_unit, burst, spent_until: AtomicU64::new(0) }
    }

    /// Spends `units`, and returns when they may be used. Whoever reserves first goes first.
    #[inline]
    pub fn reserve(&self, units: u64, now: Nanos) -> Nanos {
        let price = (units as f64 * self.ticks_per_unit).round() as u64;
        let floor = now.saturating_sub(self.burst) * TICKS_PER_NANO;
        let spend = |until: u64| Some(until.max(floor).saturating_add(price));
        let (Ok(until) | Err(until)) = self.spent_until.fetch_update(Relaxed, Relaxed, spend);
        until / TICKS_PER_NANO
    }
}
