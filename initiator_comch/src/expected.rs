//! What the validity strategies expect each block to hold.
//!
//! It is the same throughout a run, so two operations that meet on a block cannot disturb each
//! other, and no history is needed.

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};
use zcstore_cli::Usage;
use zcstore_os::host;

use crate::stamp::{self, Generation};

pub enum Expected {
    /// The whole volume, from `--storage-plain-content`.
    Plain(Vec<u8>),
    /// Stamps, which unlike a repeating pattern give a misplaced block away.
    Stamps(Generation),
}

impl Expected {
    pub fn new(plain_content: Option<&Path>, capacity: u64) -> Result<Self, Usage> {
        let Some(path) = plain_content else {
            return Ok(Self::Stamps(Generation { run: fastrand::u32(..), write: 1 }));
        };
        read(path, capacity).map(Self::Plain).map_err(|error| {
            Usage::new(format!("--storage-plain-content {}: {error:#}", path.display()))
        })
    }

    /// Prepares a write.
    pub fn fill(&self, block: &mut [u8], offset: u64) {
        match self {
            Self::Plain(all) => block.copy_from_slice(&all[offset as usize..][..block.len()]),
            Self::Stamps(generation) => stamp::apply(block, offset, *generation),
        }
    }

    /// Prepares a read, so that one which moves nothing cannot pass, whatever the content.
    pub fn poison(&self, block: &mut [u8], offset: u64) {
        match self {
            Self::Plain(all) => {
                block
                    .iter_mut()
                    .zip(&all[offset as usize..])
                    .for_each(|(byte, right)| *byte = !right);
            }
            Self::Stamps(_) => block.fill(stamp::POISON),
        }
    }

    /// Says how a block that was read differs, if it does.
    pub fn difference(&self, block: &[u8], offset: u64) -> Option<String> {
        match self {
            Self::Plain(all) => {
                let right = &all[offset as usize..][..block.len()];
                if block == right {
                    return None;
                }
                let at = block.iter().zip(right).position(|(a, b)| a != b)?;
                Some(format!(
                    "byte {} of the volume is {:#04x}, and --storage-plain-content has {:#04x}",
                    offset + at as u64,
                    block[at],
                    right[at]
                ))
            }
            Self::Stamps(generation) => {
                let damage = stamp::check(block, offset, *generation).err()?;
                Some(format!("the block is {damage}"))
            }
        }
    }
}

fn read(path: &Path, capacity: u64) -> anyhow::Result<Vec<u8>> {
    let metadata = fs::metadata(path).context("cannot read it")?;
    ensure!(metadata.is_file(), "it is not a regular file");
    ensure!(
        metadata.len() == capacity,
        "it has {} bytes and the volume {capacity}; give the volume's whole content, without an \
         SBC header",
        metadata.len()
    );
    host::check_available_memory(capacity)?;
    let content = fs::read(path).context("cannot read it")?;
    ensure!(content.len() as u64 == capacity, "it changed while it was read");
    Ok(content)
}
