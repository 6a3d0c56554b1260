//! The part of a state file that belongs to the program.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::{State, layout};

/// A few words that a program leaves in its [`StateFile`](super::StateFile) for its successor.
/// Setting them takes no system call. They outlive a kill, but a power cut may bring older ones back.
#[derive(Debug)]
pub struct Memo(pub(super) State);

impl Memo {
    /// The most that it holds.
    pub const MAX_WORDS: usize = layout::MEMO.end - layout::MEMO.start;

    /// What was set last. `None` if nothing was, or if that is not known for certain.
    pub fn get(&self) -> Option<Vec<u64>> {
        let word = |index| self.0.words.word(index).load(Acquire);
        let length = word(layout::MEMO_END).checked_sub(1)?;
        Some(layout::MEMO.take(length as usize).map(word).collect())
    }

    /// Replaces it.
    ///
    /// # Panics
    ///
    /// If there are more than [`Self::MAX_WORDS`].
    pub fn set(&mut self, words: &[u64]) {
        assert!(words.len() <= Self::MAX_WORDS);
        let store = |index, word| self.0.words.word(index).store(word, Release);
        // A process that is killed must not leave half of one.
        store(layout::MEMO_END, 0);
        layout::MEMO.zip(words).for_each(|(index, &word)| store(index, word));
        store(layout::MEMO_END, words.len() as u64 + 1);
    }
}
