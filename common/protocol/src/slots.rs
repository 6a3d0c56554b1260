//! Remembers each request until its reply, so that it completes exactly once.

use crate::{Depth, Tag};

/// The requests in flight on one queue, each with what its owner needs when it completes.
#[derive(Debug)]
pub struct SlotTable<T> {
    slots: Box<[Option<(Tag, T)>]>,
    in_flight: usize,
}

/// A peer used a tag that it had no right to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SlotError {
    /// The slot is beyond the depth, or taken.
    #[error("sent a request in slot {}, which is in use or beyond the queue's depth", .0.slot)]
    Unavailable(Tag),
    /// No request with this slot and generation is in flight.
    #[error("answered slot {}, generation {}, which is not in flight", .0.slot, .0.generation)]
    NotInFlight(Tag),
}

impl<T> SlotTable<T> {
    /// An empty table.
    pub fn new(depth: Depth) -> Self {
        Self { slots: (0..depth.get()).map(|_| None).collect(), in_flight: 0 }
    }

    /// How many requests await their reply.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Records a request.
    #[inline]
    pub fn begin(&mut self, tag: Tag, value: T) -> Result<(), SlotError> {
        let Some(slot @ None) = self.slots.get_mut(usize::from(tag.slot)) else {
            return Err(SlotError::Unavailable(tag));
        };
        *slot = Some((tag, value));
        self.in_flight += 1;
        Ok(())
    }

    /// What was recorded for a request that is still in flight.
    #[inline]
    pub fn get_mut(&mut self, tag: Tag) -> Result<&mut T, SlotError> {
        match self.slots.get_mut(usize::from(tag.slot)) {
            Some(Some((held, value))) if *held == tag => Ok(value),
            _ => Err(SlotError::NotInFlight(tag)),
        }
    }

    /// Forgets the request that a reply names.
    #[inline]
    pub fn finish(&mut self, tag: Tag) -> Result<T, SlotError> {
        let (_, value) = self
            .slots
            .get_mut(usize::from(tag.slot))
            .and_then(|slot| slot.take_if(|(held, _)| *held == tag))
            .ok_or(SlotError::NotInFlight(tag))?;
        self.in_flight -= 1;
        Ok(value)
    }

    /// What was recorded for each request in flight.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten().map(|(_, value)| value)
    }

    /// Forgets every request, for when no reply will come.
    pub fn abandon(&mut self) -> impl Iterator<Item = T> {
        self.slots.iter_mut().filter_map(|slot| {
            let (_, value) = slot.take()?;
            self.in_flight -= 1;
            Some(value)
        })
    }
}
