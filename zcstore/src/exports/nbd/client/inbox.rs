//! What has been taken off a client's socket, and not yet into a request.

use std::ops::Deref;

/// Room for the data of a few dozen short writes. Only what a client has filled is resident.
const BYTES: usize = 128 << 10;

pub struct Inbox {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Inbox {
    pub fn new() -> Self {
        Self { bytes: vec![0; BYTES], start: 0, end: 0 }
    }

    /// Drops its first `count` bytes.
    pub fn consume(&mut self, count: usize) {
        self.start += count;
    }

    /// Where up to `most` more bytes can go. Call it only when little is left, which it moves.
    pub fn room(&mut self, most: usize) -> &mut [u8] {
        self.bytes.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        &mut self.bytes[self.end..BYTES.min(self.end.saturating_add(most))]
    }

    /// This many bytes have been put into its room.
    pub fn extend(&mut self, count: usize) {
        self.end += count;
    }
}

impl Deref for Inbox {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }
}
