//! What the flags and `--config` both describe, and the volume that is made from it.

use anyhow::Context;
use zcstore_cli::units::format_size;
use zcstore_os::host;
use zcstore_protocol::limits::MAX_TRANSFER;

use crate::content::Content;
use crate::volume::{FileRequest, FileVolume, MemoryVolume, Tuning, Volume};

pub const DEFAULT_BLOCK_SIZE: u64 = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// A positive whole number of blocks.
    pub capacity: u64,
    pub block_size: u32,
}

pub fn check_block_size(size: u64) -> Result<u32, String> {
    let alignment = MemoryVolume::ALIGNMENT;
    let allowed = |size: &u32| (1..=MAX_TRANSFER).contains(size) && size.is_multiple_of(alignment);
    u32::try_from(size).ok().filter(allowed).ok_or_else(|| {
        format!("a block size is a multiple of {alignment}, from {alignment} to {MAX_TRANSFER}")
    })
}

/// A volume that has been checked, but not allocated or opened.
pub enum Recipe {
    Memory(Shape, Option<Content>),
    File(FileRequest),
}

impl Recipe {
    pub fn make(self) -> anyhow::Result<Box<dyn Volume>> {
        Ok(match self {
            Self::Memory(shape, content) => Box::new(Self::allocate(shape, content)?),
            Self::File(request) => Box::new(FileVolume::new(request.open()?, Tuning::default())?),
        })
    }

    fn allocate(shape: Shape, content: Option<Content>) -> anyhow::Result<MemoryVolume> {
        let Shape { capacity, block_size } = shape;
        let volume = MemoryVolume::new(capacity, block_size)
            .context("cannot make the volume; choose a smaller --capacity")?;
        if let Some(content) = content {
            content.copy_to(volume.memory()).context("cannot load --binary-content")?;
        }
        log::info!(
            "memory volume of {} in blocks of {}; {}% on huge pages, the rest on pages of {}",
            format_size(capacity),
            format_size(block_size.into()),
            100 * host::huge_page_bytes().min(capacity) / capacity,
            format_size(host::page_bytes() as u64),
        );
        Ok(volume)
    }
}
