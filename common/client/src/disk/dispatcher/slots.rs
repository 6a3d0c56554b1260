//! Numbered places that are used again and again.
//!
//! Unlike a slab, it leaves a value where it is when its place is vacated. Moving a large value that
//! has just been changed stalls the processor.

use std::ops::{Index, IndexMut};

pub struct Slots<T> {
    values: Vec<T>,
    vacant: Vec<usize>,
}

impl<T> Slots<T> {
    /// It allocates nothing more while it has up to `capacity` values.
    pub fn with_capacity(capacity: usize) -> Self {
        Self { values: Vec::with_capacity(capacity), vacant: Vec::with_capacity(capacity) }
    }

    /// How many places are occupied.
    #[inline]
    pub fn len(&self) -> usize {
        self.values.len() - self.vacant.len()
    }

    /// The place that the next value gets.
    #[inline]
    pub fn next_index(&self) -> usize {
        self.vacant.last().copied().unwrap_or(self.values.len())
    }

    #[inline]
    pub fn insert(&mut self, value: T) -> usize {
        let Some(index) = self.vacant.pop() else {
            self.values.push(value);
            return self.values.len() - 1;
        };
        self.values[index] = value;
        index
    }

    /// A value stays until its place is used again, so it must own nothing that matters.
    #[inline]
    pub fn vacate(&mut self, indices: impl IntoIterator<Item = usize>) {
        self.vacant.extend(indices);
    }

    /// Every value, also those in vacant places.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (usize, &mut T)> {
        self.values.iter_mut().enumerate()
    }

    /// Empties it, and gives `each` the values of the occupied places.
    pub fn drain(&mut self, each: impl FnMut(T)) {
        self.vacant.sort_unstable();
        let is_occupied = |(index, _): &(usize, T)| self.vacant.binary_search(index).is_err();
        self.values
            .drain(..)
            .enumerate()
            .filter(is_occupied)
            .map(|(_, value)| value)
            .for_each(each);
        self.vacant.clear();
    }
}

impl<T> Index<usize> for Slots<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: usize) -> &T {
        &self.values[index]
    }
}

impl<T> IndexMut<usize> for Slots<T> {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut self.values[index]
    }
}
