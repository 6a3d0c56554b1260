//! Keeps other programs away from the file or block device that a copy reads or writes.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};

use anyhow::bail;
use rustix::fs::OFlags;
use zcstore_volume::{InUse, keep_out_others};

/// It lasts until it is dropped.
pub struct Reservation {
    _locked: File,
}

impl Reservation {
    /// Fails if anything may be writing the file.
    pub fn to_read(file: &File) -> anyhow::Result<Self> {
        Self::new(file, false)
    }

    /// Fails if anything is using it.
    pub fn to_write(file: &File) -> anyhow::Result<Self> {
        Self::new(file, true)
    }

    fn new(file: &File, will_write: bool) -> anyhow::Result<Self> {
        let is_device = file.metadata()?.file_type().is_block_device();
        // Locks belong to the open file, which a shell may share and keep. On NFS, an exclusive one
        // needs a file that is open for writing.
        let reopened = File::options()
            .read(true)
            .write(will_write)
            .custom_flags(if is_device { OFlags::EXCL.bits() as i32 } else { 0 })
            .open(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let locked = match reopened {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                bail!("it is mounted, or in use by a target or another program; stop that first")
            }
            reopened => reopened.or_else(|_| file.try_clone())?,
        };
        match keep_out_others(&locked, will_write) {
            // No target serves a file that cannot be locked.
            Ok(()) | Err(InUse::Unknown(_)) => Ok(Self { _locked: locked }),
            Err(user) => Err(user.into()),
        }
    }
}
