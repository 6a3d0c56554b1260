//! What is in a pool's folder. No link in it is ever followed.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use zcstore_protocol::control::pool::VolumeInfo;
use zcstore_protocol::control::{Cause, Name, VolumeId};

use super::FolderPool;
use crate::custody::{Problem, Records};
use crate::file::copy::data_of;
use crate::file::draft::read_label;
use crate::file::marks::Marks;
use crate::file::record_keeper::RecordKeeper;
use crate::file::{FileKey, InUse, UnfitFile, keep_out_others};
use crate::pool::are_same;
use crate::progress::Progress;

const SECTOR_BYTES: u64 = 512;

/// Anything else in the folder is left alone.
pub fn is_volume(file: &Metadata) -> bool {
    file.is_file() && file.len() > 0 && file.len().is_multiple_of(SECTOR_BYTES)
}

pub fn open(path: &Path, will_write: bool) -> io::Result<File> {
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32;
    File::options().read(true).write(will_write).custom_flags(flags).open(path)
}

impl FolderPool {
    pub(super) fn path_of(&self, name: &Name) -> PathBuf {
        self.request.path.join(name.within_pool())
    }

    /// In order.
    pub(super) fn names(&self) -> Result<Vec<String>, Problem> {
        self.check()?;
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.request.path)? {
            names.extend(entry?.file_name().into_string());
        }
        names.sort_unstable();
        Ok(names)
    }

    /// The file of a volume or a snapshot, unless nothing has the name.
    pub(super) fn find(&self, name: &Name, will_write: bool) -> Result<Option<File>, Problem> {
        self.check()?;
        match open_volume(&self.path_of(name), will_write) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Ok(None) => {
                let why = "the pool's folder has something else of that name: a link, a folder, or \
                           a file that is not a whole number of sectors";
                Err(Problem::new(Cause::NoSuchVolume, why))
            }
            found => Ok(found?),
        }
    }

    /// The same, locked so that nobody can begin to use it. It fails if anybody does, or has a claim.
    pub(super) fn seize(&self, name: &Name) -> Result<Option<File>, Problem> {
        let Some(file) = self.find(name, true)? else { return Ok(None) };
        let locked = keep_out_others(&file, true);
        self.records(&file)?.check_unclaimed()?;
        locked.map_err(|user| match user {
            InUse::Locked if name.snapshot().is_some() => Problem::new(
                Cause::Claimed,
                "it is being copied, or another target or program has it open",
            ),
            user => Problem::new(Cause::Claimed, user),
        })?;
        // Another target may have replaced it before we had the lock.
        if FileKey::of(&self.path_of(name).symlink_metadata()?) != FileKey::of(&file.metadata()?) {
            return Err(Problem::new(Cause::Claimed, "it has just been replaced; try again"));
        }
        Ok(Some(file))
    }

    fn records(&self, file: &File) -> io::Result<Records> {
        let places = self.places(file)?;
        Ok(RecordKeeper::open(file, Marks::read(places, file).volume, places).1)
    }

    pub(super) fn id_of(&self, name: &str) -> Option<VolumeId> {
        let file = open_volume(&self.request.path.join(name), false).ok()??;
        Some(Marks::read(self.places(&file).ok()?, &file).volume)
    }

    pub(super) fn describe_all(
        &self,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<VolumeInfo>, Problem> {
        let mut found = Vec::new();
        for name in self.names()?.into_iter().filter(|name| is_wanted(name)) {
            let path = self.request.path.join(&name);
            let Some(metadata) = path.symlink_metadata().ok().filter(is_volume) else { continue };
            // One that cannot be opened is still there.
            let info = self
                .describe(&path, &name)
                .unwrap_or(VolumeInfo { name: name.into(), ..VolumeInfo::default() });
            found.push(VolumeInfo {
                bytes: metadata.len(),
                used_bytes: Some(metadata.blocks() * 512),
                ..info
            });
        }
        Ok(found)
    }

    fn describe(&self, path: &Path, name: &str) -> io::Result<VolumeInfo> {
        let file = open(path, false)?;
        let claim = self.records(&file)?.claim_at_rest(false);
        Ok(VolumeInfo { claim, ..read_label(self.places(&file)?, &file).describe(name) })
    }
}

/// Even to open a device can have an effect, so it looks first.
fn open_volume(path: &Path, will_write: bool) -> io::Result<Option<File>> {
    if !is_volume(&path.symlink_metadata()?) {
        return Ok(None);
    }
    let file = open(path, will_write)?;
    Ok(is_volume(&file.metadata()?).then_some(file))
}

/// A pool has no setting for it.
pub fn explain_container(error: anyhow::Error) -> Problem {
    match error.downcast_ref::<UnfitFile>() {
        Some(_) => Problem::new(
            Cause::Unavailable,
            "its file is not a raw image; move it out of the pool, and import it with `zcstore volume create --from`",
        ),
        None => error.into(),
    }
}

pub fn have_same_bytes(files: [&File; 2], progress: &Progress) -> Result<bool, Problem> {
    if files[0].metadata()?.len() != files[1].metadata()?.len() {
        return Ok(false);
    }
    are_same([data_of(files[0])?, data_of(files[1])?].concat(), progress, |offset, bytes| {
        let mut buffers = [vec![0; bytes], vec![0; bytes]];
        for (file, buffer) in files.iter().zip(&mut buffers) {
            file.read_exact_at(buffer, offset)?;
        }
        Ok(buffers)
    })
}
