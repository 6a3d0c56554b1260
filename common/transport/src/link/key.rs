//! The secret that both ends of a link share, and its text form.

use std::fmt;
use std::io;
use std::str::FromStr;

use blake2::{Blake2s256, Digest};
use zcstore_os::host;
use zcstore_protocol::KeyName;

/// A pre-shared key of 256 random bits. Parse it from the text of a file that `zcstore keygen` wrote.
///
/// `Debug` prints only its fingerprint. Only [`Key::file_text`] gives the secret away.
#[derive(Clone)]
pub struct Key {
    pub(super) secret: [u8; 32],
    name: KeyName,
}

/// Why a text holds no key. None of these quotes the text, which may be most of one.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    /// There are only comments and blank lines.
    #[error("it holds no key")]
    Missing,
    /// This line is neither a comment nor a key.
    #[error("line {0} is not `{prefix}` and 64 hexadecimal digits", prefix = Key::PREFIX)]
    Malformed(usize),
    /// There is more on this line after the key's.
    #[error("line {0} follows the key, and a file holds only one")]
    Surplus(usize),
}

impl Key {
    /// Starts a key's line, and gives the version of its format.
    #[doc(hidden)]
    pub const PREFIX: &str = "zcstore-key-1:";

    /// Makes a new random key.
    pub fn generate() -> io::Result<Self> {
        host::random().map(Self::new)
    }

    fn new(secret: [u8; 32]) -> Self {
        let digest =
            Blake2s256::new_with_prefix("zcstore key name").chain_update(secret).finalize();
        Self { secret, name: KeyName(std::array::from_fn(|index| digest[index])) }
    }

    /// What it is called on the wire and in messages.
    #[doc(hidden)]
    pub fn name(&self) -> KeyName {
        self.name
    }

    /// The whole of a key file.
    pub fn file_text(&self) -> String {
        let digits = hex::encode(self.secret);
        format!("# zcstore {}. Keep this file secret.\n{}{digits}\n", self.name, Self::PREFIX)
    }
}

impl FromStr for Key {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let lines = (1..).zip(text.lines().map(str::trim));
        let mut lines = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
        let (number, line) = lines.next().ok_or(KeyError::Missing)?;
        let digits = line.strip_prefix(Self::PREFIX).ok_or(KeyError::Malformed(number))?;
        let secret = hex::FromHex::from_hex(digits).map_err(|_| KeyError::Malformed(number))?;
        lines.next().map_or(Ok(Self::new(secret)), |(number, _)| Err(KeyError::Surplus(number)))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{}>", self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINE: &str =
        "zcstore-key-1:000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f";

    /// Stored keys and peers of other releases depend on both.
    #[test]
    fn the_format_and_the_name_are_the_documented_ones() {
        let key: Key = format!("# A comment\n\n  {LINE} \r\n\n").parse().unwrap();
        assert_eq!(key.secret, std::array::from_fn(|index| index as u8));
        assert_eq!(format!("{key:?}"), "<key df865a3e16bf6754>");
        assert_eq!(key.file_text().lines().nth(1), Some(LINE));
    }

    #[test]
    fn anything_else_is_refused_by_line() {
        let refusal = |text: String| text.parse::<Key>().unwrap_err();
        assert_eq!(refusal("# nothing\n".into()), KeyError::Missing);
        assert_eq!(refusal("\na password".into()), KeyError::Malformed(2));
        assert_eq!(refusal(LINE[..LINE.len() - 2].into()), KeyError::Malformed(1));
        assert_eq!(refusal(format!("{LINE}\n{LINE}")), KeyError::Surplus(2));
    }
}
