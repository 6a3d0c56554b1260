//! Opening, creating and locking the file or block device under a volume.

use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use rustix::fs::{Access, OFlags, fcntl_getfl, fcntl_setfl};

use zcstore_os::{Memory, disk, outwait_predecessor};

use super::image_format::foreign_format_of;
use super::other_users::{QemuUse, exclude_qemu, loop_device};
use super::probe;

const BLOCK_SIZES: std::ops::RangeInclusive<u64> = 512..=64 << 10;

/// What a user has asked for.
#[derive(Clone, Debug, Default)]
pub struct FileRequest {
    /// A raw image or a block device.
    pub path: PathBuf,
    /// The size of the file if it has to be created, and else the least that it must have.
    pub capacity: Option<u64>,
    /// 4096 if that divides the capacity, else 512.
    pub block_size: Option<u64>,
    /// Whether to open it for reading only.
    pub read_only: bool,
    /// Whether to serve its bytes as they are, whatever they look like.
    pub is_raw: bool,
}

/// A mistake in a [`FileRequest`], with its fix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UnfitFile(String);

/// A file that is open and locked.
#[derive(Debug)]
pub struct BackingFile {
    /// For reads and writes. It holds the lock.
    pub(super) data: File,
    /// Linux reports a failed write-back once to each open file, so flushes have their own.
    pub(super) sync: File,
    pub(super) path: PathBuf,
    pub(super) capacity: u64,
    pub(super) block_size: u32,
    pub(super) read_only: bool,
    pub(super) is_device: bool,
    pub(super) is_direct: bool,
    /// Whether it did not exist before.
    pub was_created: bool,
}

/// Names a file or a block device, by whatever path it is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileKey {
    device: u64,
    inode: Option<u64>,
}

impl FileKey {
    /// That of whatever has this metadata.
    pub fn of(metadata: &Metadata) -> Self {
        match metadata.file_type().is_block_device() {
            true => Self { device: metadata.rdev(), inode: None },
            false => Self { device: metadata.dev(), inode: Some(metadata.ino()) },
        }
    }
}

impl FileRequest {
    /// Finds every mistake that can be found without opening or creating anything.
    pub fn check(&self) -> Result<(), UnfitFile> {
        self.size()?.map_or(Ok(()), |size| self.block_size_for(size).map(drop))
    }

    /// The same for a file that is being served, and so can be grown to its capacity.
    pub fn check_for_growth(&self) -> Result<(), UnfitFile> {
        let grown = self.size()?.map(|size| size.max(self.capacity.unwrap_or(0)));
        grown.map_or(Ok(()), |size| self.block_size_for(size).map(drop))
    }

    /// Whether this user could open or create it. Nothing is opened.
    pub fn check_access(&self) -> anyhow::Result<()> {
        let (path, access) = match (self.path.exists(), self.read_only) {
            (true, true) => (self.path.clone(), Access::READ_OK),
            (true, false) => (self.path.clone(), Access::READ_OK | Access::WRITE_OK),
            (false, _) => (self.path.with_file_name("."), Access::WRITE_OK),
        };
        let checked = rustix::fs::access(path, access).map_err(|error| explain(error.into()));
        checked.with_context(|| format!("cannot serve {}", self.path.display()))
    }

    /// The size that a file has or will be created with. A device has to be opened to tell.
    fn size(&self) -> Result<Option<u64>, UnfitFile> {
        let refuse = |why: String| Err(UnfitFile(format!("{}: {why}", self.path.display())));
        if self.block_size.is_some_and(|it| !it.is_power_of_two() || !BLOCK_SIZES.contains(&it)) {
            return refuse("a file's block size is a power of two from 512 to 65536".into());
        }
        let size = match (fs::metadata(&self.path), self.capacity) {
            (Ok(file), _) if file.is_file() => file.len(),
            (Ok(file), _) if file.file_type().is_block_device() => return Ok(None),
            (Ok(_), _) => return refuse("it is neither a file nor a block device".into()),
            (Err(error), _) if error.kind() != ErrorKind::NotFound => {
                return refuse(error.to_string());
            }
            (Err(_), _) if self.path.is_symlink() => {
                let target = self.path.read_link().unwrap_or_default();
                return refuse(format!(
                    "it is a symbolic link to {}, which does not exist; mount or create that",
                    target.display()
                ));
            }
            (Err(_), _) if probe::is_among_devices(&self.path) => {
                return refuse("there is no such device; check its name with `lsblk`".into());
            }
            (Err(_), Some(capacity)) if !self.read_only => capacity,
            (Err(_), _) if self.read_only => {
                return refuse("it does not exist; check the path".into());
            }
            (Err(_), _) => {
                return refuse("it does not exist; give a --capacity to create it".into());
            }
        };
        Ok(Some(size))
    }

    fn block_size_for(&self, size: u64) -> Result<u32, UnfitFile> {
        let refuse = |why: String| Err(UnfitFile(format!("{}: {why}", self.path.display())));
        if let Some(capacity) = self.capacity.filter(|&capacity| capacity > size) {
            return refuse(format!(
                "it has {size} bytes, not the capacity of {capacity}, and is never resized when it \
                 is opened; lower --capacity, or grow it with `truncate`"
            ));
        }
        let block_size =
            self.block_size.unwrap_or(if size.is_multiple_of(4096) { 4096 } else { 512 });
        if size == 0 || !size.is_multiple_of(block_size) {
            let whole = size.max(1).checked_next_multiple_of(block_size).unwrap_or(block_size);
            return refuse(format!(
                "{size} bytes are not a positive multiple of the block size, {block_size}; make it \
                 {whole}"
            ));
        }
        Ok(block_size as u32)
    }

    /// Opens the file, and first creates it if need be.
    pub fn open(&self) -> anyhow::Result<BackingFile> {
        self.check()?;
        let path = &self.path;
        let missing = self.capacity.filter(|_| !path.exists());
        if let Some(capacity) = missing {
            create(path, capacity).with_context(|| format!("cannot create {}", path.display()))?;
        }
        match self.open_existing(true) {
            Ok(file) => Ok(BackingFile { was_created: missing.is_some(), ..file }),
            Err(error) => {
                // A target that has locked it meanwhile is using it.
                if missing.is_some() && File::open(path).ok().is_none_or(|it| it.try_lock().is_ok())
                {
                    let _ = fs::remove_file(path);
                }
                Err(error)
            }
        }
    }

    /// Opens it for reading without a lock, so that it can be measured while it is being served.
    pub fn open_to_measure(&self) -> anyhow::Result<BackingFile> {
        Self { path: self.path.clone(), read_only: true, ..Self::default() }.open_existing(false)
    }

    fn open_existing(&self, is_locked: bool) -> anyhow::Result<BackingFile> {
        let path = &self.path;
        let (mut data, sync, metadata) = self
            .open_twice(is_locked)
            .with_context(|| format!("cannot serve {}", path.display()))?;
        if is_locked {
            check_other_uses(path, &data, &metadata, self.read_only)
                .with_context(|| format!("cannot serve {}", path.display()))?;
        }
        let capacity = data.seek(SeekFrom::End(0))?;
        let block_size = self.block_size_for(capacity)?;

        let direct = match probe::check_direct(&data, &metadata, block_size) {
            Ok(()) => try_direct(&data, block_size)?,
            Err(why) => Err(why),
        };
        if let Err(why) = &direct {
            log::warn!("{}: using the page cache in place of O_DIRECT: {why}", path.display());
        }
        Ok(BackingFile {
            data,
            sync,
            path: path.clone(),
            capacity,
            block_size,
            read_only: self.read_only,
            is_device: !metadata.is_file(),
            is_direct: direct.is_ok(),
            was_created: false,
        })
    }

    fn open_twice(&self, is_locked: bool) -> anyhow::Result<(File, File, Metadata)> {
        let sync = File::open(&self.path)?;
        let metadata = sync.metadata()?;
        if !is_locked {
            return Ok((File::open(&self.path)?, sync, metadata));
        }
        // A killed target keeps its lock until the kernel has finished its last writes, which is
        // what keeps them from landing over ours.
        let data = match outwait_predecessor(|| self.open_alone(!metadata.is_file())) {
            Err(error) if error.kind() != ErrorKind::ResourceBusy => return Err(explain(error)),
            Err(_) if metadata.is_file() => {
                bail!("it is locked: in use by another target; stop that first")
            }
            Err(_) => {
                bail!("it is mounted, or in use by another target or program; stop that first")
            }
            Ok(data) => data,
        };
        let again = data.metadata()?;
        let is_same = (again.dev(), again.ino()) == (metadata.dev(), metadata.ino());
        ensure!(is_same, "it was replaced while it was being opened");
        Ok((data, sync, metadata))
    }

    /// Readers of a file may share it. A block device cannot be shared.
    fn open_alone(&self, is_device: bool) -> io::Result<File> {
        let flags = if is_device { OFlags::EXCL.bits() as i32 } else { 0 };
        let file = File::options()
            .read(true)
            .write(!self.read_only)
            .custom_flags(flags)
            .open(&self.path)?;
        // A device needs no lock, and udev leaves one that has a lock without its links.
        if is_device {
            return Ok(file);
        }
        match if self.read_only { file.try_lock_shared() } else { file.try_lock() } {
            Ok(()) => Ok(file),
            Err(TryLockError::WouldBlock) => Err(ErrorKind::ResourceBusy.into()),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

/// Refuses only what is certain to lose data, and warns of what may.
fn check_other_uses(
    path: &Path,
    file: &File,
    metadata: &Metadata,
    read_only: bool,
) -> anyhow::Result<()> {
    let warn = |what: &str| log::warn!("{}: {what}", path.display());
    match exclude_qemu(file) {
        QemuUse::OnlyWriter if !read_only => {
            bail!("QEMU, or one of its tools, is writing it; stop that first")
        }
        QemuUse::OnlyWriter | QemuUse::SharedWriter => {
            warn("QEMU, or one of its tools, is writing it too")
        }
        QemuUse::NoWriter => {}
    }
    if let Some(device) = loop_device(metadata) {
        warn(&format!(
            "it is attached to {device}, and writing it in both ways corrupts it; see `losetup --list`"
        ));
    }
    if !read_only && probe::is_in_memory(file, metadata) {
        warn("it is on tmpfs, so its data is lost when the machine restarts");
    }
    if let Some(format) = foreign_format_of(file) {
        warn(&format);
    }
    Ok(())
}

fn explain(error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            anyhow::anyhow!("{error}; let this user write it, or serve it --read-only")
        }
        _ => error.into(),
    }
}

/// Turns O_DIRECT on, or says why not. An overlay takes the flag even if the layer below it will
/// refuse every transfer, so one block is read as a trial.
fn try_direct(data: &File, block_size: u32) -> io::Result<Result<(), String>> {
    let (flags, block) = (fcntl_getfl(data)?, Memory::private(block_size as usize)?);
    let block = block.span(0, block_size as usize).expect("it is that large");
    let refusal = match fcntl_setfl(data, flags | OFlags::DIRECT) {
        Err(error) => error.into(),
        Ok(()) => match disk::read_spans(data, [block].into_iter(), 0) {
            Err(error) if error.kind() == ErrorKind::InvalidInput => error,
            // A bad sector is for the request that needs it to report.
            _ => return Ok(Ok(())),
        },
    };
    fcntl_setfl(data, flags)?;
    Ok(Err(format!("its file system refuses it ({refusal})")))
}

/// A sparse file that a loss of power cannot take away again.
fn create(path: &Path, capacity: u64) -> io::Result<()> {
    let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    let sized = file.set_len(capacity).and_then(|()| file.sync_all());
    sized.inspect_err(|_| _ = fs::remove_file(path))?;
    File::open(path.canonicalize()?.parent().unwrap_or(path))?.sync_all()
}
