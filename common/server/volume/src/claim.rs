//! A volume's last claim, and the line of text that it is stored as.
//!
//! ```text
//! zcstore-claim-1 shared TAKE_OVERS [replaced ID]
//! zcstore-claim-1 client TAKE_OVERS ID EPOCH [replaced ID]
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
    /// The client that the latest take-over has replaced. One of the first release cannot be told
    /// to stay away, so it has to be refused by its id.
    pub replaced: Option<ClientId>,
}

/// One client, or any number that share a volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// Writers without a claim.
    Shared,
    /// A client, with the highest epoch that was admitted.
    Client(ClientId, Epoch),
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
    /// The claim, if there is one that can be read.
    pub fn record(self) -> Option<ClaimRecord> {
        if let Self::Some(record) = self { Some(record) } else { None }
    }

    /// What `bytes` stand for.
    pub fn parse(bytes: &[u8]) -> Self {
        str::from_utf8(bytes).ok().and_then(parse_line).map_or(Self::Unreadable, Self::Some)
    }
}

fn parse_line(line: &str) -> Option<ClaimRecord> {
    let id = |word: &str| hex::FromHex::from_hex(word).ok().map(ClientId);
    let epoch = |word: &str| word.parse().ok().map(Epoch);
    // Without its end, the last number could have been cut short.
    let words: Vec<_> = line.strip_suffix('\n')?.split_ascii_whitespace().collect();
    let (words, replaced) = match &words[..] {
        [words @ .., "replaced", client] => (words, Some(id(client)?)),
        words => (words, None),
    };
    let holder = match words {
        [VERSION, "shared", _] => Holder::Shared,
        [VERSION, "client", _, client, last] => Holder::Client(id(client)?, epoch(last)?),
        _ => return None,
    };
    Some(ClaimRecord { holder, take_overs: words[2].parse().ok()?, replaced })
}

impl fmt::Display for ClaimRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, client) = match self.holder {
            Holder::Shared => ("shared", None),
            Holder::Client(id, epoch) => ("client", Some((id, epoch))),
        };
        write!(f, "{VERSION} {kind} {}", self.take_overs)?;
        if let Some((id, epoch)) = client {
            write!(f, " {} {}", hex::encode(id.0), epoch.0)?;
        }
        if let Some(id) = self.replaced {
            write!(f, " replaced {}", hex::encode(id.0))?;
        }
        writeln!(f)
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
        for (holder, replaced, line) in [
            (Holder::Shared, None, "zcstore-claim-1 shared 23\n".into()),
            (Holder::Shared, Some(id), format!("zcstore-claim-1 shared 23 replaced {ID}\n")),
            (Holder::Client(id, epoch), None, format!("zcstore-claim-1 client 23 {ID} 17\n")),
        ] {
            let record = ClaimRecord { holder, take_overs: 23, replaced };
            assert_eq!(record.to_string(), line);
            assert_eq!(StoredClaim::parse(line.as_bytes()), StoredClaim::Some(record));
            for cut in 0..line.len() {
                assert_eq!(StoredClaim::parse(&line.as_bytes()[..cut]), StoredClaim::Unreadable);
            }
        }
        assert_eq!(StoredClaim::parse(b"zcstore-claim-2 shared 0\n"), StoredClaim::Unreadable);
    }
}
