//! Creating, checking and locking a state file.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, fstatfs};
use zcstore_os::disk::is_in_memory;
use zcstore_os::{Doing, Memory, UserId, outwait_predecessor};
use zcstore_protocol::control::Cause;
use zerocopy::IntoBytes;

use super::layout::{self, FILE_BYTES, FIRST_VERSION, MAGIC, VERSION, VERSION_WORD};
use crate::Error;

pub fn failure(path: &Path, error: &io::Error) -> Error {
    let cause = match error.kind() {
        ErrorKind::InvalidData => Cause::Invalid,
        ErrorKind::ResourceBusy => Cause::Claimed,
        ErrorKind::PermissionDenied => Cause::Denied,
        _ => Cause::System,
    };
    let reason = format!("cannot keep the disk's state in {}: {error}", path.display());
    Error::State { reason, cause }
}

#[derive(Debug)]
pub struct LockedFile {
    pub file: File,
    pub path: PathBuf,
    pub is_persistent: bool,
}

impl LockedFile {
    /// Returns its mapping too.
    pub fn open(path: &Path) -> io::Result<(Self, Memory)> {
        outwait_predecessor(|| open(path))
    }

    /// Whether its last owner's mapping stopped being the file.
    pub fn is_stale(&self) -> bool {
        let mode = self.file.metadata().map(|found| Mode::from_raw_mode(found.mode()));
        mode.map_or(true, |mode| mode.contains(Mode::SVTX))
    }

    /// This also takes away the mark of a stale file.
    pub fn make_private(&self) -> io::Result<()> {
        self.file.set_permissions(Permissions::from_mode(0o600))
    }

    /// Syncs its name and its contents, which are first replaced if there is a newer `copy`.
    pub fn sync(&self, copy: Option<&[u64]>) -> io::Result<()> {
        copy.map_or(Ok(()), |words| write(&self.file, words.as_bytes()))?;
        let Some(folder) = self.path.parent().filter(|_| self.is_persistent) else { return Ok(()) };
        self.file.sync_all()?;
        File::open(folder)?.sync_all()
    }

    pub fn remove(&self) {
        // The name may have been given to a successor's file.
        if self.has_its_name()
            && let Err(error) = fs::remove_file(&self.path)
        {
            log::warn!("cannot remove {}: {error}", self.path.display());
        }
    }

    fn has_its_name(&self) -> bool {
        let inode = |found: fs::Metadata| (found.dev(), found.ino());
        let named = self.path.symlink_metadata().map(inode);
        named.is_ok_and(|named| self.file.metadata().is_ok_and(|found| inode(found) == named))
    }
}

fn open(path: &Path) -> io::Result<(LockedFile, Memory)> {
    // Merely opening a device or a pipe can have effects.
    let is_new = match path.symlink_metadata() {
        Ok(metadata) if metadata.is_file() => false,
        Ok(_) => return Err(unfit("it is not a regular file; choose another path")),
        Err(error) if error.kind() == ErrorKind::NotFound => true,
        Err(error) => return Err(error),
    };
    // Whoever reads the client id can use the claim.
    let file = File::options().read(true).write(true).create(is_new).mode(0o600).open(path)?;
    let is_persistent = !is_in_memory(&fstatfs(&file)?);
    let locked = LockedFile { file, path: std::path::absolute(path)?, is_persistent };
    let file = &locked.file;
    // A lock on some other file, however brief, could turn its rightful user away.
    check(file)?;
    match file.try_lock() {
        Ok(()) if locked.has_its_name() => {}
        Err(TryLockError::Error(error)) => return Err(error),
        _ => {
            let reason = "another process has it locked; stop that, or choose another path";
            return Err(io::Error::new(ErrorKind::ResourceBusy, reason));
        }
    }
    if file.metadata()?.len() == 0 {
        fill(&locked).inspect_err(|_| _ = file.set_len(0))?;
    }
    check(file)?;
    unshare(file)?;
    let words = Memory::of_locked_file(file, FILE_BYTES)?;
    Ok((locked, words))
}

/// Every byte is written, so that a full disk fails here and not in a store to the mapping.
fn fill(locked: &LockedFile) -> io::Result<()> {
    locked.make_private()?;
    write(&locked.file, &layout::empty_file())?;
    locked.file.sync_data()
}

fn write(file: &File, bytes: &[u8]) -> io::Result<()> {
    file.write_all_at(bytes, 0).doing("write it")
}

/// A block that a copy of the file shares needs new room at its next change.
fn unshare(file: &File) -> io::Result<()> {
    let mut bytes = [0; FILE_BYTES];
    file.read_exact_at(&mut bytes, 0)?;
    write(file, &bytes)
}

/// Accepts an empty file, or a whole state file of a known version.
fn check(mut file: &File) -> io::Result<()> {
    let metadata = file.metadata()?;
    let mut header = Vec::new();
    io::Seek::rewind(&mut file)?;
    file.take(8 * (VERSION_WORD as u64 + 1)).read_to_end(&mut header)?;
    let version = header.strip_prefix(&MAGIC).map(|found| found.try_into().map(u64::from_le_bytes));
    match version {
        None if !header.is_empty() => {
            Err(unfit("it is not a state file; choose another path, or remove it if it was one"))
        }
        _ if metadata.uid() != UserId::ours().0 => {
            Err(unfit("it belongs to another user; choose another path"))
        }
        Some(Ok(version)) if !(FIRST_VERSION..=VERSION).contains(&version) => Err(unfit(format!(
            "its format has version {version}, and this release reads up to {VERSION}; use the \
             release that wrote it, or remove it to start afresh"
        ))),
        Some(_) if metadata.len() != FILE_BYTES as u64 => Err(unfit(format!(
            "it has {} bytes and not {FILE_BYTES}; remove it to start afresh",
            metadata.len()
        ))),
        _ => Ok(()),
    }
}

pub fn unfit(why: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why.into())
}
