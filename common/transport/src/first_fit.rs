//! Shares a piece of memory among one queue's requests.

/// Buffers start on multiples of this, which suits direct I/O on any common disk.
pub(crate) const UNIT_BYTES: u64 = 4096;

/// A first-fit allocator of whole units.
#[derive(Debug)]
pub struct FirstFit {
    used: Box<[bool]>,
    /// No unit before this one is free.
    first_free: usize,
}

impl FirstFit {
    /// One for `bytes`, of which none are taken.
    pub fn new(bytes: usize) -> Self {
        Self { used: vec![false; bytes / UNIT_BYTES as usize].into(), first_free: 0 }
    }

    /// The offset of a free buffer, or `None` until more has been given back.
    pub fn take(&mut self, bytes: u32) -> Option<u64> {
        let needed = units(bytes);
        let mut run = 0;
        let last = (self.first_free..self.used.len()).find(|&unit| {
            run = if self.used[unit] { 0 } else { run + 1 };
            run == needed
        })?;
        let first = last + 1 - needed;
        self.used[first..=last].fill(true);
        while self.used.get(self.first_free) == Some(&true) {
            self.first_free += 1;
        }
        Some(first as u64 * UNIT_BYTES)
    }

    /// Frees what was taken with the same `bytes`.
    pub fn give_back(&mut self, offset: u64, bytes: u32) {
        let first = (offset / UNIT_BYTES) as usize;
        self.used[first..first + units(bytes)].fill(false);
        self.first_free = self.first_free.min(first);
    }
}

fn units(bytes: u32) -> usize {
    u64::from(bytes).div_ceil(UNIT_BYTES) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_never_overlap_and_all_of_the_memory_comes_back() {
        const BYTES: u32 = 64 << 10;
        let mut rng = fastrand::Rng::with_seed(7420);
        let mut space = FirstFit::new(BYTES as usize);
        let mut held: Vec<(u64, u32)> = Vec::new();
        for _ in 0..10_000 {
            let bytes = rng.u32(1..20_000);
            if let Some(offset) = space.take(bytes) {
                let end = offset + u64::from(bytes);
                assert!(end <= BYTES.into());
                assert!(held.iter().all(|&(at, size)| end <= at || at + u64::from(size) <= offset));
                held.push((offset, bytes));
            } else {
                let (offset, bytes) = held.swap_remove(rng.usize(..held.len()));
                space.give_back(offset, bytes);
            }
        }
        held.into_iter().for_each(|(offset, bytes)| space.give_back(offset, bytes));
        assert_eq!(space.take(BYTES), Some(0));
    }
}
