//! Reads the one line of words that each of a volume's records is stored as.

use std::str::SplitAsciiWhitespace;

#[derive(Clone)]
pub struct Words<'a>(SplitAsciiWhitespace<'a>);

impl<'a> Words<'a> {
    /// `None` unless the line has its end, without which its last word could have been cut short.
    pub fn of(bytes: &'a [u8]) -> Option<Self> {
        Some(Self(str::from_utf8(bytes).ok()?.strip_suffix('\n')?.split_ascii_whitespace()))
    }

    pub fn id(&mut self) -> Option<[u8; 16]> {
        hex::FromHex::from_hex(self.next()?).ok()
    }

    pub fn number(&mut self) -> Option<u64> {
        self.next()?.parse().ok()
    }
}

impl<'a> Iterator for Words<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        self.0.next()
    }
}
