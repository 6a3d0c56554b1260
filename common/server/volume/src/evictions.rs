//! The line of text that a volume's evictions are stored as. `docs/fencing.md` has the format.

use zcstore_protocol::control::{ClientId, VolumeId};

use crate::words::Words;

const VERSION_1: &str = "zcstore-evicted-1";
const VERSION: &str = "zcstore-evicted-2";

/// The clients that `bytes` keep out of `volume`, oldest first, unless they cannot be read.
pub fn parse(bytes: &[u8], volume: VolumeId) -> Option<Vec<ClientId>> {
    let mut words = Words::of(bytes)?;
    match words.next()? {
        VERSION if words.id()? != volume.0 => return Some(Vec::new()),
        VERSION | VERSION_1 => {}
        _ => return None,
    }
    words.map(|word| hex::FromHex::from_hex(word).ok().map(ClientId)).collect()
}

pub fn line(clients: &[ClientId], volume: VolumeId) -> String {
    let clients = String::from_iter(clients.iter().map(|id| format!(" {}", hex::encode(id.0))));
    format!("{VERSION} {}{clients}\n", hex::encode(volume.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_are_read_only_whole_and_a_copy_inherits_nothing() {
        let (volume, clients) = (VolumeId([0x11; 16]), [ClientId([0xAB; 16]), ClientId([1; 16])]);
        let ids = format!("{} {}", "ab".repeat(16), "01".repeat(16));
        let present = format!("zcstore-evicted-2 {} {ids}\n", "11".repeat(16));
        assert_eq!(line(&clients, volume), present);
        assert_eq!(parse(present.as_bytes(), VolumeId([2; 16])), Some(Vec::new()));
        for line in [present, format!("zcstore-evicted-1 {ids}\n")] {
            assert_eq!(parse(line.as_bytes(), volume), Some(clients.into()));
            assert!((0..line.len()).all(|cut| parse(&line.as_bytes()[..cut], volume).is_none()));
        }
        assert_eq!(parse(b"zcstore-evicted-3\n", volume), None);
    }
}
