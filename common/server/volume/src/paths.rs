//! The paths by which NVMe hosts have a volume, and the line of text that they are stored as.
//! `docs/fencing.md` has the format.

use zcstore_protocol::control::{ClientId, Generation, VolumeId};

use crate::words::Words;

const VERSION: &str = "zcstore-paths-1";

/// Names the way from one address of a host to one port of a target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PathId(pub u32);

/// A path on which a host has had a controller, and has not shut that down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostPath {
    /// The host.
    pub host: ClientId,
    /// Which of its paths.
    pub id: PathId,
    /// The volume's, when the host came by this path.
    pub generation: Generation,
    /// Names the volume's cache, while the host may have writes in that.
    pub cache: Option<u32>,
}

impl HostPath {
    /// How many one volume can have.
    pub const MAX: usize = 16;
    /// No line with that many is longer.
    pub(crate) const ROOM: usize = 49 + 72 * Self::MAX;

    /// What tells it from the volume's other paths.
    pub fn key(&self) -> (ClientId, PathId) {
        (self.host, self.id)
    }

    fn parse(word: &str) -> Option<Self> {
        let [host, id, generation, cache] = *Vec::from_iter(word.split(':')) else { return None };
        Some(Self {
            host: ClientId(hex::FromHex::from_hex(host).ok()?),
            id: PathId(u32::from_str_radix(id, 16).ok()?),
            generation: Generation(generation.parse().ok()?),
            cache: if cache == "-" { None } else { Some(u32::from_str_radix(cache, 16).ok()?) },
        })
    }
}

/// The paths to `volume` that `bytes` list, unless they cannot be read.
pub fn parse(bytes: &[u8], volume: VolumeId) -> Option<Vec<HostPath>> {
    let mut words = Words::of(bytes)?;
    words.next().filter(|&version| version == VERSION)?;
    if words.id()? != volume.0 {
        return Some(Vec::new());
    }
    words.map(HostPath::parse).collect()
}

pub fn line(paths: &[HostPath], volume: VolumeId) -> String {
    let word = |HostPath { host, id, generation, cache }: &HostPath| {
        let cache = cache.map_or("-".into(), |cache| format!("{cache:08x}"));
        format!(" {}:{:08x}:{}:{cache}", hex::encode(host.0), id.0, generation.0)
    };
    format!("{VERSION} {}{}\n", hex::encode(volume.0), String::from_iter(paths.iter().map(word)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_format_is_the_documented_one_and_a_copy_inherits_nothing() {
        let (volume, host) = (VolumeId([0x11; 16]), ClientId([0xAB; 16]));
        let idle = HostPath { host, id: PathId(10), generation: Generation(7), cache: None };
        let paths = [idle, HostPath { cache: Some(255), ..idle }];
        let start = format!("{}:0000000a:7", "ab".repeat(16));
        let text = format!("zcstore-paths-1 {} {start}:- {start}:000000ff\n", "11".repeat(16));
        assert_eq!(line(&paths, volume), text);
        assert_eq!(parse(text.as_bytes(), volume), Some(paths.into()));
        assert_eq!(parse(text.as_bytes(), VolumeId([2; 16])), Some(Vec::new()));
        assert!((0..text.len()).all(|cut| parse(&text.as_bytes()[..cut], volume).is_none()));

        let longest = HostPath { generation: Generation(u64::MAX), ..paths[1] };
        assert_eq!(line(&[longest; HostPath::MAX], volume).len(), HostPath::ROOM);
    }
}
