//! What `zcstore put` reads. Whatever can be refused is refused before the first byte is stored.

mod qcow2;
mod qcow2_header;
mod raw;

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, anyhow, bail, ensure};
use clap::ValueEnum;
use zcstore_volume::ForeignFormat;

use self::qcow2::Qcow2Image;
use self::raw::{RawFile, RawStream};
use super::reservation::Reservation;
use super::standard_stream;

const OR_RAW: &str = "or give --format raw to store its bytes as they are";
const OR_MIXED: &str = "give --allow-mixed if a mix of old and new data will do";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// Store its bytes as they are, whatever they look like
    Raw,
    /// Store the disk that it holds
    Qcow2,
}

pub struct Source {
    content: Box<dyn Content>,
    /// How many bytes it has to store, if that can be known.
    pub length: Option<u64>,
    /// If it must not change.
    watch: Option<Watch>,
}

/// The next bytes of a source.
pub enum Chunk {
    /// This many are in the buffer. There are none only at the end.
    Data(usize),
    Hole(u64),
}

trait Content {
    fn check_structure(&mut self, _capacity: u64) -> anyhow::Result<()> {
        Ok(())
    }

    fn check_data(&mut self) -> anyhow::Result<()> {
        Ok(())
    }

    fn read(&mut self, buffer: &mut [u8], unit: u64) -> anyhow::Result<Chunk>;
}

impl Source {
    pub fn open(path: &Path, format: Option<Format>, allow_mixed: bool) -> anyhow::Result<Self> {
        let mut file = match path == "-" {
            true => standard_stream(io::stdin())?,
            false => File::open(path)?,
        };
        let metadata = file.metadata()?;
        ensure!(!metadata.is_dir(), "it is a folder");
        // Files under /proc have data and a size of zero.
        if !(metadata.is_file() && metadata.len() > 0 || metadata.file_type().is_block_device()) {
            ensure!(format != Some(Format::Qcow2), refusal_of_streamed_qcow2());
            let (stream, length) = RawStream::open(file, format.is_none())?;
            return Ok(Self { content: Box::new(stream), length, watch: None });
        }
        let watch = (!allow_mixed).then(|| Watch::begin(&file)).transpose()?;
        let (start, end) = (file.stream_position()?, file.seek(SeekFrom::End(0))?);
        file.seek(SeekFrom::Start(start))?;
        let found = ForeignFormat::of_file(&file).filter(|_| format.is_none());
        if format == Some(Format::Qcow2) || found.is_some_and(ForeignFormat::is_qcow2) && start == 0
        {
            let image = Qcow2Image::open(file, end, format.is_none())?;
            return Ok(Self { length: Some(image.size()), content: Box::new(image), watch });
        }
        if let Some(found) = found {
            bail!(refusal_of(found));
        }
        let content = Box::new(RawFile::new(file, metadata.is_file()));
        Ok(Self { content, length: Some(end.saturating_sub(start)), watch })
    }

    /// Makes the checks that can take long, for a volume of `capacity` bytes.
    pub fn check(&mut self, capacity: u64) -> anyhow::Result<()> {
        self.check_structure(capacity)?;
        self.content.check_data()
    }

    /// Only those that a read would not make, for a copy that can be discarded.
    pub fn check_structure(&mut self, capacity: u64) -> anyhow::Result<()> {
        self.content.check_structure(capacity)
    }

    /// Every chunk but the last is a multiple of `unit`, if the buffer's length is.
    pub fn read(&mut self, buffer: &mut [u8], unit: u64) -> anyhow::Result<Chunk> {
        let chunk = self.content.read(buffer, unit)?;
        if let (Chunk::Data(0), Some(watch)) = (&chunk, &self.watch) {
            watch.end()?;
        }
        Ok(chunk)
    }
}

fn refusal_of(format: ForeignFormat) -> anyhow::Error {
    match format.is_qcow2() {
        true => refusal_of_streamed_qcow2(),
        false => anyhow!("{format}, {OR_RAW}"),
    }
}

fn refusal_of_streamed_qcow2() -> anyhow::Error {
    anyhow!("a qcow2 image cannot be read in one pass; save it and give the file's name, {OR_RAW}")
}

/// Keeps out the writers that take locks, and notices the others.
struct Watch {
    file: File,
    version: (u64, SystemTime),
    _reservation: Reservation,
}

impl Watch {
    fn begin(file: &File) -> anyhow::Result<Self> {
        let reservation =
            Reservation::to_read(file).map_err(|user| anyhow!("{user}, or {OR_MIXED}"))?;
        Ok(Self { file: file.try_clone()?, version: version_of(file)?, _reservation: reservation })
    }

    fn end(&self) -> anyhow::Result<()> {
        let version = version_of(&self.file).context("cannot tell whether it has changed")?;
        ensure!(version == self.version, "it has changed meanwhile; try again, or {OR_MIXED}");
        Ok(())
    }
}

fn version_of(file: &File) -> io::Result<(u64, SystemTime)> {
    let metadata = file.metadata()?;
    Ok((metadata.len(), metadata.modified()?))
}
