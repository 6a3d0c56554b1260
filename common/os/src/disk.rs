//! Blocking calls on a file or a block device that the standard library lacks.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;

use rustix::ioctl::{Opcode, Setter, ioctl, opcode};

use crate::Span;

/// Fills `span` from `offset`. The end of the file is an error.
pub fn read_span(file: &File, span: Span<'_>, offset: u64) -> io::Result<()> {
    // SAFETY: `repeat` passes a part of the span, which is mapped and may be written.
    repeat(span, offset, |start, bytes, at| unsafe {
        libc::pread(file.as_raw_fd(), start, bytes, at)
    })
}

/// Stores all of `span` at `offset`.
pub fn write_span(file: &File, span: Span<'_>, offset: u64) -> io::Result<()> {
    // SAFETY: `repeat` passes a part of the span, which is mapped.
    repeat(span, offset, |start, bytes, at| unsafe {
        libc::pwrite(file.as_raw_fd(), start, bytes, at)
    })
}

fn repeat(
    span: Span<'_>,
    offset: u64,
    call: impl Fn(*mut libc::c_void, usize, libc::off_t) -> isize,
) -> io::Result<()> {
    let mut done = 0;
    while done < span.bytes() {
        let at = (offset + done as u64) as libc::off_t;
        let moved = call(span.as_ptr().wrapping_add(done).cast(), span.bytes() - done, at);
        match usize::try_from(moved).map_err(|_| io::Error::last_os_error()) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            moved => done += moved?,
        }
    }
    Ok(())
}

/// Tells a block device that a range is unused.
pub fn discard_blocks(device: &File, offset: u64, bytes: u64) -> io::Result<()> {
    const BLKDISCARD: Opcode = opcode::none(0x12, 119);
    // SAFETY: this request only reads its argument, which is a start and a length.
    Ok(unsafe { ioctl(device, Setter::<BLKDISCARD, [u64; 2]>::new([offset, bytes])) }?)
}

/// Makes a write past `ulimit -f` fail, where it would kill the process.
pub fn survive_file_size_limit() {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}
