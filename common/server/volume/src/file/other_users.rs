//! The ways in which programs show that they are using a file, besides `flock`.
//!
//! QEMU holds a read lock on byte 100 + N of an image for each permission N that it has, and on byte
//! 200 + N for each that it denies to others.

use std::fs::{self, File, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use zcstore_os::byte_lock;

use super::FileKey;

const HAS_WRITE: u32 = 101;
const DENIES_WRITE: u32 = 201;
const DENIES_RESIZE: u32 = 203;

/// What QEMU, or one of its tools, is doing with a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QemuUse {
    /// It has not got it open for writing.
    NoWriter,
    /// It writes, and has been told that others may.
    SharedWriter,
    /// It writes, and counts on being alone.
    OnlyWriter,
}

/// Keeps QEMU from writing a file for as long as `file` is open, and says whether it already is. QEMU
/// can still read it.
pub fn exclude_qemu(file: &File) -> QemuUse {
    // Where there are no such locks, QEMU has none either.
    let _ = [DENIES_WRITE, DENIES_RESIZE].map(|byte| byte_lock::share(file, byte));
    qemu_use(file)
}

/// The same without keeping anybody out.
pub fn qemu_use(file: &File) -> QemuUse {
    match [HAS_WRITE, DENIES_WRITE].map(|byte| byte_lock::is_held(file, byte..byte + 1)) {
        [false, _] => QemuUse::NoWriter,
        [true, false] => QemuUse::SharedWriter,
        [true, true] => QemuUse::OnlyWriter,
    }
}

/// The loop device that a file is attached to, if any.
pub fn loop_device(file: &Metadata) -> Option<String> {
    let has_file = |device: &fs::DirEntry| {
        let name = fs::read(device.path().join("loop/backing_file")).unwrap_or_default();
        let backing = Path::new(std::ffi::OsStr::from_bytes(name.trim_ascii_end())).metadata();
        backing.is_ok_and(|it| FileKey::of(&it) == FileKey::of(file))
    };
    let loops = fs::read_dir("/sys/block")
        .ok()?
        .flatten()
        .filter(|it| it.file_name().as_bytes().starts_with(b"loop"));
    loops.into_iter().find(has_file).map(|it| format!("/dev/{}", it.file_name().display()))
}
