//! Read locks on single bytes of a file. Each belongs to one open file, and not to a process.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;

use nix::fcntl::{FcntlArg, fcntl};

/// Locks a byte, which others may lock too.
pub fn share(file: &impl AsFd, byte: u32) -> io::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&lock(libc::F_RDLCK, byte..byte.saturating_add(1))))?;
    Ok(())
}

/// Undoes [`share`].
pub fn release(file: &impl AsFd, byte: u32) -> io::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&lock(libc::F_UNLCK, byte..byte.saturating_add(1))))?;
    Ok(())
}

/// Whether any of these bytes is locked through another open file.
pub fn is_held(file: &impl AsFd, bytes: Range<u32>) -> bool {
    let mut wanted = lock(libc::F_WRLCK, bytes);
    // Where locks cannot be asked for, none can have been taken.
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut wanted)).is_ok()
        && i32::from(wanted.l_type) != libc::F_UNLCK
}

fn lock(kind: i32, bytes: Range<u32>) -> libc::flock {
    libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: bytes.start.into(),
        l_len: bytes.len() as _,
        l_pid: 0,
    }
}
