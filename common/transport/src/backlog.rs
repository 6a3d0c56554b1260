//! Work that waits because a seam said "again".

use std::ops::Deref;
use std::vec::Drain;

use zcstore_os::Span;
use zerocopy::IntoBytes;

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

    /// Adds as many of `items` as there is room for, and returns how many.
    #[inline]
    pub fn fill(&mut self, items: impl Iterator<Item = T>) -> usize {
        let before = self.0.len();
        self.0.extend(items.take(self.room()));
        self.0.len() - before
    }

    /// Adds the messages that a peer has packed into `received`, by way of `scratch`.
    pub(crate) fn unpack(&mut self, received: Span<'_>, scratch: &mut [T]) -> crate::Result<()>
    where
        T: crate::Message,
    {
        let bytes = received.bytes();
        let is_whole = bytes > 0 && bytes.is_multiple_of(size_of::<T>());
        let Some(messages) = scratch.get_mut(..bytes / size_of::<T>()).filter(|_| is_whole) else {
            return Err(crate::Error::Peer(format!("sent {bytes} bytes as messages")));
        };
        received.read(messages.as_mut_bytes());
        messages.iter().try_for_each(|&message| self.admit(message))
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

    /// The one that was added last.
    #[inline]
    pub fn last_mut(&mut self) -> Option<&mut T> {
        self.0.last_mut()
    }

    /// Takes the first.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        (!self.0.is_empty()).then(|| self.0.remove(0))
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
