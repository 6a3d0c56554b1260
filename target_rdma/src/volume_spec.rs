//! What the flags and `--config` both describe, and the volume that is made from it.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use zcstore_cli::Usage;
use zcstore_cli::units::format_size;
use zcstore_os::host;
use zcstore_protocol::Geometry;
use zcstore_volume::{
    FileRequest, FileVolume, MemoryVolume, RbdRequest, ServedPath, Tuning, UnfitFile, Volume,
};

use crate::content::Content;
use crate::pool_spec::PoolSpec;
use crate::volume_size::VolumeSize;

/// A volume that has been checked, but not allocated or opened.
pub enum VolumeSpec {
    Memory(VolumeSize, Filling),
    File(FileRequest),
    Rbd(RbdRequest),
    /// It is loaded as a volume is, under the name `POOL/`.
    Pool(PoolSpec),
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
            Self::Pool(spec) => Self::Pool(spec.clone()),
        }
    }

    /// What [`Self::open`] would say, as far as that can be told without opening the file. It may be
    /// smaller than its capacity, since a reload would grow it.
    pub fn check_file(request: &FileRequest, state_folder: Option<&Path>) -> anyhow::Result<()> {
        check_path(request, state_folder)?;
        request.check_for_growth().map_err(Usage::new)?;
        request.check_access()
    }

    /// Opens a file. Whatever it makes, which is the file or the record of its path, it adds to
    /// `created`.
    pub fn open(
        request: &FileRequest,
        state_folder: Option<&Path>,
        created: &mut Vec<PathBuf>,
    ) -> anyhow::Result<FileVolume> {
        let served_path = check_path(request, state_folder)?;
        let blame = |error: anyhow::Error| match error.is::<UnfitFile>() {
            true => Usage::new(error).into(),
            false => error,
        };
        let file = request.open().map_err(blame)?;
        let was_created = file.was_created;
        created.extend(was_created.then(|| request.path.clone()));
        let tuning = Tuning { state_folder: state_folder.map(Path::to_owned), ..Tuning::default() };
        let volume = FileVolume::new(file, tuning).map_err(blame)?;
        let recorded =
            served_path.context("there is no state folder").and_then(|path| Ok(path.remember()?));
        match recorded {
            Ok(record) => created.extend(record),
            // With no record, a file whose disk is not mounted would look just as new.
            Err(error) if was_created => bail!(
                "{}: it does not exist, and the target cannot record the files that it creates: \
                 {error}. Give a --state-dir that this user can write, or make the file with `truncate`",
                request.path.display()
            ),
            Err(error) => log::debug!("{}: it is not recorded: {error}", request.path.display()),
        }
        if was_created {
            log::info!("{}: it did not exist, and has been created empty", request.path.display());
        }
        let Geometry { capacity, block_size, read_only, .. } = volume.geometry();
        log::info!(
            "{}: {}volume of {} in blocks of {}, through {}",
            request.path.display(),
            if read_only { "read-only " } else { "" },
            format_size(capacity),
            format_size(block_size.into()),
            volume.method(),
        );
        if let Some(asked) = request.capacity.filter(|&asked| asked < capacity) {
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

/// Fails if the path does not lead to what has been served there. Only if nothing has been, a missing
/// file is answered with the way to create it.
fn check_path(
    request: &FileRequest,
    state_folder: Option<&Path>,
) -> anyhow::Result<Option<ServedPath>> {
    let served_path = state_folder.and_then(|folder| ServedPath::new(folder, &request.path));
    served_path.as_ref().map_or(Ok(()), ServedPath::check).map_err(Usage::new)?;
    let could_be_created = || {
        !request.path.exists()
            && FileRequest { capacity: Some(1 << 20), ..request.clone() }.check().is_ok()
    };
    match request.check() {
        Err(error) if request.capacity.is_none() && could_be_created() => {
            Err(Usage::new(format!("{error}. For a new volume, give a --capacity")).into())
        }
        _ => Ok(served_path),
    }
}
