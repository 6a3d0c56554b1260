//! What the flags and `--config` both describe, and the volume that is made from it.

use std::path::{Path, PathBuf};

use anyhow::Context;
use zcstore_cli::Usage;
use zcstore_cli::units::format_size;
use zcstore_os::host;
use zcstore_protocol::Geometry;
use zcstore_volume::{
    FileRequest, FileVolume, MemoryVolume, RbdRequest, Tuning, UnfitFile, Volume,
};

use crate::content::Content;
use crate::volume_size::VolumeSize;

/// A volume that has been checked, but not allocated or opened.
pub enum VolumeSpec {
    Memory(VolumeSize, Filling),
    File(FileRequest),
    Rbd(RbdRequest),
}

/// What a volume in memory holds.
#[derive(Default)]
pub struct Filling {
    /// At the start.
    pub content: Option<Content>,
    /// Only what load generators write.
    pub is_scratch: bool,
}

/// What a user may say that a volume's bytes are.
#[derive(Clone, Copy, Debug, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Raw,
}

impl VolumeSpec {
    /// The same volume once it is being served, when its first content no longer matters.
    pub fn without_content(&self) -> Self {
        match self {
            Self::Memory(size, _) => Self::Memory(*size, Filling::default()),
            Self::File(request) => Self::File(request.clone()),
            Self::Rbd(request) => Self::Rbd(request.clone()),
        }
    }

    /// Opens a file, and adds it to `created` if it had to be. `state_folder` is for the claims of
    /// volumes that take no extended attribute.
    pub fn open(
        request: &FileRequest,
        state_folder: Option<&Path>,
        created: &mut Vec<PathBuf>,
    ) -> anyhow::Result<FileVolume> {
        let file = request.open().map_err(|error| match error.is::<UnfitFile>() {
            true => Usage::new(error).into(),
            false => error,
        })?;
        let tuning = Tuning { state_folder: state_folder.map(Path::to_owned), ..Tuning::default() };
        created.extend(file.was_created.then(|| request.path.clone()));
        if file.was_created {
            log::warn!(
                "{}: it did not exist, and has been created empty. If it should hold data, stop the target, remove the new file, and check the path and the mounts",
                request.path.display()
            );
        }
        let volume = FileVolume::new(file, tuning)?;
        let Geometry { capacity, block_size, read_only, .. } = volume.geometry();
        log::info!(
            "{}: {}volume of {} in blocks of {}, through {}",
            request.path.display(),
            if read_only { "read-only " } else { "" },
            format_size(capacity),
            format_size(block_size.into()),
            volume.method(),
        );
        if let Some(asked) = request.capacity.filter(|&it| it < capacity) {
            log::warn!(
                "{}: it is larger than its capacity of {}, and is served whole",
                request.path.display(),
                format_size(asked)
            );
        }
        Ok(volume)
    }

    pub fn allocate(
        volume_size: VolumeSize,
        Filling { content, is_scratch }: &Filling,
    ) -> anyhow::Result<MemoryVolume> {
        let VolumeSize { capacity, block_size } = volume_size;
        let volume = MemoryVolume::new(capacity, block_size)
            .context("cannot make the volume; choose a smaller size")?;
        if let Some(content) = content {
            content.copy_to(volume.memory()).context("cannot load --binary-content")?;
        }
        log::info!(
            "{} volume of {} in blocks of {}; {}% on huge pages, the rest on pages of {}",
            if *is_scratch { "scratch" } else { "memory" },
            format_size(capacity),
            format_size(block_size.into()),
            100 * volume.huge_page_bytes() / capacity,
            format_size(host::page_bytes() as u64),
        );
        Ok(if *is_scratch { volume.into_scratch() } else { volume })
    }
}
