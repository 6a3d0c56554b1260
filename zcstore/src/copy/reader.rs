//! How `zcstore get` reads the volume.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::ops::Range;
use std::time::Duration;

use anyhow::Context;
use foldhash::quality::FixedState;
use zcstore_client::{Buffer, Completion, Disk, DiskQueue, Extent, Request};
use zcstore_os::disk::is_zero;

use super::{CHUNK_BYTES, DEPTH, progress};

/// Holes start and end at multiples of this.
const SECTOR: u64 = 512;

/// Reads the data in a range ahead of its use, and hands it over in order.
pub struct Reader<'a> {
    disk: &'a Disk,
    queue: DiskQueue,
    idle: Vec<Buffer>,
    /// What has not been asked for yet, and the extents that are known to cover its start.
    unread: Range<u64>,
    extents: VecDeque<Extent>,
    pieces: VecDeque<Piece>,
    /// Of what it has handed over.
    checksum: u64,
}

pub struct Piece {
    pub range: Range<u64>,
    is_in_flight: bool,
    /// A hole has none.
    buffer: Option<Buffer>,
}

impl Piece {
    /// Its bytes, unless it is a hole.
    pub fn data(&self) -> Option<&[u8]> {
        Some(&self.buffer.as_ref()?[..(self.range.end - self.range.start) as usize])
    }

    /// The sum over a range is the same however that is cut, and whichever of its zeros are holes.
    fn checksum(&self) -> u64 {
        let (start, data) = (self.range.start, self.data().unwrap_or_default());
        let (first, rest) = data.split_at(data.len().min((SECTOR - start % SECTOR) as usize));
        let sectors = [first].into_iter().chain(rest.chunks(SECTOR as usize)).zip(start / SECTOR..);
        (sectors.filter(|(bytes, _)| !is_zero(bytes)))
            .fold(0, |sum, sector| sum.wrapping_add(FixedState::default().hash_one(sector)))
    }
}

impl<'a> Reader<'a> {
    pub fn new(disk: &'a Disk, unread: Range<u64>) -> anyhow::Result<Self> {
        let (idle, queue) = (disk.lend(DEPTH + 1, CHUNK_BYTES)?, disk.open_queue(DEPTH)?);
        let (extents, pieces) = Default::default();
        Ok(Self { disk, queue, idle, unread, extents, pieces, checksum: 0 })
    }

    /// Whether `range`, all of which it has handed over, still has the same bytes.
    pub fn finds_again(&mut self, range: Range<u64>) -> anyhow::Result<bool> {
        let (first, bar) =
            (std::mem::take(&mut self.checksum), progress(Some(range.end - range.start)));
        self.unread = range;
        while let Some(piece) = self.next()? {
            bar.inc(piece.range.end - piece.range.start);
            self.take_back(piece);
        }
        bar.finish_and_clear();
        Ok(self.checksum == first)
    }

    pub fn take_back(&mut self, piece: Piece) {
        self.idle.extend(piece.buffer);
    }

    /// All pieces but one must have been given back.
    pub fn next(&mut self) -> anyhow::Result<Option<Piece>> {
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
                let piece = self.pieces.pop_front();
                self.checksum =
                    self.checksum.wrapping_add(piece.as_ref().map_or(0, Piece::checksum));
                return Ok(piece);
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
