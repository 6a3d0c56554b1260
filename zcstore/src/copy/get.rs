//! `zcstore get`.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use zcstore_cli::units;
use zcstore_client::{Access, Buffer, Completion, Disk, DiskQueue, Extent, Request};
use zcstore_client_flags::blame_flags;

use super::destination::Destination;
use super::stillness::Stillness;
use super::{CHUNK_BYTES, DEPTH, check_range, close, progress};
use crate::connect::DiskFlags;

const EXAMPLES: &str = "\
Examples:
  # Copy the whole volume to a raw image
  zcstore get backup.img

  # Checksum the first 10 MiB of the volume db
  zcstore get - --volume db --length 10M | sha256sum";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// The file or block device to write, or '-' for standard output; an existing file is replaced
    file: PathBuf,

    /// The byte offset in the volume at which to start reading, such as 4096 or 1G
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = units::size)]
    offset: u64,

    /// How many bytes to copy (default: from --offset to the end of the volume)
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    length: Option<u64>,

    /// Copy the volume even if it has a writer, although the copy can then mix old and new data
    #[arg(long)]
    allow_mixed: bool,

    /// Overwrite an existing file instead of replacing it, so that a failure loses its old data
    #[arg(long)]
    in_place: bool,

    #[command(flatten)]
    disk: DiskFlags,
}

pub fn run(
    Flags { file: path, offset, length, allow_mixed, in_place, disk }: &Flags,
) -> anyhow::Result<()> {
    let options = disk.start(Access::ReadOnly);
    let mut stillness = (!allow_mixed).then(|| Stillness::begin(&options)).transpose()?;
    let disk = Disk::open(&options).map_err(blame_flags)?;
    if let Some(stillness) = &stillness {
        stillness.confirm(&disk)?;
    }
    let capacity = disk.geometry().capacity;
    let length = length.unwrap_or(capacity.saturating_sub(*offset));
    check_range(*offset, length, capacity)?;
    let mut reader = Reader::new(&disk, *offset..offset + length)?;
    let unwritable = || format!("cannot write {}", path.display());
    let mut destination = Destination::open(path, length, *in_place).with_context(unwritable)?;

    let bar = progress(Some(length));
    while let Some(Piece { range, buffer, .. }) = reader.next()? {
        match &mut stillness {
            // The last piece waits for the verdict, so that a spoilt copy in a pipe is short.
            Some(stillness) if range.end == offset + length => stillness.end(&disk)?,
            Some(stillness) => stillness.check_now_and_then(&disk)?,
            None => {}
        }
        let bytes = range.end - range.start;
        match &buffer {
            Some(buffer) => destination.write(&buffer[..bytes as usize]),
            None => destination.write_zeros(bytes),
        }
        .with_context(unwritable)?;
        reader.idle.extend(buffer);
        bar.inc(bytes);
    }
    destination.finish().with_context(unwritable)?;
    bar.finish_and_clear();
    drop(reader);
    close(disk);
    Ok(())
}

/// Reads the data in a range ahead of its use, and hands it over in order.
struct Reader<'a> {
    disk: &'a Disk,
    queue: DiskQueue,
    idle: Vec<Buffer>,
    /// What has not been asked for yet, and the extents that are known to cover its start.
    unread: Range<u64>,
    extents: VecDeque<Extent>,
    pieces: VecDeque<Piece>,
}

struct Piece {
    range: Range<u64>,
    is_in_flight: bool,
    /// A hole has none.
    buffer: Option<Buffer>,
}

impl<'a> Reader<'a> {
    fn new(disk: &'a Disk, unread: Range<u64>) -> anyhow::Result<Self> {
        let (idle, queue) = (disk.lend(DEPTH, CHUNK_BYTES)?, disk.open_queue(DEPTH)?);
        Ok(Self { disk, queue, idle, unread, extents: VecDeque::new(), pieces: VecDeque::new() })
    }

    /// Its buffer must be put back among the idle ones.
    fn next(&mut self) -> anyhow::Result<Option<Piece>> {
        while !self.unread.is_empty() && self.pieces.len() < DEPTH {
            let start = self.unread.start;
            self.ask_for_next().with_context(|| unreadable(start))?;
        }
        let mut completions = Vec::new();
        self.queue.poll(&mut completions);
        loop {
            for Completion { user_data: start, result, buffer, .. } in completions.drain(..) {
                result.with_context(|| unreadable(start))?;
                let piece = self
                    .pieces
                    .iter_mut()
                    .find(|piece| piece.range.start == start)
                    .expect("a read has its piece");
                (piece.is_in_flight, piece.buffer) =
                    (false, Some(buffer.context("there is no memory left for a buffer")?));
            }
            if self.pieces.front().is_none_or(|piece| !piece.is_in_flight) {
                return Ok(self.pieces.pop_front());
            }
            self.queue.wait(&mut completions, Duration::MAX);
        }
    }

    fn ask_for_next(&mut self) -> anyhow::Result<()> {
        let start = self.unread.start;
        if self.extents.is_empty() {
            self.extents = self.disk.extents(start, self.unread.end - start)?.into();
        }
        let Extent { offset, length, is_hole, .. } = self.extents[0];
        let mut end = offset + length;
        if !is_hole {
            // Chunks end on boundaries, so that only the ends of a run can have part of a block.
            end = end.min((start + 1).next_multiple_of(CHUNK_BYTES as u64));
            let buffer = self.idle.pop().expect("there is one for each piece");
            self.queue.submit(
                Request::read(start, buffer).length((end - start) as usize).user_data(start),
            )?;
        }
        self.extents.pop_front_if(|_| end == offset + length);
        self.pieces.push_back(Piece { range: start..end, is_in_flight: !is_hole, buffer: None });
        self.unread.start = end;
        Ok(())
    }
}

fn unreadable(offset: u64) -> String {
    format!("cannot read at offset {offset}")
}
