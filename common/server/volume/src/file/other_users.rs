//! The ways in which programs show that they are using a file.
//!
//! A target takes `flock`. QEMU holds a read lock on byte 100 + N of an image for each permission N
//! that it has, and on byte 200 + N for each that it denies to others. A loop device takes no lock.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use zcstore_os::byte_lock;

use super::FileKey;

const HAS_WRITE: u32 = 101;
const DENIES_WRITE: u32 = 201;
const DENIES_RESIZE: u32 = 203;

/// Who else is using a file, with the fix.
#[derive(Debug, thiserror::Error)]
pub enum InUse {
    /// Through `flock`.
    #[error("it is locked: in use by another target or program; stop that first")]
    Locked,
    /// Alone or with others.
    #[error("QEMU, or one of its tools, is writing it; stop that first")]
    QemuWrites,
    /// As it does the backing file of a running guest's image.
    #[error("QEMU, or one of its tools, is reading it, and lets nobody write; stop that first")]
    QemuReads,
    /// The loop device's path.
    #[error("it is attached to {0}; unmount that, and detach it with `losetup --detach`")]
    Attached(String),
    /// There is no telling.
    #[error("it cannot be locked: {0}")]
    Unknown(io::Error),
}

/// Fails if another program writes the file or, with `will_write`, reads it. Otherwise it keeps such
/// programs out for as long as `file`, which must be open for reading, stays open. QEMU can always
/// start to read. A block device gets no `flock`: open it with `O_EXCL`.
pub fn keep_out_others(file: &File, will_write: bool) -> Result<(), InUse> {
    let metadata = file.metadata().map_err(InUse::Unknown)?;
    // udev leaves a device that has a lock without its links.
    if metadata.is_file() {
        match if will_write { file.try_lock() } else { file.try_lock_shared() } {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(InUse::Locked),
            Err(TryLockError::Error(error)) => return Err(InUse::Unknown(error)),
        }
    }
    // Where there are no such locks, QEMU has none either.
    let _ = [DENIES_WRITE, DENIES_RESIZE].map(|byte| byte_lock::share(file, byte));
    let is_held = |byte| byte_lock::is_held(file, byte..byte + 1);
    if is_held(HAS_WRITE) {
        return Err(InUse::QemuWrites);
    } else if will_write && is_held(DENIES_WRITE) {
        return Err(InUse::QemuReads);
    }
    attached_loop(&metadata, will_write).map_or(Ok(()), |device| Err(InUse::Attached(device)))
}

/// Undoes [`keep_out_others`] without closing the file.
pub fn let_in_others(file: &File) {
    let _ = [DENIES_WRITE, DENIES_RESIZE].map(|byte| byte_lock::release(file, byte));
    let _ = file.unlock();
}

/// A loop device that can write the file or, `with_readers`, read it.
fn attached_loop(file: &Metadata, with_readers: bool) -> Option<String> {
    let uses_file = |device: &fs::DirEntry| {
        let read = |name| fs::read(device.path().join(name)).unwrap_or_default();
        let backing =
            Path::new(OsStr::from_bytes(read("loop/backing_file").trim_ascii_end())).metadata();
        backing.is_ok_and(|backing| FileKey::of(&backing) == FileKey::of(file))
            && (with_readers || read("ro") != b"1\n")
    };
    let device = fs::read_dir("/sys/block").ok()?.flatten().find(uses_file)?;
    Some(format!("/dev/{}", device.file_name().display()))
}
