//! Opening, creating and locking the file or block device under a volume.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use rustix::fs::{FallocateFlags, OFlags, fallocate, fcntl_getfl, fcntl_setfl};
use rustix::process::{Resource, getrlimit};
use zcstore_os::disk::{self, Tripwire};
use zcstore_os::{Memory, host, outwait_predecessor};

use super::guard::Guard;
use super::image_format::ForeignFormat;
use super::other_users::{InUse, keep_out_others};
use super::probe;
use super::request::{FileRequest, UnfitFile, explain};
use super::write_watch::{WriteWatch, open_unseen};

/// A file that is open and locked.
pub struct BackingFile {
    /// For reads and writes. It holds the lock.
    pub(super) data: Arc<File>,
    /// Linux reports a failed write-back once to each open file, so flushes have their own.
    pub(super) sync: File,
    pub(super) path: PathBuf,
    pub(super) guard: Guard,
    pub(super) block_size: u32,
    pub(super) read_only: bool,
    pub(super) is_device: bool,
    /// Why it is not open with `O_DIRECT`, if it is not.
    pub(super) direct: Result<(), String>,
    pub(super) needs_steady_buffers: bool,
    /// It looks like a container. Only the volume's records can show that it is none.
    pub(super) suspicion: Option<UnfitFile>,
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
    /// Opens the file, and first creates it if need be.
    pub fn open(&self) -> anyhow::Result<BackingFile> {
        self.check()?;
        let path = &self.path;
        let missing = self.capacity.filter(|_| !path.exists());
        if let Some(capacity) = missing {
            create(path, capacity).with_context(|| format!("cannot create {}", path.display()))?;
        }
        match self.open_existing() {
            Ok(file) => Ok(BackingFile { was_created: missing.is_some(), ..file }),
            Err(error) => {
                // A target that has locked it meanwhile is using it.
                if missing.is_some()
                    && File::open(path).ok().is_none_or(|file| file.try_lock().is_ok())
                {
                    let _ = fs::remove_file(path);
                }
                Err(error)
            }
        }
    }

    /// Opens it for reading without a lock, so that it can be measured while it is being served.
    pub fn open_to_measure(&self) -> anyhow::Result<BackingFile> {
        let path = self.path.clone();
        Self { path, read_only: true, is_raw: true, ..Self::default() }
            .inspect(File::open(&self.path)?)
    }

    fn open_existing(&self) -> anyhow::Result<BackingFile> {
        let cannot_serve = || format!("cannot serve {}", self.path.display());
        let (data, is_unseen) = self.open_alone().with_context(cannot_serve)?;
        let mut file = self.inspect(data)?;
        file.check_writable().with_context(cannot_serve)?;
        if !file.is_device {
            file.set_guards(is_unseen)?;
        }
        Ok(file)
    }

    /// Also says why its own writes could not be told from those of others, if that is so.
    fn open_alone(&self) -> anyhow::Result<(File, io::Result<()>)> {
        let mut options = File::options();
        options.read(true).write(!self.read_only);
        // A killed target keeps its lock until the kernel has finished its last writes, which is
        // what keeps them from landing over ours.
        let (file, is_unseen) = if !self.path.is_file() {
            options.custom_flags(OFlags::EXCL.bits() as i32);
            match outwait_predecessor(|| options.open(&self.path)) {
                Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                    bail!("it is mounted, or in use by another target or program; stop that first")
                }
                device => (device.map_err(explain)?, Ok(())),
            }
        } else {
            match (!self.read_only).then(|| open_unseen(&self.path)).transpose() {
                Ok(Some(file)) => (file, Ok(())),
                other => (options.open(&self.path).map_err(explain)?, other.map(drop)),
            }
        };
        let locked = outwait_predecessor(|| match keep_out_others(&file, !self.read_only) {
            Err(InUse::Locked) => Err(ErrorKind::ResourceBusy.into()),
            outcome => Ok(outcome),
        });
        locked.unwrap_or(Err(InUse::Locked))?;
        Ok((file, is_unseen))
    }

    fn inspect(&self, mut data: File) -> anyhow::Result<BackingFile> {
        let path = &self.path;
        let (sync, metadata) = (File::open(path)?, data.metadata()?);
        let is_same = FileKey::of(&sync.metadata()?) == FileKey::of(&metadata);
        ensure!(is_same, "{} was replaced while it was being opened", path.display());
        let capacity = data.seek(SeekFrom::End(0))?;
        let block_size = self.block_size_for(capacity)?;
        let format = ForeignFormat::of_file(&data).filter(|_| !self.is_raw);
        let direct = match probe::check_direct(&data, &metadata, block_size) {
            Ok(()) => try_direct(&data, block_size)?,
            Err(why) => Err(why),
        };
        Ok(BackingFile {
            data: data.into(),
            sync,
            path: path.clone(),
            guard: Guard::new(capacity, None, None),
            block_size,
            read_only: self.read_only,
            is_device: !metadata.is_file(),
            needs_steady_buffers: direct.is_ok() && probe::needs_steady_buffers(&metadata),
            direct,
            suspicion: format.map(|format| self.unfit(format.refusal())),
            was_created: false,
        })
    }
}

impl BackingFile {
    /// Neither of these keeps it from being opened for writing.
    fn check_writable(&self) -> anyhow::Result<()> {
        let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        match (self.read_only, self.is_device) {
            (false, true) if disk::is_write_protected(&self.data) => {
                bail!("it is write-protected; lift that, or serve it --read-only")
            }
            (false, false) if limit < self.guard.served() => bail!(
                "this process may write only the first {limit} bytes of a file; raise `ulimit -f`, \
                 or the service's LimitFSIZE"
            ),
            _ => Ok(()),
        }
    }

    fn set_guards(&mut self, is_unseen: io::Result<()>) -> io::Result<()> {
        let (bytes, metadata) = (self.guard.served(), self.data.metadata()?);
        // A write of part of the file system's block may go through the page cache.
        let is_always_clean = self.direct.is_ok()
            && !self.needs_steady_buffers
            && (self.read_only || u64::from(self.block_size) >= metadata.blksize());
        let watch = is_unseen.and_then(|()| WriteWatch::start(&self.data, is_always_clean));
        let unguarded = |what: &str, error: &io::Error| {
            log::info!(
                "{}: cannot watch for {what} by other programs: {error}",
                self.path.display()
            );
        };
        let tripwire = self.lay_tripwire().inspect_err(|error| unguarded("truncation", error));
        let watch = watch.inspect_err(|error| unguarded("writes", error));
        self.guard = Guard::new(bytes, tripwire.ok(), watch.ok());
        Ok(())
    }

    fn lay_tripwire(&self) -> io::Result<Tripwire> {
        let page = host::page_bytes() as u64;
        let last = (self.guard.served() - 1) / page * page;
        let is_hole = || matches!(disk::next_data(&self.data, last), Ok(None));
        let was_hole = is_hole();
        let tripwire = Tripwire::new(&self.sync, last)?;
        // tmpfs fills a hole that is mapped, also under an overlay.
        if was_hole && !self.read_only && !is_hole() {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.data, punch, last, page);
        }
        Ok(tripwire)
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
