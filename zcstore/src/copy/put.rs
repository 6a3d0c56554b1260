//! `zcstore put`.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use clap::Args;
use zcstore_cli::{Usage, refuse_suspension, units};
use zcstore_client::{Access, Disk, Geometry};
use zcstore_client_flags::blame_flags;
use zcstore_os::disk::is_zero;

use super::source::{Chunk, Format, Source};
use super::writer::Writer;
use super::{CHUNK_BYTES, check_range, close, progress};
use crate::connect::DiskFlags;

const EXAMPLES: &str = "\
Examples:
  # Copy a raw image, or the disk inside a qcow2 image, to the start of the volume
  zcstore put image.qcow2

  # The same with no relay, to a target that has this key
  zcstore put image.qcow2 --target storage:7420 --psk-file zcstore.key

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

    /// How many bytes there are to store; a pipe that ends early then fails the copy
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    length: Option<u64>,

    /// What the file is (default: convert qcow2, and refuse other containers and packed files)
    #[arg(long)]
    format: Option<Format>,

    /// Copy the file even if it is in use or changes, although the copy can then mix old and new data
    #[arg(long)]
    allow_mixed: bool,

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

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let mut source = Source::open(&flags.file, flags.format, flags.allow_mixed)
        .with_context(|| flags.unreadable())?;
    ensure!(
        source.length != Some(0) || flags.length == Some(0),
        "{}: it is empty, so check the program that writes it; nothing was copied",
        flags.unreadable()
    );
    let access = if flags.shared { Access::ReadWrite } else { Access::Exclusive };
    let mut options = flags.disk.start(access)?;
    if options.connection.direct.is_some() && !flags.shared {
        refuse_suspension("the target would give this copy up, and its claim; Ctrl-C ends it")?;
    }
    if flags.take_over {
        // A copy that will be refused must not cost the present writer its volume.
        let mut reader = options.clone();
        reader.connection.access = Access::ReadOnly;
        let geometry = Disk::open(&reader).map_err(blame_flags)?.geometry();
        flags.check(&mut source, &geometry)?;
    }
    options.take_over = flags.take_over;
    let disk = Disk::open(&options).map_err(blame_flags)?;
    ensure!(!disk.geometry().read_only, "the volume is read-only");
    if !flags.take_over {
        flags.check(&mut source, &disk.geometry())?;
    }
    let stored = flags.copy(&mut source, &disk).context("the volume has no whole copy")?;
    log::info!("stored {stored} bytes at offset {}", flags.offset);
    close(disk);
    Ok(())
}

impl Flags {
    fn unreadable(&self) -> String {
        format!("cannot read {}", self.file.display())
    }

    /// To write part of a block without a claim could undo what another writer does to the rest.
    fn unit(&self, geometry: &Geometry) -> u64 {
        if self.shared { geometry.io_alignment as u64 } else { 1 }
    }

    /// Refuses all that can be refused before the first write.
    fn check(&self, source: &mut Source, geometry: &Geometry) -> anyhow::Result<()> {
        if let Some((found, given)) = source.length.zip(self.length).filter(|(a, b)| a != b) {
            bail!(Usage::new(format!(
                "there are {found} bytes to store, and --length is {given}; nothing was copied"
            )));
        }
        let (length, unit) = (source.length.or(self.length).unwrap_or(0), self.unit(geometry));
        check_range(self.offset, length, geometry.capacity)?;
        if !self.offset.is_multiple_of(unit) || !length.is_multiple_of(unit) {
            bail!(Usage::new(format!(
                "with --shared, --offset and the file's length must be multiples of the volume's block \
                 size, {unit}; pad the file, or leave --shared out; nothing was copied"
            )));
        }
        source.check(geometry.capacity).with_context(|| self.unreadable())
    }

    /// Returns how many bytes it has stored and flushed.
    fn copy(&self, source: &mut Source, disk: &Disk) -> anyhow::Result<u64> {
        let (capacity, unit) = (disk.geometry().capacity, self.unit(&disk.geometry()));
        // With --take-over, the checks were made on another connection.
        let length = source.length.or(self.length);
        check_range(self.offset, length.unwrap_or(0), capacity)?;
        let limit = self.length.map_or(capacity, |length| self.offset + length);
        let (mut writer, bar, mut at) = (Writer::new(disk)?, progress(length), self.offset);
        let left_out = loop {
            // Chunks end on boundaries, so that only the ends of a run can have part of a block.
            let (mut buffer, wanted) =
                (writer.take_buffer()?, CHUNK_BYTES - at as usize % CHUNK_BYTES);
            let chunk =
                source.read(&mut buffer[..wanted], unit).with_context(|| self.unreadable())?;
            let (bytes, is_hole) = match chunk {
                Chunk::Data(bytes) => (bytes as u64, is_zero(&buffer[..bytes])),
                Chunk::Hole(bytes) => (bytes, true),
            };
            let end = at + bytes.min(limit - at) / unit * unit;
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
        let stored = at - self.offset;
        let why = match self.length {
            _ if left_out > 0 && at == capacity => format!("the volume ends at {capacity}"),
            Some(length) if stored < length => "the input has ended before --length".into(),
            _ if left_out == 0 => return Ok(stored),
            Some(_) => "the input is longer than --length".into(),
            None => format!("with --shared, the input must be whole blocks of {unit} bytes"),
        };
        bail!("{why}: only the first {stored} bytes were stored")
    }
}
