//! A connection's regions, or its queues, by id.

/// Gives each new entry the lowest id that is free. All three roles follow this rule, so an id
/// need not travel in the call that creates it.
#[derive(Clone, Debug)]
pub struct IdTable<T>(Vec<Option<T>>);

impl<T> Default for IdTable<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> IdTable<T> {
    /// The id that the next entry gets.
    pub fn next_index(&self) -> usize {
        self.0.iter().position(Option::is_none).unwrap_or(self.0.len())
    }

    /// Fills or empties a place, and returns what was there.
    pub fn set(&mut self, index: usize, entry: Option<T>) -> Option<T> {
        if index >= self.0.len() && entry.is_some() {
            self.0.resize_with(index + 1, || None);
        }
        std::mem::replace(self.0.get_mut(index)?, entry)
    }

    /// The entry with this id.
    #[inline]
    pub fn get(&self, index: usize) -> Option<&T> {
        self.0.get(index)?.as_ref()
    }

    /// Every entry, with its id.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        self.0.iter().enumerate().filter_map(|(index, entry)| Some((index, entry.as_ref()?)))
    }

    /// Whether it has no entry.
    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    /// A table of what `convert` makes of each entry, under the same ids.
    pub fn filter_map<U>(&self, convert: impl Fn(&T) -> Option<U>) -> IdTable<U> {
        IdTable(self.0.iter().map(|entry| entry.as_ref().and_then(&convert)).collect())
    }
}

impl<T> FromIterator<T> for IdTable<T> {
    fn from_iter<I: IntoIterator<Item = T>>(entries: I) -> Self {
        Self(entries.into_iter().map(Some).collect())
    }
}
