//! Draws a client's requests, and checks what its reads return.

use std::ops::Range;

use zcstore_client::Request;
use zcstore_protocol::Operation;

use super::contents::{Data, RequestId, SECTOR_BYTES, SECTORS, SECTORS_PER_BLOCK};
use super::model::{Model, QueueId};
use crate::idle_buffer::IdleBuffer;
use crate::volume::MAX_TRANSFER;

/// More than the volume takes at once, so that a Disk has to split some reads and writes.
pub const BUFFER_BYTES: usize = 2 * MAX_TRANSFER;

/// A request that is in flight.
pub struct Submitted {
    pub id: RequestId,
    pub operation: Operation,
    pub sectors: Range<usize>,
    /// For a read: how long each sector's history was at its submission.
    history_lengths: Vec<usize>,
}

impl Submitted {
    /// Draws a request, and enters it in the model.
    pub fn draw(
        model: &mut Model,
        queue: QueueId,
        buffers: &mut Vec<IdleBuffer>,
    ) -> (Self, Request) {
        let (id, operation) = (model.next_request(), draw_operation());
        let sectors = draw_sectors(operation);
        let (offset, bytes) = ((sectors.start * SECTOR_BYTES) as u64, sectors.len() * SECTOR_BYTES);
        let mut take_buffer = || buffers.swap_remove(fastrand::usize(..buffers.len())).check();
        let (mut changed, mut history_lengths) = (sectors.clone(), Vec::new());
        let (request, data) = match operation {
            Operation::Read => {
                history_lengths.extend(sectors.clone().map(|it| model.history(it).len()));
                (Request::read(offset, take_buffer()).length(bytes), None)
            }
            Operation::Write => {
                let mut buffer = take_buffer();
                for (sector, bytes) in sectors.clone().zip(buffer.chunks_mut(SECTOR_BYTES)) {
                    bytes.copy_from_slice(&Data::Write(id).encode(sector));
                }
                (Request::write(offset, buffer).length(bytes), Some(Data::Write(id)))
            }
            Operation::WriteZeroes => (Request::write_zeroes(offset, bytes), Some(Data::Zeros)),
            Operation::Discard => {
                changed = whole_blocks(&sectors);
                (Request::discard(offset, bytes), Some(Data::Zeros))
            }
            Operation::Flush => (Request::flush(), None),
        };
        model.submit(queue, changed, data);
        (Self { id, operation, sectors, history_lengths }, request.user_data(id))
    }

    /// A read sees what each sector held at some time while it was in flight.
    pub fn check_read(&self, model: &Model, buffer: &[u8]) {
        let sectors = self.sectors.clone().zip(&self.history_lengths);
        for ((sector, length), bytes) in sectors.zip(buffer.chunks(SECTOR_BYTES)) {
            let data = Data::decode(sector, bytes);
            let has_held = model.history(sector)[length - 1..].contains(&data);
            assert!(has_held, "read {} found {data:?} in sector {sector}", self.id);
        }
    }

    /// The blocks that it has to read, change and write back.
    pub fn partial_blocks(&self) -> impl Iterator<Item = usize> {
        let is_patch = matches!(self.operation, Operation::Write | Operation::WriteZeroes);
        let ends = [self.sectors.start, self.sectors.end].into_iter();
        ends.filter(move |it| is_patch && it % SECTORS_PER_BLOCK != 0)
            .map(|it| it / SECTORS_PER_BLOCK)
    }
}

fn draw_operation() -> Operation {
    match fastrand::u8(..16) {
        0 => Operation::Flush,
        1 => Operation::Discard,
        2 => Operation::WriteZeroes,
        3..=6 => Operation::Read,
        _ => Operation::Write,
    }
}

fn draw_sectors(operation: Operation) -> Range<usize> {
    let most = match operation {
        Operation::Flush => return 0..0,
        Operation::Discard | Operation::WriteZeroes => SECTORS,
        Operation::Read | Operation::Write => BUFFER_BYTES / SECTOR_BYTES,
    };
    let unit = if fastrand::bool() { SECTORS_PER_BLOCK } else { 1 };
    let count = fastrand::usize(1..=most / unit);
    let first = fastrand::usize(..=SECTORS / unit - count);
    first * unit..(first + count) * unit
}

fn whole_blocks(sectors: &Range<usize>) -> Range<usize> {
    let start = sectors.start.next_multiple_of(SECTORS_PER_BLOCK);
    start..start.max(sectors.end - sectors.end % SECTORS_PER_BLOCK)
}
