//! Sources whose bytes are stored as they are.

use std::fs::File;
use std::io::{self, Chain, Cursor, Read, Seek, SeekFrom};

use zcstore_os::disk;
use zcstore_volume::ForeignFormat;

use super::{Chunk, Content, refusal_of};

/// How many of a stream's first bytes, and of its last, tell its format.
const SECTOR: usize = 512;

/// A regular file or a block device.
pub struct RawFile {
    file: File,
    /// How much can be read before the next look for a hole.
    data_left: u64,
}

impl RawFile {
    pub fn new(file: File, can_have_holes: bool) -> Self {
        Self { file, data_left: if can_have_holes { 0 } else { u64::MAX } }
    }
}

impl Content for RawFile {
    fn read(&mut self, buffer: &mut [u8], unit: u64) -> anyhow::Result<Chunk> {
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
        let filled = fill(&mut self.file, &mut buffer[..wanted])?;
        self.data_left -= filled as u64;
        Ok(Chunk::Data(filled))
    }
}

/// What can be read only once, such as a pipe.
pub struct RawStream {
    /// The bytes that were read to tell its format, and the rest.
    input: Chain<Cursor<Vec<u8>>, File>,
    /// The last bytes so far, unless any format will do.
    tail: Option<Vec<u8>>,
}

impl RawStream {
    /// Waits for its first bytes. If it has no more, it returns its length too.
    pub fn open(file: File, refuses_containers: bool) -> anyhow::Result<(Self, Option<u64>)> {
        let mut head = Vec::new();
        let length = (&file).take(SECTOR as u64).read_to_end(&mut head)?;
        if refuses_containers {
            refuse_container(&head, &[])?;
        }
        let (input, tail) = (Cursor::new(head).chain(file), refuses_containers.then(Vec::new));
        Ok((Self { input, tail }, (length < SECTOR).then_some(length as u64)))
    }
}

impl Content for RawStream {
    fn read(&mut self, buffer: &mut [u8], _unit: u64) -> anyhow::Result<Chunk> {
        let filled = fill(&mut self.input, buffer)?;
        if let Some(tail) = &mut self.tail {
            tail.extend(&buffer[filled.saturating_sub(SECTOR)..filled]);
            tail.drain(..tail.len().saturating_sub(SECTOR));
            if filled < buffer.len() {
                refuse_container(&[], tail)?;
            }
        }
        Ok(Chunk::Data(filled))
    }
}

fn refuse_container(head: &[u8], tail: &[u8]) -> anyhow::Result<()> {
    ForeignFormat::detect(head, tail).map_or(Ok(()), |format| Err(refusal_of(format)))
}

/// Returns how many bytes it has read, which is less than all only at the end.
fn fill(input: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match input.read(&mut buffer[filled..]) {
            Ok(0) => break,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            count => filled += count?,
        }
    }
    Ok(filled)
}
