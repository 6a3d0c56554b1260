//! The clients that were evicted from a volume, and the line of text that they are stored as.
//!
//! ```text
//! zcstore-evicted-1 ID...
//! ```

use std::collections::VecDeque;
use std::fmt;

use zcstore_protocol::control::ClientId;

/// Starts the line, and gives the version of its format.
const VERSION: &str = "zcstore-evicted-1";

/// The latest evictions, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Evictions(VecDeque<ClientId>);

impl Evictions {
    /// With the claim, this many fit the extended attributes of any file system that has them.
    pub const MOST: usize = 24;

    /// Adds a client, and forgets the oldest if there are too many.
    pub fn add(&mut self, client: ClientId) {
        self.0.retain(|&it| it != client);
        if self.0.len() == Self::MOST {
            self.0.pop_front();
        }
        self.0.push_back(client);
    }

    /// Whether this client has been evicted.
    pub fn contains(&self, client: ClientId) -> bool {
        self.0.contains(&client)
    }

    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(bytes).ok()?.strip_suffix('\n')?.split_ascii_whitespace();
        words.next().filter(|&it| it == VERSION)?;
        let mut evictions = Self::default();
        for word in words {
            evictions.add(ClientId(hex::FromHex::from_hex(word).ok()?));
        }
        Some(evictions)
    }
}

impl fmt::Display for Evictions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(VERSION)?;
        self.0.iter().try_for_each(|id| write!(f, " {}", hex::encode(id.0)))?;
        writeln!(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Evictions that were stored by an earlier release depend on it.
    #[test]
    fn the_format_is_the_documented_one_and_no_part_of_a_line_is_taken() {
        let line = format!("zcstore-evicted-1 {} {}\n", "ab".repeat(16), "01".repeat(16));
        let evictions = Evictions([0xAB, 1].map(|it| ClientId([it; 16])).into());
        assert_eq!(evictions.to_string(), line);
        assert_eq!(Evictions::parse(line.as_bytes()), Some(evictions));
        assert!((0..line.len()).all(|cut| Evictions::parse(&line.as_bytes()[..cut]).is_none()));
        assert_eq!(Evictions::parse(b"zcstore-evicted-2\n"), None);
    }

    #[test]
    fn only_the_oldest_is_forgotten() {
        let mut evictions = Evictions::default();
        (0..=Evictions::MOST as u8).chain([5]).for_each(|it| evictions.add(ClientId([it; 16])));
        assert_eq!([0, 1, 5].map(|it| evictions.contains(ClientId([it; 16]))), [false, true, true]);
    }
}
