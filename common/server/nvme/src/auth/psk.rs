//! From a host's configured key to the pre-shared key of one TLS session.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::key::{Hash, Key, SEED};
use crate::nqn::Nqn;

/// What a host names its key by in its ClientHello.
pub struct TlsIdentity {
    text: String,
    hash: Hash,
    pub host: Nqn,
    subsystem: Nqn,
    /// From version 1 on, a digest of the key.
    digest: Option<String>,
}

/// How the input of a derivation is laid out.
#[derive(Clone, Copy)]
enum Layout {
    /// As in TLS 1.3.
    Standard,
    /// Without the lengths, as nvme-cli before 2.16 has it.
    Bare,
}

impl TlsIdentity {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let text = str::from_utf8(bytes).ok()?;
        let mut words = text.split(' ');
        let (version, hash) = words.next()?.strip_prefix("NVMe")?.split_once("R0")?;
        let hash = Hash::from_number(hash.parse().ok()?).filter(|&hash| hash != Hash::Sha512)?;
        let (host, subsystem) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
        let digest = match (version, words.next(), words.next()) {
            ("0", None, _) => None,
            ("1", Some(digest), None) => Some(digest.into()),
            _ => return None,
        };
        Some(Self { text: text.into(), hash, host, subsystem, digest })
    }

    /// The session's key, unless the identity is that of another key than `configured`.
    pub fn derive(&self, configured: &Key) -> Option<Vec<u8>> {
        let (host, subsystem) = (self.host.as_str(), self.subsystem.as_str());
        let derive = |layout| {
            let retained = match configured.hash {
                Some(hash) => expand(hash, &configured.secret, "HostNQN", host, layout),
                None => configured.secret.clone(),
            };
            let context = match &self.digest {
                None => self.text.clone(),
                Some(given) => {
                    let names = format!("{host} {subsystem} {SEED}");
                    let digest = STANDARD.encode(self.hash.sign(&retained, &[names.as_bytes()]));
                    (digest == *given).then(|| format!("{:02} {digest}", self.hash as u8))?
                }
            };
            Some(expand(self.hash, &retained, "nvme-tls-psk", &context, layout))
        };
        derive(Layout::Standard).or_else(|| derive(Layout::Bare))
    }
}

/// HKDF with no salt, for one block of output.
fn expand(hash: Hash, secret: &[u8], label: &str, context: &str, layout: Layout) -> Vec<u8> {
    let (label, context, bytes) =
        (format!("tls13 {label}"), context.as_bytes(), hash.bytes() as u8);
    let info = match layout {
        Layout::Standard => {
            [&[0, bytes, label.len() as u8], label.as_bytes(), &[context.len() as u8], context]
                .concat()
        }
        Layout::Bare => [&[bytes, 0], label.as_bytes(), context].concat(),
    };
    hash.sign(&hash.sign(&[], &[secret]), &[&info, &[1]])
}
