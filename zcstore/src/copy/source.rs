//! What `zcstore put` reads.

use std::fs::{File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::ensure;
use zcstore_os::disk;
use zcstore_volume::{QemuUse, loop_device, qemu_use};

use super::destination::claim_device;

pub struct Source {
    file: File,
    /// How much is left of it when it is opened, if that can be known.
    pub length: Option<u64>,
    /// How much can be read before the next look for a hole. Only a regular file has any.
    data_left: u64,
}

/// The next bytes of a source.
pub enum Chunk {
    /// This many are in the buffer. There are none only at the end.
    Data(usize),
    Hole(u64),
}

impl Source {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let mut file = match path == "-" {
            true => io::stdin().as_fd().try_clone_to_owned()?.into(),
            false => File::open(path)?,
        };
        let metadata = file.metadata()?;
        ensure!(!metadata.is_dir(), "it is a folder");
        // Files under /proc have data and a size of zero.
        if !(metadata.is_file() && metadata.len() > 0 || metadata.file_type().is_block_device()) {
            return Ok(Self { file, length: None, data_left: u64::MAX });
        }
        let (start, end) = (file.stream_position()?, file.seek(SeekFrom::End(0))?);
        file.seek(SeekFrom::Start(start))?;
        Ok(Self {
            file,
            length: Some(end.saturating_sub(start)),
            data_left: if metadata.is_file() { 0 } else { u64::MAX },
        })
    }

    pub fn warn_of_users(&self, path: &Path) {
        let Ok(metadata) = self.file.metadata() else { return };
        let is_in_use = match self.length {
            None => false,
            Some(_) if !metadata.is_file() => {
                claim_device(&self.file).is_err_and(|it| it.kind() == io::ErrorKind::ResourceBusy)
            }
            Some(_) => {
                let is_locked = matches!(
                    self.file
                        .try_lock_shared()
                        .and_then(|()| self.file.unlock().map_err(TryLockError::Error)),
                    Err(TryLockError::WouldBlock)
                );
                is_locked
                    || qemu_use(&self.file) != QemuUse::NoWriter
                    || loop_device(&metadata).is_some()
            }
        };
        if is_in_use {
            log::warn!(
                "{} is mounted or in use, so this copy can mix old and new data",
                path.display()
            );
        }
    }

    /// Every chunk but the last is a multiple of `unit`, if the buffer's length is.
    pub fn read(&mut self, buffer: &mut [u8], unit: u64) -> io::Result<Chunk> {
        if self.data_left == 0 {
            let position = self.file.stream_position()?;
            let end = self.file.metadata()?.len().max(position);
            // The read that follows the last hole finds the end of the file.
            let data = disk::next_data(&self.file, position)?.unwrap_or(end..u64::MAX);
            let hole = (data.start - position) / unit * unit;
            self.file.seek(SeekFrom::Start(position + hole))?;
            self.data_left = (data.end - position - hole).div_ceil(unit).saturating_mul(unit);
            if hole > 0 {
                return Ok(Chunk::Hole(hole));
            }
        }
        let wanted = self.data_left.min(buffer.len() as u64) as usize;
        let mut filled = 0;
        while filled < wanted {
            match self.file.read(&mut buffer[filled..wanted]) {
                Ok(0) => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                count => filled += count?,
            }
        }
        self.data_left -= filled as u64;
        Ok(Chunk::Data(filled))
    }
}
