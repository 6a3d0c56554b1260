//! Which volume an image is. Each rollback makes it another. `docs/pools.md` has the record.

use zcstore_os::host;
use zcstore_protocol::control::VolumeId;
use zcstore_rbd::{Error, Header, ImageName};

use crate::words::Words;

const KEY: &str = "zcstore.rollbacks";
const VERSION: &str = "zcstore-rollbacks-1";

/// It changes at each rollback.
pub fn volume_id(header: &Header) -> Result<VolumeId, Error> {
    Ok(Rollbacks::read(header)?.volume_id())
}

/// It stays the same for as long as the image does.
pub fn image_id(header: &Header) -> Result<VolumeId, Error> {
    Ok(VolumeId(host::digest(&format!("rbd {}", header.identity()?))))
}

/// An image's history of rollbacks.
pub struct Rollbacks {
    /// A clone inherits the record, and a snapshot shares it.
    image: VolumeId,
    pub count: u64,
    pub phase: Phase,
}

#[derive(PartialEq, Eq)]
pub enum Phase {
    Done,
    /// A target is looking for the image's users. No new one may come meanwhile.
    Asking,
    /// The image is to hold this snapshot, and to have this size.
    Decided(String, u64),
}

impl Rollbacks {
    pub fn read(header: &Header) -> Result<Self, Error> {
        let none = Self { image: image_id(header)?, count: 0, phase: Phase::Done };
        let Some(line) = header.metadata(KEY)? else { return Ok(none) };
        let unreadable =
            || Error::Unfit(format!("the image's {KEY} is damaged, or of a later release"));
        let found = Self::parse(&line).ok_or_else(unreadable)?;
        Ok(if found.image == none.image { found } else { none })
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut words = Words::of(line)?;
        words.next().filter(|&version| version == VERSION)?;
        let (image, count) = (VolumeId(words.id()?), words.number()?);
        let phase = match words.next()? {
            "done" => Phase::Done,
            "asking" => Phase::Asking,
            "decided" => Phase::Decided(words.next()?.into(), words.number()?),
            _ => return None,
        };
        Some(Self { image, count, phase })
    }

    pub fn enter(&mut self, phase: Phase, header: &Header) -> Result<(), Error> {
        let words = match &phase {
            Phase::Done => "done".into(),
            Phase::Asking => "asking".into(),
            Phase::Decided(snapshot, bytes) => format!("decided {snapshot} {bytes}"),
        };
        header.set_metadata(
            KEY,
            &format!("{VERSION} {} {} {words}\n", hex::encode(self.image.0), self.count),
        )?;
        self.phase = phase;
        Ok(())
    }

    pub fn volume_id(&self) -> VolumeId {
        match self.count {
            0 => self.image,
            count => VolumeId(host::digest(&format!("{} {count}", hex::encode(self.image.0)))),
        }
    }

    pub fn is_finished(&self) -> bool {
        self.phase == Phase::Done
    }

    pub fn check_finished(&self, name: &ImageName) -> Result<(), Error> {
        let why =
            format!("{name} is being rolled back; if that was cut short, open it through its pool");
        if self.is_finished() { Ok(()) } else { Err(Error::Unfit(why)) }
    }
}
