//! Rolls an image back so that it seems to happen at one moment. `docs/pools.md` has the record.
//!
//! librbd rolls back one object after another. So one write of a record first decides the rollback,
//! and gives the volume a new id. No client is admitted until the work is done, and any target finishes
//! it if its own has died. Whoever does it is on the list of the lock's holders, so that one which was
//! only frozen can write nothing later.

use zcstore_os::host;
use zcstore_protocol::control::{Cause, VolumeId};
use zcstore_rbd::{Error, Header, Image, ImageName};

use super::fencing;
use super::records::{self, Stage};
use super::users::{Among, check_unused};
use crate::custody::Problem;
use crate::progress::Progress;
use crate::words::Words;

const KEY: &str = "zcstore.rollbacks";
const VERSION: &str = "zcstore-rollbacks-1";

/// An image's history of them.
pub struct Rollbacks {
    /// A clone inherits the record, and a snapshot shares it.
    image: VolumeId,
    count: u64,
    phase: Phase,
}

#[derive(PartialEq, Eq)]
enum Phase {
    Done,
    /// A target is looking for the image's users. No new one may come meanwhile.
    Asking,
    /// The image is to hold this snapshot, and to have this size.
    Decided(String, u64),
}

impl Rollbacks {
    pub fn read(header: &Header) -> Result<Self, Error> {
        let none = Self { image: records::image_id(header)?, count: 0, phase: Phase::Done };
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

    fn enter(&mut self, phase: Phase, header: &Header) -> Result<(), Error> {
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

/// Finishes a rollback that was cut short, and then makes the one that is `wanted`, if any. The handle
/// must have a login of its own.
pub fn roll_back(image: &Image, wanted: Option<(&str, &Progress)>) -> Result<(), Problem> {
    let (header, own) = (image.header()?, image.client().addresses()?);
    fencing::take_free_lock(image).map_err(|error| match error {
        Error::Locked => Problem::new(Cause::Claimed, "another client of Ceph has its lock, as during a rollback; wait for that, or half a minute if it has died"),
        error => error.into(),
    })?;
    own.iter().try_for_each(|address| records::enlist(image, address, Stage::Holding))?;
    let outcome = with_lock(image, &header, wanted);
    image.unlock()?;
    own.iter().try_for_each(|address| records::unlist(image, address))?;
    outcome
}

fn with_lock(
    image: &Image,
    header: &Header,
    wanted: Option<(&str, &Progress)>,
) -> Result<(), Problem> {
    let mut record = Rollbacks::read(header)?;
    finish(image, header, &mut record)?;
    let Some((snapshot, progress)) = wanted else { return Ok(()) };

    record.enter(Phase::Asking, header)?;
    let is_free = check_unused(image, None, Among::Anybody)
        .and_then(|()| records::read(header)?.check_unclaimed())
        .and_then(|()| Ok(progress.confirm()?));
    if is_free.is_ok() {
        record.count += 1;
        record.enter(Phase::Decided(snapshot.into(), header.bytes()?), header)?;
    }
    finish(image, header, &mut record)?;
    is_free
}

fn finish(image: &Image, header: &Header, record: &mut Rollbacks) -> Result<(), Error> {
    if let Phase::Decided(snapshot, bytes) = &record.phase {
        image.roll_back(snapshot)?;
        if header.bytes()? < *bytes {
            image.grow(*bytes)?;
        }
        // Whatever it starts with now, its clients wrote that.
        records::unmark_plain(image)?;
    }
    if record.is_finished() { Ok(()) } else { record.enter(Phase::Done, header) }
}
