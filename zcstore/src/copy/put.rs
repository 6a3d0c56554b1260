//! `zcstore put`.

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::Args;
use zcstore_cli::{Usage, units};
use zcstore_client::{Access, Buffer, Completion, Disk, DiskQueue, Request};
use zcstore_client_flags::blame_flags;
use zcstore_os::disk::is_zero;
use zcstore_volume::foreign_format;

use super::source::{Chunk, Source};
use super::{CHUNK_BYTES, DEPTH, check_range, close, progress};
use crate::connect::DiskFlags;

/// Zeros are gathered up to this many, so that a failure shows before the end of a long pipe.
const MAX_ZEROS: u64 = 1 << 30;

const EXAMPLES: &str = "\
Examples:
  # Copy a raw image to the start of the volume
  zcstore put image.raw

  # Unpack an image into the volume db, starting 1 GiB in
  zcat image.raw.gz | zcstore put - --volume db --offset 1G";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// The file to copy into the volume, or '-' for standard input
    file: PathBuf,

    /// The byte offset in the volume at which to start writing, such as 4096 or 1G
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = units::size)]
    offset: u64,

    /// Do not claim the volume, so that the copy can run beside exports that have --shared too
    ///
    /// The copy must then start and end on boundaries of the volume's blocks.
    #[arg(long)]
    shared: bool,

    /// Disconnect any client that is writing the volume, and claim the volume for the copy
    #[arg(long, conflicts_with = "shared")]
    take_over: bool,

    #[command(flatten)]
    disk: DiskFlags,
}

pub fn run(Flags { file: path, offset, shared, take_over, disk }: &Flags) -> anyhow::Result<()> {
    let unreadable = || format!("cannot read {}", path.display());
    let mut source = Source::open(path).with_context(unreadable)?;
    let length = source.length;
    let mut options = disk.start(if *shared { Access::ReadWrite } else { Access::Exclusive });
    options.take_over = *take_over;
    if let Some(length) = length.filter(|_| *take_over) {
        // A copy that will be refused must not cost the present writer its volume.
        let mut reader = options.clone();
        (reader.connection.access, reader.take_over) = (Access::ReadOnly, false);
        let capacity = Disk::open(&reader).map_err(blame_flags)?.geometry().capacity;
        check_range(*offset, length, capacity)?;
    }
    let disk = Disk::open(&options).map_err(blame_flags)?;
    ensure!(!disk.geometry().read_only, "the volume is read-only");
    let capacity = disk.geometry().capacity;
    check_range(*offset, length.unwrap_or(0), capacity)?;
    // To write part of a block could undo what another writer does to the rest.
    let unit = if *shared { disk.geometry().io_alignment as u64 } else { 1 };
    if !offset.is_multiple_of(unit) || !length.unwrap_or(0).is_multiple_of(unit) {
        bail!(Usage::new(format!(
            "with --shared, --offset and the file's length must be multiples of the volume's block \
             size, {unit}; pad the file, or leave --shared out; nothing was copied"
        )));
    }
    source.warn_of_users(path);

    let (mut writer, bar, mut at) = (Writer::new(&disk)?, progress(length), *offset);
    let left_out = loop {
        // Chunks end on boundaries, so that only the ends of a run can have part of a block.
        let (mut buffer, wanted) = (writer.take_buffer()?, CHUNK_BYTES - at as usize % CHUNK_BYTES);
        let (bytes, is_hole) =
            match source.read(&mut buffer[..wanted], unit).with_context(unreadable)? {
                Chunk::Data(bytes) => (bytes as u64, is_zero(&buffer[..bytes])),
                Chunk::Hole(bytes) => (bytes, true),
            };
        if at == 0
            && !is_hole
            && let Some(format) = foreign_format(&buffer[..bytes as usize])
        {
            log::warn!("{}: {format}", path.display());
        }
        let end = at + bytes.min(capacity - at) / unit * unit;
        match is_hole || at == end {
            true => writer.zero(at..end, buffer)?,
            false => writer.write(at..end, buffer)?,
        }
        bar.inc(end - at);
        let left_out = bytes - (end - std::mem::replace(&mut at, end));
        if bytes == 0 || left_out > 0 {
            break left_out;
        }
    };
    writer.finish()?;
    bar.finish_and_clear();
    if left_out > 0 {
        let why = match at == capacity {
            true => format!("the volume ends at {capacity}"),
            false => format!("with --shared, the input must be whole blocks of {unit} bytes"),
        };
        bail!("{why}: only the first {} bytes were stored", at - offset);
    }
    log::info!("stored {} bytes at offset {offset}", at - offset);
    close(disk);
    Ok(())
}

/// Keeps changes in flight. Each has its offset as its user data.
struct Writer {
    queue: DiskQueue,
    idle: Vec<Buffer>,
    /// Zeros that have yet to be sent. The volume may hold anything there, so none is ever skipped.
    zeros: Range<u64>,
    completions: Vec<Completion>,
}

impl Writer {
    fn new(disk: &Disk) -> anyhow::Result<Self> {
        let idle = disk.lend(DEPTH, CHUNK_BYTES)?;
        Ok(Self { queue: disk.open_queue(DEPTH)?, idle, zeros: 0..0, completions: Vec::new() })
    }

    fn take_buffer(&mut self) -> anyhow::Result<Buffer> {
        self.wait_until(|it| !it.idle.is_empty())?;
        self.idle.pop().context("there is no memory left for a buffer")
    }

    fn write(&mut self, range: Range<u64>, buffer: Buffer) -> anyhow::Result<()> {
        self.submit(
            range.start,
            Request::write(range.start, buffer).length((range.end - range.start) as usize),
        )
    }

    fn zero(&mut self, range: Range<u64>, unused: Buffer) -> anyhow::Result<()> {
        self.idle.push(unused);
        if self.zeros.end != range.start || self.zeros.end - self.zeros.start >= MAX_ZEROS {
            self.send_zeros()?;
            self.zeros.start = range.start;
        }
        self.zeros.end = range.end;
        Ok(())
    }

    fn send_zeros(&mut self) -> anyhow::Result<()> {
        let Range { start, end } = std::mem::take(&mut self.zeros);
        self.submit(start, Request::write_zeroes(start, (end - start) as usize))
    }

    fn submit(&mut self, offset: u64, request: Request) -> anyhow::Result<()> {
        self.wait_until(|it| it.queue.in_flight() < DEPTH)?;
        self.queue.submit(request.user_data(offset))?;
        // This sends it, before the next read of a pipe can block.
        self.collect(Duration::ZERO)
    }

    fn wait_until(&mut self, is_enough: impl Fn(&Self) -> bool) -> anyhow::Result<()> {
        while !is_enough(self) && self.queue.in_flight() > 0 {
            self.collect(Duration::MAX)?;
        }
        Ok(())
    }

    fn collect(&mut self, timeout: Duration) -> anyhow::Result<()> {
        self.queue.wait(&mut self.completions, timeout);
        for Completion { user_data, result, buffer, .. } in self.completions.drain(..) {
            result.with_context(|| format!("cannot write at offset {user_data}"))?;
            self.idle.extend(buffer);
        }
        Ok(())
    }

    fn finish(mut self) -> anyhow::Result<()> {
        self.send_zeros()?;
        self.wait_until(|_| false)?;
        self.queue.submit(Request::flush())?;
        self.queue.wait(&mut self.completions, Duration::MAX);
        self.completions.drain(..).try_for_each(|it| it.result).context("cannot flush the volume")
    }
}
