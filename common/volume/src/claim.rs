//! A volume's last claim, and the line of text that it is stored as.
//!
//! ```text
//! zcstore-claim-1 shared TAKE_OVERS
//! zcstore-claim-1 client TAKE_OVERS ID EPOCH
//! zcstore-claim-1 evicted TAKE_OVERS ID EPOCH
//! ```

use std::fmt;

use zcstore_protocol::control::{ClientId, Epoch};

/// Starts the line, and gives the version of its format.
const VERSION: &str = "zcstore-claim-1";

/// Who last had the right to write a volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClaimRecord {
    /// The writer.
    pub holder: Holder,
    /// How often the volume has been taken over.
    pub take_overs: u64,
}

/// One client, or any number that share a volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// Writers without a claim.
    Shared,
    /// A client, with the highest epoch that was admitted.
    Client(ClientId, Epoch),
    /// The same, after an administrator has evicted it.
    Evicted(ClientId, Epoch),
}

/// What a volume's store holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoredClaim {
    /// Nothing.
    None,
    /// A claim.
    Some(ClaimRecord),
    /// Something that is damaged, of a later release, or cannot be read.
    Unreadable,
}

impl StoredClaim {
    /// What `bytes` stand for.
    pub fn parse(bytes: &[u8]) -> Self {
        str::from_utf8(bytes).ok().and_then(parse_line).map_or(Self::Unreadable, Self::Some)
    }
}

fn parse_line(line: &str) -> Option<ClaimRecord> {
    let client = |id, epoch: &str| {
        Some((ClientId(hex::FromHex::from_hex(id).ok()?), Epoch(epoch.parse().ok()?)))
    };
    // Without its end, the last number could have been cut short.
    let words: Vec<_> = line.strip_suffix('\n')?.split_ascii_whitespace().collect();
    let holder = match words[..] {
        [VERSION, "shared", _] => Holder::Shared,
        [VERSION, "client", _, id, epoch] => {
            client(id, epoch).map(|it| Holder::Client(it.0, it.1))?
        }
        [VERSION, "evicted", _, id, epoch] => {
            client(id, epoch).map(|it| Holder::Evicted(it.0, it.1))?
        }
        _ => return None,
    };
    Some(ClaimRecord { holder, take_overs: words[2].parse().ok()? })
}

impl fmt::Display for ClaimRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, id, epoch) = match self.holder {
            Holder::Shared => return writeln!(f, "{VERSION} shared {}", self.take_overs),
            Holder::Client(id, epoch) => ("client", id, epoch),
            Holder::Evicted(id, epoch) => ("evicted", id, epoch),
        };
        writeln!(f, "{VERSION} {kind} {} {} {}", self.take_overs, hex::encode(id.0), epoch.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "abababababababababababababababab";

    /// Claims that were stored by an earlier release depend on it.
    #[test]
    fn the_format_is_the_documented_one_and_no_part_of_a_line_is_taken() {
        let (id, epoch) = (ClientId([0xAB; 16]), Epoch(17));
        for (holder, line) in [
            (Holder::Shared, "zcstore-claim-1 shared 23\n".into()),
            (Holder::Client(id, epoch), format!("zcstore-claim-1 client 23 {ID} 17\n")),
            (Holder::Evicted(id, epoch), format!("zcstore-claim-1 evicted 23 {ID} 17\n")),
        ] {
            let record = ClaimRecord { holder, take_overs: 23 };
            assert_eq!(record.to_string(), line);
            assert_eq!(StoredClaim::parse(line.as_bytes()), StoredClaim::Some(record));
            for cut in 0..line.len() {
                assert_eq!(StoredClaim::parse(&line.as_bytes()[..cut]), StoredClaim::Unreadable);
            }
        }
        assert_eq!(StoredClaim::parse(b"zcstore-claim-2 shared 0\n"), StoredClaim::Unreadable);
    }
}
