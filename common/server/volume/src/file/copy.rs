//! Gives one file another's bytes: by reflink where the file system can, and otherwise by copying what
//! is not zero. Either way, the time follows the data and not the size.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{Advice, fadvise, fstatvfs};
use rustix::io::Errno;
use zcstore_os::disk;

use crate::progress::Progress;

/// What direct I/O may need of a buffer, and the smallest hole that saves anything.
const PAGE: usize = 4096;
const BUFFER_BYTES: u64 = 1 << 20;
const STEP_BYTES: u64 = 64 << 20;

/// `copy` must have a hole in the range. `original` may be open for direct I/O.
pub fn copy_range(original: &File, copy: &File, range: Range<u64>) -> io::Result<()> {
    // ZFS and Btrfs refuse some ranges that they could take at another time, or from another file.
    if disk::clone_range(original, copy, range.start, range.end - range.start).is_ok() {
        return Ok(());
    }
    let mut room = vec![0; BUFFER_BYTES.min(range.end - range.start) as usize + PAGE];
    let aligned = room.as_ptr().align_offset(PAGE);
    for offset in range.clone().step_by(BUFFER_BYTES as usize) {
        let buffer = &mut room[aligned..][..BUFFER_BYTES.min(range.end - offset) as usize];
        original.read_exact_at(buffer, offset)?;
        let (holes, mut at) = (Vec::from_iter(buffer.chunks(PAGE).map(disk::is_zero)), 0);
        for run in holes.chunk_by(PartialEq::eq) {
            let end = buffer.len().min(at + run.len() * PAGE);
            if !run[0] {
                copy.write_all_at(&buffer[at..end], offset + at as u64)?;
            }
            at = end;
        }
        // This starts the write-back, so that the sync at the end has little left to wait for.
        let _ = fadvise(copy, offset, NonZeroU64::new(buffer.len() as u64), Advice::DontNeed);
    }
    Ok(())
}

/// For a file that does not change, and an empty `copy` that is at least as large.
pub fn copy_all(original: &File, copy: &File, progress: &Progress) -> io::Result<()> {
    if disk::clone_range(original, copy, 0, 0).is_ok() {
        return Ok(());
    }
    check_room(original, copy)?;
    let data = data_of(original)?;
    let (mut done, total) = (0, data.iter().map(|range| range.end - range.start).sum());
    for range in data {
        for start in range.clone().step_by(STEP_BYTES as usize) {
            progress.set(done, total)?;
            let end = range.end.min(start + STEP_BYTES);
            copy_range(original, copy, start..end)?;
            done += end - start;
        }
    }
    Ok(())
}

/// Every range of a file that is not a hole.
pub fn data_of(file: &File) -> io::Result<Vec<Range<u64>>> {
    let (bytes, mut found) = (file.metadata()?.len(), Vec::<Range<u64>>::new());
    while let Some(data) = disk::next_data(file, found.last().map_or(0, |last| last.end))?
        && data.start < bytes
    {
        found.push(data.start..data.end.min(bytes));
    }
    Ok(found)
}

/// A copy that filled the disk would fail the writes of every volume on it.
pub fn check_room(original: &File, copy: &File) -> io::Result<()> {
    let metadata = original.metadata()?;
    // This range is empty, since it starts at the end of the file.
    let refusal = disk::clone_range(original, copy, metadata.len(), 0).err();
    let must_copy = matches!(
        refusal.as_ref().and_then(Errno::from_io_error),
        Some(Errno::OPNOTSUPP | Errno::NOTTY | Errno::NOSYS | Errno::XDEV)
    );
    let (needed, space) = (metadata.blocks() * 512, fstatvfs(copy)?);
    let free = space.f_bavail.saturating_mul(space.f_frsize);
    if must_copy && needed > free {
        let why =
            format!("without reflinks, a copy needs {needed} bytes, and only {free} are free");
        return Err(io::Error::new(ErrorKind::StorageFull, why));
    }
    Ok(())
}
