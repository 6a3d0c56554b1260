//! Detects a transfer that reaches a buffer after its request has completed.

use zcstore_client::Buffer;

const POISON: u8 = 0xEE;

/// A buffer that the application holds, and that nothing else may therefore touch.
pub struct IdleBuffer(Buffer);

impl IdleBuffer {
    pub fn new(mut buffer: Buffer) -> Self {
        buffer.fill(POISON);
        Self(buffer)
    }

    pub fn check(self) -> Buffer {
        let is_untouched = *self.0 == vec![POISON; self.0.len()];
        assert!(is_untouched, "data landed in a buffer that was given back");
        self.0
    }
}
