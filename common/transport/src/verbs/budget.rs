//! How much landing memory a target's queues may have pinned together, and who is next.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[derive(Debug)]
pub struct Budget {
    pub bytes: u32,
    allocations: Mutex<Allocations>,
    /// Those in line, and those of them who insist. Busy queues read these without the lock.
    waiting: AtomicUsize,
    insisting: AtomicUsize,
}

#[derive(Debug)]
struct Allocations {
    free: u32,
    line: BTreeSet<u64>,
    next_number: u64,
}

/// How badly memory is wanted back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pressure {
    None,
    /// A queue could use some.
    Wanted,
    /// A queue cannot write without.
    Needed,
}

/// A place in line, and then the memory. Dropping it gives up either.
#[derive(Debug)]
pub struct Allowance {
    budget: Arc<Budget>,
    pub bytes: u32,
    pub insists: bool,
    number: Option<u64>,
}

impl Budget {
    pub fn new(bytes: u32) -> Arc<Self> {
        let allocations =
            Mutex::new(Allocations { free: bytes, line: BTreeSet::new(), next_number: 0 });
        Arc::new(Self { bytes, allocations, waiting: 0.into(), insisting: 0.into() })
    }

    pub fn pressure(&self) -> Pressure {
        match (self.waiting.load(Relaxed), self.insisting.load(Relaxed)) {
            (0, _) => Pressure::None,
            (_, 0) => Pressure::Wanted,
            _ => Pressure::Needed,
        }
    }

    /// Only one who has to wait joins the line, and so makes others give their memory back.
    pub fn apply(self: &Arc<Self>, bytes: u32, insists: bool) -> Allowance {
        let mut allocations = self.allocations();
        if allocations.line.is_empty() && bytes <= allocations.free {
            allocations.free -= bytes;
            return Allowance { budget: self.clone(), bytes, insists, number: None };
        }
        let number = allocations.next_number;
        allocations.next_number += 1;
        allocations.line.insert(number);
        self.waiting.fetch_add(1, Relaxed);
        self.insisting.fetch_add(insists.into(), Relaxed);
        Allowance { budget: self.clone(), bytes, insists, number: Some(number) }
    }

    fn allocations(&self) -> MutexGuard<'_, Allocations> {
        self.allocations.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn stop_waiting(&self, allocations: &mut Allocations, number: u64, insists: bool) {
        allocations.line.remove(&number);
        self.waiting.fetch_sub(1, Relaxed);
        self.insisting.fetch_sub(insists.into(), Relaxed);
    }
}

impl Allowance {
    /// Whether it has its memory: all of it or none, and in order, so that a large one gets its turn.
    pub fn is_granted(&mut self) -> bool {
        let mut allocations = self.budget.allocations();
        let is_next = |number: &mut u64| {
            allocations.line.first() == Some(number) && self.bytes <= allocations.free
        };
        if let Some(number) = self.number.take_if(is_next) {
            allocations.free -= self.bytes;
            self.budget.stop_waiting(&mut allocations, number, self.insists);
        }
        self.number.is_none()
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        let mut allocations = self.budget.allocations();
        match self.number {
            Some(number) => self.budget.stop_waiting(&mut allocations, number, self.insists),
            None => allocations.free += self.bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_goes_out_in_order_and_never_beyond_the_budget() {
        let budget = Budget::new(10);
        let [mut first, mut large, mut small] = [(6, false), (10, true), (1, false)]
            .map(|(bytes, insists)| budget.apply(bytes, insists));
        assert!(first.is_granted() && !large.is_granted() && !small.is_granted());
        assert_eq!(budget.pressure(), Pressure::Needed);
        drop(first);
        assert!(!small.is_granted() && large.is_granted() && !small.is_granted());
        assert_eq!(budget.pressure(), Pressure::Wanted);
        drop((small, large));
        assert_eq!(budget.pressure(), Pressure::None);
        let mut all = budget.apply(10, true);
        assert!(budget.pressure() == Pressure::None && all.is_granted());
    }
}
