//! Blocking calls on a file or a block device that the standard library lacks.

mod tripwire;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::fs::{SeekFrom, StatFs, seek};
use rustix::io::Errno;
use rustix::ioctl::{Getter, Opcode, Setter, ioctl, opcode};

pub use self::tripwire::Tripwire;
use crate::Span;
use crate::vectored::with_vectors;

/// Fills `spans`, in order, from `offset`. The end of the file is an error.
pub fn read_spans<'a>(
    file: &File,
    spans: impl Iterator<Item = Span<'a>> + Clone,
    offset: u64,
) -> io::Result<()> {
    // SAFETY: `repeat` passes parts of the spans, which are mapped and may be written.
    repeat(spans, offset, |vectors, at| unsafe {
        libc::preadv(file.as_raw_fd(), vectors.as_ptr(), vectors.len() as _, at)
    })
}

/// Stores all of `spans`, in order, at `offset`.
pub fn write_spans<'a>(
    file: &File,
    spans: impl Iterator<Item = Span<'a>> + Clone,
    offset: u64,
) -> io::Result<()> {
    // SAFETY: `repeat` passes parts of the spans, which are mapped.
    repeat(spans, offset, |vectors, at| unsafe {
        libc::pwritev(file.as_raw_fd(), vectors.as_ptr(), vectors.len() as _, at)
    })
}

fn repeat<'a>(
    spans: impl Iterator<Item = Span<'a>> + Clone,
    offset: u64,
    call: impl Fn(&[libc::iovec], libc::off_t) -> isize,
) -> io::Result<()> {
    let (mut done, bytes) = (0, spans.clone().map(Span::bytes).sum());
    while done < bytes {
        let at = (offset + done as u64) as libc::off_t;
        match with_vectors(spans.clone(), done, |vectors| call(vectors, at)) {
            Ok(Some(0)) => return Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            moved => done += moved?.ok_or(ErrorKind::WouldBlock)?,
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

/// Whether a block device refuses writes. It can be opened for writing all the same.
pub fn is_write_protected(device: &File) -> bool {
    const BLKROGET: Opcode = opcode::none(0x12, 94);
    // SAFETY: this request stores one `int`.
    unsafe { ioctl(device, Getter::<BLKROGET, libc::c_int>::new()) }.is_ok_and(|flag| flag != 0)
}

/// Whether a file system keeps its files only in memory, as tmpfs and ramfs do.
pub fn is_in_memory(system: &StatFs) -> bool {
    const RAMFS_MAGIC: u32 = 0x8584_58F6;
    [libc::TMPFS_MAGIC as u32, RAMFS_MAGIC].contains(&(system.f_type as u32))
}

/// Whether the page cache is known to hold changes to a file's first `bytes` that have yet to reach
/// the disk. Linux can tell since 6.5.
pub fn has_dirty_pages(file: &File, bytes: u64) -> bool {
    const CACHESTAT: libc::c_long = 451;
    let (range, mut pages) = ([0, bytes], [0_u64; 5]);
    // A length of zero would mean the whole file.
    if bytes > 0 {
        // SAFETY: this call reads a start and a length, and stores five counts.
        unsafe { libc::syscall(CACHESTAT, file.as_raw_fd(), &range, &mut pages, 0) };
    }
    let [_cached, dirty, being_written, ..] = pages;
    dirty + being_written > 0
}

/// Has `copy` share the blocks of `original` in a range, which is a reflink. A length of zero means
/// the rest of the file.
pub fn clone_range(original: &File, copy: &File, offset: u64, bytes: u64) -> io::Result<()> {
    const FICLONERANGE: Opcode = opcode::write::<[u64; 4]>(0x94, 13);
    let range = [original.as_raw_fd() as u64, offset, bytes, offset];
    // SAFETY: this request only reads its argument, which is an open descriptor, a start in that
    // file, a length, and a start in the other.
    let clone = || unsafe { ioctl(copy, Setter::<FICLONERANGE, [u64; 4]>::new(range)) };
    Ok(rustix::io::retry_on_intr(clone)?)
}

/// Makes a write past `ulimit -f` fail, where it would kill the process.
pub fn survive_file_size_limit() {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// The first range of a file that holds data, at or after `offset`. A file system that does not know
/// of holes has only data, and so has a block device.
pub fn next_data(file: &File, offset: u64) -> io::Result<Option<Range<u64>>> {
    let found = seek(file, SeekFrom::Data(offset))
        .and_then(|start| Ok(start..seek(file, SeekFrom::Hole(start))?));
    match found {
        // An empty one has been punched out between the two calls.
        Ok(data) => Ok(Some(data.start..data.end.max(data.start + 1))),
        Err(Errno::NXIO) => Ok(None),
        Err(Errno::INVAL) => Ok(Some(offset..u64::MAX)),
        Err(error) => Err(error.into()),
    }
}

/// Whether a hole could stand for these bytes.
pub fn is_zero(bytes: &[u8]) -> bool {
    static ZEROS: [u8; 4096] = [0; 4096];
    bytes.chunks(ZEROS.len()).all(|it| *it == ZEROS[..it.len()])
}
