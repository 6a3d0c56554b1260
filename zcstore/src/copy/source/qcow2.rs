//! The disk inside a qcow2 image. No other file that the image names is ever opened.

use std::fs::File;

use anyhow::{Context, ensure};
use imago::qcow2::Qcow2;
use imago::{DenyImplicitOpenGate, FormatAccess, FormatDriverBuilder, Mapping};

use super::qcow2_header::{DAMAGED, Header};
use super::{Chunk, Content};
use crate::copy::CHUNK_BYTES;

/// A smaller hole frees nothing, and would cost the volume a write to part of a block.
const SMALLEST_HOLE: u64 = 4096;

/// A guest can write anything to its disk, and the copy that `get` makes must go back unchanged.
const AMBIGUOUS: &str = "it starts as a qcow2 image does, but has the length of a whole disk; give \
                         --format raw if it is a copy of a volume, or --format qcow2 to convert it";

pub struct Qcow2Image {
    header: Header,
    disk: FormatAccess<imago::file::File>,
    position: u64,
    /// The user has not said that it is qcow2.
    is_guessed: bool,
}

impl Qcow2Image {
    pub fn open(file: File, file_bytes: u64, is_guessed: bool) -> anyhow::Result<Self> {
        let header = Header::read(file.try_clone()?, file_bytes)?;
        ensure!(!(is_guessed && header.may_start_a_raw_disk()), AMBIGUOUS);
        header.check_features()?;
        let image = Qcow2::builder(imago::file::File::try_from(file)?)
            .open(DenyImplicitOpenGate::default())
            .context(DAMAGED)?;
        Ok(Self { header, disk: FormatAccess::new::<Qcow2<_>>(image), position: 0, is_guessed })
    }

    pub fn size(&self) -> u64 {
        self.disk.size()
    }

    /// Follows every table, and unpacks every cluster that is compressed.
    fn try_clusters(&self) -> std::io::Result<()> {
        let (mut offset, mut buffer) = (0, vec![0; CHUNK_BYTES]);
        while offset < self.size() {
            let (mapping, mut bytes) = self.disk.get_mapping(offset, self.size() - offset)?;
            if matches!(mapping, Mapping::Special { .. }) {
                bytes = bytes.min(CHUNK_BYTES as u64);
                self.disk.read(&mut buffer[..bytes as usize], offset)?;
            }
            offset += bytes;
        }
        Ok(())
    }
}

impl Content for Qcow2Image {
    fn check_structure(&mut self, capacity: u64) -> anyhow::Result<()> {
        ensure!(!(self.is_guessed && self.header.file_bytes == capacity), AMBIGUOUS);
        self.header.check_tables()
    }

    fn check_data(&mut self) -> anyhow::Result<()> {
        self.try_clusters().context(DAMAGED)
    }

    fn read(&mut self, buffer: &mut [u8], unit: u64) -> anyhow::Result<Chunk> {
        let (offset, grain) = (self.position, unit.max(SMALLEST_HOLE));
        let left = self.size() - offset;
        if left == 0 {
            return Ok(Chunk::Data(0));
        }
        let (mapping, run) = self.disk.get_mapping(offset, left)?;
        if matches!(mapping, Mapping::Zero { .. }) && run >= grain {
            self.position += run / grain * grain;
            return Ok(Chunk::Hole(self.position - offset));
        }
        let bytes = run.next_multiple_of(grain).min(left).min(buffer.len() as u64) as usize;
        self.disk.read(&mut buffer[..bytes], offset)?;
        self.position += bytes as u64;
        Ok(Chunk::Data(bytes))
    }
}
