//! Whether every change that was acknowledged, on any queue, is safe from a loss of power.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

/// Counters that may lie in a state file, where they outlive the process.
#[derive(Clone, Copy)]
pub struct Durability<'a> {
    /// Rises before changes that were not forced are acknowledged.
    pub changes: &'a AtomicU64,
    /// What `changes` was when the latest flush that succeeded was sent.
    pub flushed: &'a AtomicU64,
    /// Not zero once a flush has failed. A target forgets that when it restarts, and we must not.
    pub failed: &'a AtomicU64,
}

/// What a flush covers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark(u64);

impl Durability<'_> {
    #[inline]
    pub fn note_changes(self) {
        self.changes.fetch_add(1, AcqRel);
    }

    /// Call before a flush is sent.
    pub fn mark(self) -> Mark {
        Mark(self.changes.load(Acquire))
    }

    pub fn note_failed_flush(self) {
        self.failed.store(1, Release);
    }

    /// Takes a flush that the target has carried out, and returns whether it counts.
    pub fn note_flush(self, mark: Mark) -> bool {
        if !self.has_failed() {
            self.flushed.fetch_max(mark.0, AcqRel);
        }
        !self.has_failed()
    }

    pub fn has_failed(self) -> bool {
        self.failed.load(Acquire) != 0
    }

    /// If this misses a queue's changes, that queue sees all that the caller had seen, such as the
    /// end of the connection. That is why it writes the counter rather than reads it.
    pub fn is_clean(self) -> bool {
        self.changes.fetch_add(0, AcqRel) == self.flushed.load(Acquire)
    }

    pub fn reset(self) {
        [self.failed, self.flushed, self.changes]
            .iter()
            .for_each(|counter| counter.store(0, Release));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flush_covers_only_earlier_changes_and_none_counts_after_a_failure() {
        let [changes, flushed, failed] = &[0; 3].map(AtomicU64::new);
        let durability = Durability { changes, flushed, failed };
        durability.note_changes();
        let early = durability.mark();
        durability.note_changes();
        assert!(durability.note_flush(early) && !durability.is_clean());
        assert!(durability.note_flush(durability.mark()) && durability.is_clean());
        assert!(durability.note_flush(early) && durability.is_clean());

        durability.note_changes();
        durability.note_failed_flush();
        assert!(!durability.note_flush(durability.mark()) && !durability.is_clean());
    }
}
