//! Keeps a read-modify-write apart from overlapping changes on every queue of one connection.
//!
//! An ordinary change *publishes* its range and then looks for reservations. A read-modify-write
//! *reserves* its range and then looks for published ones. Both use sequentially consistent
//! atomics, so at least one sees the other, and an ordinary change takes no lock.
//!
//! Overlapping reservations are granted in the order in which they were made.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::{Arc, Mutex};

use super::split::{SCRATCH_BUFFERS, overlap};
use crate::sync::lock;

/// A range that other threads read. A reader can see a mix of two ranges only if the second was
/// set after the reader had announced its own, and then the second's owner gives way.
#[derive(Default)]
struct SharedRange {
    start: AtomicU64,
    end: AtomicU64,
}

impl SharedRange {
    #[inline]
    fn set(&self, range: &Range<u64>) {
        self.start.store(range.start, Release);
        self.end.store(range.end, SeqCst);
    }

    #[inline]
    fn clear(&self) {
        self.end.store(0, Release);
    }

    #[inline]
    fn overlaps(&self, range: &Range<u64>) -> bool {
        let end = self.end.load(SeqCst);
        overlap(&(self.start.load(Acquire)..end), range)
    }
}

pub struct Exclusion<B> {
    /// Which of `reserved` are in force.
    active: AtomicU64,
    reserved: [SharedRange; SCRATCH_BUFFERS],
    reservations: Mutex<Reservations<B>>,
}

struct Reservations<B> {
    idle: Vec<Reservation<B>>,
    /// For each reservation, the earlier ones that overlap it.
    waits_for: [u64; SCRATCH_BUFFERS],
    published: Vec<Arc<[SharedRange]>>,
}

/// A scratch buffer, and a place in line for a range. One that is dropped rather than released
/// keeps both for as long as the connection lasts, as a request that may still land must.
pub struct Reservation<B> {
    index: usize,
    pub scratch: B,
}

impl<B> Exclusion<B> {
    pub fn new(scratch: Vec<B>) -> Arc<Self> {
        let exclusion = Arc::new(Self {
            active: AtomicU64::new(0),
            reserved: std::array::from_fn(|_| SharedRange::default()),
            reservations: Mutex::new(Reservations {
                idle: Vec::new(),
                waits_for: [0; _],
                published: Vec::new(),
            }),
        });
        exclusion.add_scratch(scratch);
        exclusion
    }

    /// Gives one that has no scratch buffers its only ones.
    pub fn add_scratch(&self, scratch: Vec<B>) {
        assert!(scratch.len() <= SCRATCH_BUFFERS);
        let idle = scratch.into_iter().enumerate();
        lock(&self.reservations).idle =
            idle.map(|(index, scratch)| Reservation { index, scratch }).collect();
    }

    /// Adds a queue with `slots` requests in flight at most.
    pub fn join(self: &Arc<Self>, slots: usize) -> Member<B> {
        let published: Arc<[_]> = (0..slots).map(|_| SharedRange::default()).collect();
        lock(&self.reservations).published.push(published.clone());
        Member { exclusion: self.clone(), published }
    }

    /// The bits of the reservations that overlap `range`.
    #[inline]
    fn conflicts(&self, range: &Range<u64>) -> u64 {
        let (mut unseen, mut found) = (self.active.load(SeqCst), 0);
        while unseen != 0 {
            let index = unseen.trailing_zeros();
            found |= u64::from(self.reserved[index as usize].overlaps(range)) << index;
            unseen &= unseen - 1;
        }
        found
    }
}

/// One queue's part in an exclusion.
pub struct Member<B> {
    exclusion: Arc<Exclusion<B>>,
    published: Arc<[SharedRange]>,
}

impl<B> Member<B> {
    #[inline]
    pub fn slots(&self) -> usize {
        self.published.len()
    }

    /// Announces an ordinary change, unless a reservation overlaps it.
    #[inline]
    pub fn try_publish(&self, slot: usize, range: &Range<u64>) -> bool {
        self.published[slot].set(range);
        let is_clear = self.exclusion.conflicts(range) == 0;
        if !is_clear {
            self.withdraw(slot);
        }
        is_clear
    }

    /// Turns a reservation that has been granted into an ordinary change.
    pub fn publish(&self, slot: usize, range: &Range<u64>, granted: Reservation<B>) {
        self.published[slot].set(range);
        self.release(granted);
    }

    /// The change in `slot` has ended.
    #[inline]
    pub fn withdraw(&self, slot: usize) {
        self.published[slot].clear();
    }

    /// Joins the line for `range`, which may be empty. `None` if all scratch buffers are in use.
    pub fn reserve(&self, range: &Range<u64>) -> Option<Reservation<B>> {
        let exclusion = &*self.exclusion;
        let mut reservations = lock(&exclusion.reservations);
        let reservation = reservations.idle.pop()?;
        reservations.waits_for[reservation.index] = exclusion.conflicts(range);
        exclusion.reserved[reservation.index].set(range);
        exclusion.active.fetch_or(u64::from(!range.is_empty()) << reservation.index, SeqCst);
        Some(reservation)
    }

    /// Whether no other change to `range` is under way, or can start before the release.
    pub fn is_granted(&self, reservation: &Reservation<B>, range: &Range<u64>) -> bool {
        range.is_empty() || {
            let reservations = lock(&self.exclusion.reservations);
            let mut published = reservations.published.iter().flat_map(|queue| queue.iter());
            reservations.waits_for[reservation.index] == 0
                && !published.any(|other| other.overlaps(range))
        }
    }

    pub fn release(&self, reservation: Reservation<B>) {
        let others = !(1 << reservation.index);
        let mut reservations = lock(&self.exclusion.reservations);
        self.exclusion.active.fetch_and(others, SeqCst);
        reservations.waits_for.iter_mut().for_each(|earlier| *earlier &= others);
        reservations.idle.push(reservation);
    }
}

impl<B> Drop for Member<B> {
    fn drop(&mut self) {
        // A change that was never withdrawn may still land.
        if !self.published.iter().any(|other| other.overlaps(&(0..u64::MAX))) {
            lock(&self.exclusion.reservations)
                .published
                .retain(|other| !Arc::ptr_eq(other, &self.published));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reservation_follows_earlier_changes_and_holds_up_later_ones() {
        let exclusion = Exclusion::new(vec![(); 3]);
        let [ours, theirs] = [(); 2].map(|()| exclusion.join(2));
        assert!(theirs.try_publish(0, &(0..8)) && theirs.try_publish(1, &(0..8)));
        let [first, second, apart] = [4..8, 4..8, 8..12].map(|range| ours.reserve(&range).unwrap());
        assert!(ours.reserve(&(20..24)).is_none() && ours.is_granted(&apart, &(8..12)));

        theirs.withdraw(0);
        assert!(!theirs.try_publish(0, &(7..8)) && theirs.try_publish(0, &(0..4)));
        assert!(!ours.is_granted(&first, &(4..8)));
        theirs.withdraw(1);
        assert!(ours.is_granted(&first, &(4..8)) && !ours.is_granted(&second, &(4..8)));

        // The buffer's next user goes to the end of the line.
        ours.release(first);
        let third = theirs.reserve(&(4..8)).unwrap();
        assert!(ours.is_granted(&second, &(4..8)) && !theirs.is_granted(&third, &(4..8)));
    }

    #[test]
    fn a_change_of_a_queue_that_has_gone_stays_in_force() {
        let exclusion = Exclusion::new(vec![()]);
        assert!(exclusion.join(1).try_publish(0, &(0..4)));
        let member = exclusion.join(1);
        assert!(!member.is_granted(&member.reserve(&(0..4)).unwrap(), &(0..4)));
    }

    #[test]
    fn threads_never_patch_and_change_a_block_at_once() {
        let (exclusion, block) = (Exclusion::new(vec![(); 2]), 0..4);
        let users = AtomicU64::new(0);
        // The yields let the other thread run even if the two share a core.
        let enter = || {
            assert_eq!(users.fetch_add(1, SeqCst), 0);
            std::thread::yield_now();
            users.fetch_sub(1, SeqCst);
        };
        let patch = || {
            let member = exclusion.join(1);
            for _ in 0..200 {
                let reservation = member.reserve(&block).unwrap();
                while !member.is_granted(&reservation, &block) {
                    std::thread::yield_now();
                }
                enter();
                member.release(reservation);
                std::thread::yield_now();
            }
        };
        std::thread::scope(|scope| {
            let (patcher, member) = (scope.spawn(patch), exclusion.join(1));
            while !patcher.is_finished() {
                let outcome =
                    member.try_publish(0, &block).then(|| std::panic::catch_unwind(enter));
                member.withdraw(0);
                outcome.transpose().unwrap();
                std::thread::yield_now();
            }
        });
    }
}
