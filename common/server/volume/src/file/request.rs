//! What a user has asked of a file or block device, and what can be told of it without opening it.

use std::fmt::Display;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use anyhow::Context;
use rustix::fs::Access;

use super::image_format::ForeignFormat;
use super::probe;

const BLOCK_SIZES: std::ops::RangeInclusive<u64> = 512..=64 << 10;

/// What a user has asked for.
#[derive(Clone, Debug, Default)]
pub struct FileRequest {
    /// A raw image or a block device.
    pub path: PathBuf,
    /// The size of the file if it has to be created, and else the least that it must have.
    pub capacity: Option<u64>,
    /// 4096 if that divides the capacity, else 512.
    pub block_size: Option<u64>,
    /// Whether to open it for reading only.
    pub read_only: bool,
    /// Whether to serve its bytes as they are, whatever they look like.
    pub is_raw: bool,
    /// Whether its data is meant to go when the machine restarts.
    pub is_volatile: bool,
}

/// A way in which a file is not what a [`FileRequest`] asks for, with the fix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UnfitFile(String);

impl FileRequest {
    /// Finds what is wrong whatever the storage holds. It touches no path.
    pub fn check_settings(&self) -> Result<(), UnfitFile> {
        match self.block_size {
            Some(size) if !size.is_power_of_two() || !BLOCK_SIZES.contains(&size) => {
                Err(self.unfit("a file's block size is a power of two from 512 to 65536"))
            }
            _ => Ok(()),
        }
    }

    /// Finds every mistake that can be found without locking or creating anything.
    pub fn check(&self) -> Result<(), UnfitFile> {
        self.size()?.map_or(Ok(()), |size| self.block_size_for(size).map(drop))
    }

    /// The same for a file that is being served, and so can be grown to its capacity.
    pub fn check_for_growth(&self) -> Result<(), UnfitFile> {
        let grown = self.size()?.map(|size| size.max(self.capacity.unwrap_or(0)));
        grown.map_or(Ok(()), |size| self.block_size_for(size).map(drop))
    }

    /// Whether this user could open or create it. Nothing is opened.
    pub fn check_access(&self) -> anyhow::Result<()> {
        let (path, access) = match (self.path.exists(), self.read_only) {
            (true, true) => (self.path.clone(), Access::READ_OK),
            (true, false) => (self.path.clone(), Access::READ_OK | Access::WRITE_OK),
            (false, _) => (self.path.with_file_name("."), Access::WRITE_OK),
        };
        let checked = rustix::fs::access(path, access).map_err(|error| explain(error.into()));
        checked.with_context(|| format!("cannot serve {}", self.path.display()))
    }

    pub(super) fn unfit(&self, why: impl Display) -> UnfitFile {
        UnfitFile(format!("{}: {why}", self.path.display()))
    }

    /// The size that a file has or will be created with. A device has to be opened to tell.
    fn size(&self) -> Result<Option<u64>, UnfitFile> {
        self.check_settings()?;
        let size = match fs::metadata(&self.path) {
            Ok(file) if file.is_file() => file.len(),
            Ok(file) if file.file_type().is_block_device() => return Ok(None),
            Ok(_) => return Err(self.unfit("it is neither a file nor a block device")),
            Err(error) if error.kind() == ErrorKind::NotFound => self.size_to_create()?,
            Err(error) => return Err(self.unfit(error)),
        };
        if !self.read_only && !self.is_volatile && probe::is_lost_at_reboot(&self.path) {
            return Err(self.unfit(
                "it is on tmpfs, so its data would be lost when the machine restarts; check that \
                 its disk is mounted. If that is meant, give --volatile, or `volatile = true`",
            ));
        }
        Ok(Some(size))
    }

    fn size_to_create(&self) -> Result<u64, UnfitFile> {
        const LOOK: &str = "check the path, and that its disk is mounted";
        let why = match (self.path.read_link(), self.capacity) {
            (Ok(target), _) => {
                format!(
                    "it is a symbolic link to {}, which does not exist; {LOOK}",
                    target.display()
                )
            }
            _ if probe::is_among_devices(&self.path) => {
                "there is no such device; check its name with `lsblk`".into()
            }
            _ if !self.path.with_file_name(".").exists() => {
                format!("its folder does not exist; {LOOK}")
            }
            (_, Some(capacity)) if !self.read_only => return Ok(capacity),
            _ => format!("it does not exist; {LOOK}"),
        };
        Err(self.unfit(why))
    }

    pub(super) fn block_size_for(&self, size: u64) -> Result<u32, UnfitFile> {
        let block_size =
            self.block_size.unwrap_or(if size.is_multiple_of(4096) { 4096 } else { 512 });
        let why = match self.capacity {
            Some(capacity) if capacity > size => format!(
                "it has {size} bytes, not the capacity of {capacity}, and is never resized when it \
                 is opened; lower the capacity, or grow the file with `truncate`"
            ),
            _ if size == 0 || !size.is_multiple_of(block_size) => {
                let whole = size.max(1).checked_next_multiple_of(block_size).unwrap_or(block_size);
                format!(
                    "{size} bytes are not a positive multiple of the block size, {block_size}; make \
                     it {whole}"
                )
            }
            _ => return Ok(block_size as u32),
        };
        // A container has the wrong size as a rule, and resizing it would not help.
        let file = fs::File::open(&self.path).ok().filter(|_| !self.is_raw);
        let format = file.as_ref().and_then(ForeignFormat::of_file);
        Err(self.unfit(format.map_or(why, ForeignFormat::refusal)))
    }
}

/// Adds the fix to an error of opening a file.
pub fn explain(error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            anyhow::anyhow!("{error}; let this user write it, or serve it --read-only")
        }
        _ => error.into(),
    }
}
