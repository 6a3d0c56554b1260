//! Work that waits because a seam said "again".

use std::ops::Deref;
use std::vec::Drain;

/// A first-in, first-out list whose room is allocated once. Credits keep it within that room.
#[derive(Debug)]
pub struct Backlog<T>(Vec<T>);

impl<T> Backlog<T> {
    /// An empty one that will never hold more than `capacity`.
    pub fn new(capacity: usize) -> Self {
        Self(Vec::with_capacity(capacity))
    }

    /// Adds to the end.
    #[inline]
    pub fn push(&mut self, item: T) {
        debug_assert!(self.0.len() < self.0.capacity(), "credits bound every backlog");
        self.0.push(item);
    }

    /// How many more it can hold.
    #[inline]
    pub fn room(&self) -> usize {
        self.0.capacity() - self.0.len()
    }

    /// Adds what a peer sent, who may have ignored its credits.
    #[inline]
    pub fn admit(&mut self, item: T) -> crate::Result<()> {
        if self.room() == 0 {
            return Err(crate::Error::peer("sent more messages than it has credits for"));
        }
        self.0.push(item);
        Ok(())
    }

    /// Offers everything to `take`, which says how much of the front it took. Yields that part.
    #[inline]
    pub fn offer<E>(
        &mut self,
        take: impl FnOnce(&[T]) -> Result<usize, E>,
    ) -> Result<Drain<'_, T>, E> {
        let taken = if self.0.is_empty() { 0 } else { take(&self.0)? };
        Ok(self.0.drain(..taken))
    }

    /// Moves as much of the front as fits to `into`, and returns how much.
    #[inline]
    pub fn pop_into(&mut self, into: &mut [T]) -> usize
    where
        T: Copy,
    {
        let count = self.0.len().min(into.len());
        into[..count].copy_from_slice(&self.0[..count]);
        self.0.drain(..count);
        count
    }
}

impl<T> Deref for Backlog<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        &self.0
    }
}
