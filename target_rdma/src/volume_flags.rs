//! The flags that describe the volume.

use std::path::PathBuf;

use anyhow::bail;
use clap::{ArgGroup, Args};
use zcstore_cli::{Release, Usage, units};
use zcstore_rbd::{ImageName, Login};
use zcstore_volume::{FileRequest, FolderRequest, RbdRequest};

use crate::config::CheckedVolume;
use crate::content::Content;
use crate::pool_spec::{self, PoolPlace, PoolSpec};
use crate::volume_size::{DEFAULT_BLOCK_SIZE, VolumeSize, check_block_size, check_rbd_block_size};
use crate::volume_spec::{Filling, Format, VolumeSpec};

/// The size of the volume unless a flag gives another.
pub const DEFAULT_CAPACITY: &str = "256MiB";

/// In its place under the name of DOCA 3.3.
const DOCA_3_BLOCK_COUNT: u64 = 128;

#[derive(Args, Debug)]
#[group(id = "volume", multiple = true)]
#[command(group = ArgGroup::new("files").multiple(true))]
pub struct VolumeFlags {
    /// Keep the volume in this raw image file or block device
    ///
    /// If the file does not exist and has never been served, the target creates it with the size
    /// that --capacity gives.
    #[arg(long, value_name = "PATH", conflicts_with = "binary_content", group = "files")]
    backing_file: Option<PathBuf>,

    /// Serve this Ceph RBD image, or a snapshot of it
    #[arg(long, value_name = "POOL/IMAGE[@SNAPSHOT]")]
    #[arg(conflicts_with_all = ["backing_file", "binary_content", "capacity", "block_count"])]
    rbd: Option<ImageName>,

    /// Keep a volume of this size in memory, where its data lasts until the target stops
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    #[arg(conflicts_with_all = ["backing_file", "rbd", "capacity", "block_count"])]
    memory: Option<u64>,

    /// Serve the bytes of the file or image as they are, even if they look like qcow2 or another
    /// container
    #[arg(long, value_name = "FORMAT")]
    format: Option<Format>,

    /// Serve the files in this folder as the volumes NAME/FILE, and let clients create and remove them
    /// with `zcstore volume`; repeatable
    ///
    /// The folder must exist. With only pools, the target has no default volume.
    #[arg(long, value_name = "NAME=FOLDER", value_parser = pool_spec::parse_flag, group = "files")]
    pool: Vec<(String, PathBuf)>,

    /// Serve the file or the pools even on tmpfs, where a restart of the machine loses them
    #[arg(long, requires = "files")]
    volatile: bool,

    /// Serve the volume read-only
    #[arg(long)]
    read_only: bool,

    /// The size of a scratch volume or a backing file, a multiple of the block size (default:
    /// 256MiB, or the file's own size)
    ///
    /// Under the name `doca_storage_target_rdma`, a scratch volume has 128 blocks by default.
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    capacity: Option<u64>,

    /// The size of the volume in blocks, in place of --capacity
    #[arg(long, value_name = "N", conflicts_with = "capacity")]
    block_count: Option<u64>,

    /// The volume's block size (default: 4096, or 512 for a file that is not a whole number of 4
    /// KiB blocks)
    ///
    /// The block size is the preferred size of a request. On a file or a block device, it is also
    /// the smallest size.
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    block_size: Option<u64>,

    /// Fill a volume in memory from this file at start-up; the file is never written
    ///
    /// A raw file must be exactly as large as the volume. A file in NVIDIA's SBC format sets the
    /// volume's block size and block count itself.
    #[arg(long, value_name = "FILE")]
    binary_content: Option<PathBuf>,
}

impl VolumeFlags {
    fn is_scratch(&self) -> bool {
        self.backing_file.is_none() && self.rbd.is_none() && self.memory.is_none()
    }

    /// Whether the volume can never hold anybody's data.
    pub fn is_blank_scratch(&self) -> bool {
        self.is_scratch() && self.binary_content.is_none() && self.pool.is_empty()
    }

    /// The default volume, if there is one, and the pools.
    pub fn check(&self, release: Release) -> anyhow::Result<Vec<CheckedVolume>> {
        let mut volumes = Vec::new();
        if self.pool.is_empty() || !self.is_scratch() || self.binary_content.is_some() {
            volumes.push(CheckedVolume::unnamed(self.default_volume(release)?, self.read_only));
        } else if self.capacity.or(self.block_count).or(self.block_size).is_some()
            || self.format.is_some()
        {
            bail!(Usage::new(
                "sizes and --format are not for a --pool; give each volume its size with `zcstore volume create`"
            ));
        }
        for (name, path) in &self.pool {
            let place =
                PoolPlace::Folder(FolderRequest { path: path.clone(), is_volatile: self.volatile });
            let mut pool =
                CheckedVolume::pool(name, PoolSpec { place, max_bytes: None }, Vec::new());
            if volumes.iter().any(|other| other.name == pool.name) {
                bail!(Usage::new(format!(
                    "--pool {name} is given twice; give each pool a name of its own"
                )));
            }
            pool.read_only = self.read_only;
            volumes.push(pool);
        }
        Ok(volumes)
    }

    fn default_volume(&self, release: Release) -> anyhow::Result<VolumeSpec> {
        let (is_raw, is_scratch) = (self.format.is_some(), self.is_scratch());
        if let Some(name) = self.rbd.clone() {
            let block_size = check_rbd_block_size(self.block_size).map_err(Usage::new)?;
            return Ok(VolumeSpec::Rbd(RbdRequest {
                name,
                login: Login::default(),
                block_size,
                is_raw,
            }));
        }
        if let Some(path) = self.backing_file.clone() {
            let counted = self.block_count.map(|_| self.volume_size(release)).transpose()?;
            let capacity = self.capacity.or(counted.map(|volume_size| volume_size.capacity));
            let request = FileRequest {
                path,
                capacity,
                block_size: self.block_size,
                read_only: self.read_only,
                is_raw,
                is_volatile: self.volatile,
            };
            request.check_settings().map_err(Usage::new)?;
            return Ok(VolumeSpec::File(request));
        }
        let Some(path) = &self.binary_content else {
            return Ok(VolumeSpec::Memory(
                self.volume_size(release)?,
                Filling { content: None, is_scratch },
            ));
        };
        let blame = |error| Usage::new(format!("--binary-content {}: {error:#}", path.display()));
        let content = Content::open(path).map_err(blame)?;
        let volume_size = content.volume_size.map_or_else(|| self.volume_size(release), Ok)?;
        if self.memory.is_some_and(|bytes| bytes != volume_size.capacity) {
            let bytes = volume_size.capacity;
            return Err(
                blame(anyhow::anyhow!("it holds {bytes} bytes; give --memory {bytes}")).into()
            );
        }
        content.check_fit(volume_size).map_err(blame)?;
        Ok(VolumeSpec::Memory(volume_size, Filling { content: Some(content), is_scratch }))
    }

    fn volume_size(&self, release: Release) -> Result<VolumeSize, Usage> {
        let size = self.block_size.unwrap_or(DEFAULT_BLOCK_SIZE);
        let block_size = check_block_size(size)
            .map_err(|rule| Usage::new(format!("--block-size {size}: {rule}")))?;
        let count = self.block_count.or((release == Release::Doca3).then_some(DOCA_3_BLOCK_COUNT));
        let capacity = match (self.memory.or(self.capacity), count) {
            (Some(capacity), _) => capacity,
            (None, Some(count)) => {
                count.checked_mul(size).filter(|&it| it > 0).ok_or_else(|| {
                    let most = u64::MAX / size;
                    Usage::new(format!(
                        "--block-count {count} is outside the allowed range of 1 to {most}"
                    ))
                })?
            }
            (None, None) => units::size(DEFAULT_CAPACITY).map_err(Usage::new)?,
        };
        if capacity == 0 || !capacity.is_multiple_of(size) {
            let flag = if self.memory.is_some() { "--memory" } else { "--capacity" };
            return Err(Usage::new(format!(
                "{flag} {capacity} must be a positive multiple of the block size, {size}"
            )));
        }
        Ok(VolumeSize { capacity, block_size })
    }
}
