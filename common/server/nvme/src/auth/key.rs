//! Keys, as `nvme gen-dhchap-key` and `nvme gen-tls-key` print them.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::hmac::{self, HMAC_SHA256, HMAC_SHA384, HMAC_SHA512};

/// Ends the input of each derivation that ties a key to a name.
pub const SEED: &str = "NVMe-over-Fabrics";

/// What a key is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeyKind {
    /// DH-HMAC-CHAP.
    Dhchap,
    /// TLS.
    Tls,
}

impl KeyKind {
    /// What such a key starts with.
    pub fn prefix(self) -> &'static str {
        if self == Self::Dhchap { "DHHC-1:" } else { "NVMeTLSkey-1:" }
    }

    /// The command that makes one.
    pub fn maker(self) -> &'static str {
        if self == Self::Dhchap { "nvme gen-dhchap-key" } else { "nvme gen-tls-key" }
    }
}

/// A secret that a host and a target share.
#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    pub(crate) secret: Vec<u8>,
    /// The hash that ties it to a name before it is used, unless it is used as it is.
    pub(crate) hash: Option<Hash>,
}

/// A hash function, by its number in NVMe.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hash {
    Sha256 = 1,
    Sha384 = 2,
    Sha512 = 3,
}

impl Hash {
    pub fn from_number(number: u8) -> Option<Self> {
        [Self::Sha256, Self::Sha384, Self::Sha512].into_iter().find(|&hash| hash as u8 == number)
    }

    fn algorithm(self) -> hmac::Algorithm {
        [HMAC_SHA256, HMAC_SHA384, HMAC_SHA512][self as usize - 1]
    }

    pub fn bytes(self) -> usize {
        self.algorithm().digest_algorithm().output_len()
    }

    pub fn sign(self, key: &[u8], message: &[&[u8]]) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(self.algorithm(), key), &message.concat()).as_ref().into()
    }

    /// It takes the same time for any wrong signature.
    pub fn verify(self, key: &[u8], message: &[&[u8]], signature: &[u8]) -> bool {
        hmac::verify(&hmac::Key::new(self.algorithm(), key), &message.concat(), signature).is_ok()
    }
}

impl Key {
    /// Reads a file's text, which may also have blank lines and comments. No error repeats any of it.
    pub fn parse(text: &str, kind: KeyKind) -> Result<Self, String> {
        let mut lines =
            text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let (Some(line), None) = (lines.next(), lines.next()) else {
            return Err("it must have one key, on a line of its own".into());
        };
        let prefix = kind.prefix();
        let fields =
            line.strip_prefix(prefix).ok_or(format!("its key does not start with `{prefix}`"))?;
        Self::decode(fields, kind).ok_or("its key is damaged or cut short".into())
    }

    fn decode(fields: &str, kind: KeyKind) -> Option<Self> {
        let (number, encoded) = fields.strip_suffix(':')?.split_once(':')?;
        let hash = match number.parse().ok()? {
            0 => None,
            number => Some(Hash::from_number(number)?),
        };
        let decoded = STANDARD.decode(encoded).ok()?;
        let (secret, checksum) = decoded.split_last_chunk()?;
        let has_size = match kind {
            KeyKind::Dhchap => [32, 48, 64].contains(&secret.len()),
            KeyKind::Tls => {
                [32, 48].contains(&secret.len())
                    && hash.is_none_or(|hash| hash.bytes() == secret.len())
            }
        };
        (has_size && crc_fast::crc32_iso_hdlc(secret).to_le_bytes() == *checksum)
            .then(|| Self { secret: secret.into(), hash })
    }

    /// Tells it from other keys, and reveals nothing of it.
    pub fn fingerprint(&self) -> String {
        let hash = self.hash.map_or(0, |hash| hash as u8);
        hex::encode(&Hash::Sha256.sign(&self.secret, &[b"zcstore fingerprint", &[hash]])[..8])
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "key {}", self.fingerprint())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Made by nvme-cli 2.3.
    const DHCHAP: &str = "DHHC-1:01:SScD7zcnAwNoH5yCySZWoVu1p5OtG9nyfdMpGqcegzgDTeYw:";
    const TLS: &str = "NVMeTLSkey-1:01:i3HtM4avllJBFwjYhjcQrcotBOUKPW2CK0cIT9zunwfO4ovQ:";

    #[test]
    fn a_key_is_taken_only_whole_and_for_its_own_purpose() {
        for (text, kind, other) in
            [(DHCHAP, KeyKind::Dhchap, KeyKind::Tls), (TLS, KeyKind::Tls, KeyKind::Dhchap)]
        {
            let key = Key::parse(text, kind).unwrap();
            assert_eq!(Key::parse(&format!("# web\r\n\r\n {text} \r\n"), kind), Ok(key));
            assert!(Key::parse(text, other).is_err());
            assert!((0..text.len()).all(|cut| Key::parse(&text[..cut], kind).is_err()));
            assert!(Key::parse(&text.replace('c', "d"), kind).is_err());
            assert!(Key::parse(&format!("{text}\n{text}"), kind).is_err());
        }
    }
}
