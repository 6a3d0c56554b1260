//! What is kept with a pool's volume about itself. `docs/pools.md` has the format.

use std::fmt;
use std::time::SystemTime;

use zcstore_protocol::control::Text;
use zcstore_protocol::control::pool::{Limits, VolumeInfo};

const VERSION: &str = "zcstore-label-1";
/// The longest name of a snapshot fits.
const SOURCE_BYTES: usize = 300;

/// A volume that no command has made or changed has the default one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Label {
    /// In seconds since 1970, or zero.
    pub created: u64,
    pub limits: Limits,
    pub source: String,
}

impl Label {
    /// That of something which is being made now.
    pub fn new(source: &str) -> Self {
        let mut source = Text::of(source).to_string();
        source.truncate(source.floor_char_boundary(SOURCE_BYTES));
        let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Self { created, limits: Limits::default(), source }
    }

    pub fn parse(line: &[u8]) -> Option<Self> {
        let line = str::from_utf8(line).ok()?.strip_prefix(VERSION)?.strip_prefix(' ')?;
        let mut fields = line.trim_end().splitn(4, ' ');
        let mut number = || fields.next()?.parse().ok();
        let (created, limits) = (number()?, Limits { iops: number()?, bandwidth: number()? });
        Some(Self { created, limits, source: fields.next().unwrap_or_default().into() })
    }

    /// The part of a list's entry that it knows.
    pub fn describe(self, name: &str) -> VolumeInfo {
        VolumeInfo {
            name: Text::of(name),
            created: Some(self.created).filter(|&seconds| seconds > 0),
            source: self.source.into(),
            limits: self.limits,
            ..VolumeInfo::default()
        }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { created, limits: Limits { iops, bandwidth }, source } = self;
        writeln!(f, "{VERSION} {created} {iops} {bandwidth} {source}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_and_written() {
        let line = "zcstore-label-1 1798761600 500 1048576 my disk.qcow2\n";
        let limits = Limits { iops: 500, bandwidth: 1 << 20 };
        let label = Label { created: 1_798_761_600, limits, source: "my disk.qcow2".into() };
        assert_eq!(Label::parse(line.as_bytes()), Some(label.clone()));
        assert_eq!(label.to_string(), line);
        assert_eq!(Label::parse(b"zcstore-label-1 0 0 0   \n"), Some(Label::default()));
        assert_eq!(Label::parse(b"zcstore-label-10 0 0 0\n"), None);
    }

    #[test]
    fn a_source_stays_one_short_line() {
        let line = Label::new(&"a\nü".repeat(200)).to_string();
        assert!(line.len() < 400 && line.lines().count() == 1, "{line}");
    }
}
