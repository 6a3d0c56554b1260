//! A pool that is a folder. A volume is the file of its name, and a snapshot is `VOLUME@SNAPSHOT`
//! beside it.

mod entries;
mod new_file;

use std::any::Any;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use anyhow::{Context, ensure};
use rustix::fs::fstatvfs;
use zcstore_protocol::control::pool::{Space, VolumeInfo};
use zcstore_protocol::control::{Name, VolumeId, check_part};

use self::entries::have_same_bytes;
use self::new_file::NewFile;
use super::copy::copy_all;
use super::draft::{self, DraftFile, SNAPSHOT_DRAFT, read_label};
use super::record_store::Places;
use super::write_watch::UNSEEN_NAME;
use super::{FileKey, FileRequest, FileVolume, ServedPath, Tuning, probe};
use crate::custody::Problem;
use crate::pool::{Draft, Label, Pool, PoolVolume};
use crate::progress::Progress;

/// What a user has asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FolderRequest {
    /// It must exist.
    pub path: PathBuf,
    /// Whether its data is meant to go when the machine restarts.
    pub is_volatile: bool,
}

/// It holds nothing open.
#[derive(Clone)]
pub struct FolderPool {
    request: FolderRequest,
    state_folder: Option<PathBuf>,
    /// Only a kill leaves strays, so one sweep does.
    is_swept: Arc<AtomicBool>,
    /// Held for reading while a hidden file looks like a stray.
    sweeping: Arc<RwLock<()>>,
}

impl FolderPool {
    /// This touches no path.
    pub fn new(request: FolderRequest, state_folder: Option<PathBuf>) -> Self {
        Self { request, state_folder, is_swept: Arc::default(), sweeping: Arc::default() }
    }

    /// Fails unless the folder is the one that has been served, and will last. A disk that is not
    /// mounted leaves an empty folder, in which every volume would seem to be gone. It changes nothing.
    pub fn check(&self) -> anyhow::Result<Option<ServedPath>> {
        let FolderRequest { path, is_volatile } = &self.request;
        let real = path.canonicalize().with_context(|| {
            format!("cannot use the folder {}; create it, or mount its disk", path.display())
        })?;
        ensure!(real.is_dir(), "{} is not a folder", path.display());
        ensure!(
            *is_volatile || !probe::is_lost_at_reboot(&real),
            "{} is on tmpfs, so its volumes would be lost when the machine restarts; check that its \
             disk is mounted. If that is meant, give --volatile, or `volatile = true`",
            path.display()
        );
        let served = self.state_folder.as_ref().and_then(|state| ServedPath::new(state, &real));
        served.as_ref().map_or(Ok(()), ServedPath::check).map(|()| served)
    }

    fn pause_sweeping(&self) -> RwLockReadGuard<'_, ()> {
        self.sweeping.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn places<'a>(&'a self, file: &'a File) -> io::Result<Places<'a>> {
        Places::of(file, self.state_folder.as_deref())
    }

    fn new_file(&self, name: &Name, bytes: u64, label: &Label) -> Result<DraftFile, Problem> {
        self.check()?;
        let _paused = self.pause_sweeping();
        let draft = DraftFile::named(&self.request.path, name.volume())
            .with_context(|| format!("cannot create a file in {}", self.request.path.display()))?;
        Ok(draft.with_label(bytes, label, self.state_folder.as_deref())?)
    }

    /// A snapshot to copy from. It cannot be removed until the result is dropped.
    fn source(&self, snapshot: &Name) -> Result<File, Problem> {
        let opened = self.open(snapshot, "")?;
        let file = self.find(snapshot, false)?.ok_or(Problem::missing(snapshot))?;
        file.try_lock_shared().map_err(io::Error::from)?;
        opened.close();
        Ok(file)
    }
}

impl Pool for FolderPool {
    fn is_multi_target(&self) -> bool {
        false
    }

    fn space(&self) -> Result<Space, Problem> {
        if let Some(Err(error)) = self.check()?.map(|served| served.remember()) {
            log::debug!("{}: it is not recorded: {error}", self.request.path.display());
        }
        let folder = File::open(&self.request.path)?;
        let space = fstatvfs(&folder).map_err(io::Error::from)?;
        let [total_bytes, free_bytes] =
            [space.f_blocks, space.f_bavail].map(|blocks| blocks.saturating_mul(space.f_frsize));
        Ok(Space { id: probe::volume_id(&folder)?, total_bytes, free_bytes })
    }

    fn sweep(&self) -> Result<(), Problem> {
        if self.is_swept.load(Relaxed) {
            return Ok(());
        }
        for name in self.names()? {
            let (path, is_link) = (self.request.path.join(&name), name.starts_with(UNSEEN_NAME));
            if !is_link && !name.starts_with(SNAPSHOT_DRAFT) && Name::time_of_draft(&name).is_none()
            {
                continue;
            }
            let _alone = self.sweeping.write().unwrap_or_else(PoisonError::into_inner);
            let removed = match entries::open(&path, false) {
                // It is a second name of a volume.
                Ok(_) if is_link => fs::remove_file(path),
                Ok(file) if DraftFile::is_stray(&file) => draft::remove(&path, self.places(&file)?),
                _ => Ok(()),
            };
            // Its maker may have published it, or given it up, since we opened it.
            if removed.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::NotFound) {
                removed?;
            }
        }
        self.is_swept.store(true, Relaxed);
        Ok(())
    }

    fn volumes(&self) -> Result<Vec<VolumeInfo>, Problem> {
        self.describe_all(|name| check_part("volume", name).is_ok())
    }

    fn ids(&self) -> Result<Vec<(String, VolumeId)>, Problem> {
        let names = self.names()?.into_iter().filter(|name| check_part("volume", name).is_ok());
        Ok(names.filter_map(|name| self.id_of(&name).map(|id| (name, id))).collect())
    }

    fn snapshots(&self, volume: &Name) -> Result<Vec<VolumeInfo>, Problem> {
        let prefix = format!("{}@", volume.volume());
        let is_its = |name: &str| {
            name.strip_prefix(&prefix).is_some_and(|rest| check_part("snapshot", rest).is_ok())
        };
        let mut snapshots = self.describe_all(is_its)?;
        let born = |snapshot: &VolumeInfo| {
            self.request.path.join(snapshot.name.as_str()).metadata().ok()?.created().ok()
        };
        snapshots.sort_by_cached_key(|snapshot| (snapshot.created, born(snapshot)));
        Ok(snapshots)
    }

    fn provisioned_bytes(&self) -> Result<u64, Problem> {
        // Another target may have been killed with a draft.
        self.is_swept.store(false, Relaxed);
        self.sweep()?;
        let counts = |name: &String| {
            check_part("volume", name).is_ok() || Name::time_of_draft(name).is_some()
        };
        let metadata = |name| self.request.path.join(name).symlink_metadata().ok();
        let files = self.names()?.into_iter().filter(counts).filter_map(metadata);
        Ok(files.filter(entries::is_volume).map(|file| file.len()).fold(0, u64::saturating_add))
    }

    fn size_of(&self, name: &Name) -> Result<Option<u64>, Problem> {
        Ok(self.find(name, false)?.map(|file| file.metadata()).transpose()?.map(|file| file.len()))
    }

    fn open(&self, name: &Name, _user: &str) -> Result<Arc<dyn PoolVolume>, Problem> {
        let found = self.find(name, false)?.ok_or(Problem::missing(name))?.metadata()?;
        let request = FileRequest {
            path: self.path_of(name),
            read_only: name.snapshot().is_some(),
            is_volatile: true,
            ..FileRequest::default()
        };
        let file = (self.pause_sweeping(), request.open()?).1;
        // That has followed the path, where a link may have been put since.
        if FileKey::of(&file.data.metadata()?) != FileKey::of(&found) {
            return Err(
                anyhow::anyhow!("it was replaced while it was being opened; try again").into()
            );
        }
        let tuning = Tuning { state_folder: self.state_folder.clone(), ..Tuning::default() };
        let volume = FileVolume::new(file, tuning).map_err(entries::explain_container)?;
        volume.read_limits()?;
        Ok(Arc::new(volume))
    }

    fn draft(&self, name: &Name, bytes: u64, source: &str) -> Result<Box<dyn Draft>, Problem> {
        let file = self.new_file(name, bytes, &Label::new(source))?;
        Ok(Box::new(NewFile { pool: self.clone(), file, source: None }))
    }

    fn clone_of(
        &self,
        name: &Name,
        bytes: u64,
        from: &dyn Pool,
        snapshot: &Name,
    ) -> Result<Box<dyn Draft>, Problem> {
        let from = (from as &dyn Any).downcast_ref::<Self>().ok_or_else(Problem::other_storage)?;
        let source = Some(from.source(snapshot)?);
        let file = self.new_file(name, bytes, &Label::new(&snapshot.to_string()))?;
        Ok(Box::new(NewFile { pool: self.clone(), file, source }))
    }

    fn is_current(&self, snapshot: &Name, progress: &Progress) -> Result<bool, Problem> {
        let open = |name: &Name| self.find(name, false)?.ok_or(Problem::missing(name));
        have_same_bytes([&open(snapshot)?, &open(&snapshot.without_snapshot())?], progress)
    }

    fn remove(&self, name: &Name, progress: &Progress) -> Result<bool, Problem> {
        let Some(file) = self.seize(name)? else { return Ok(false) };
        let snapshots = if name.snapshot().is_none() { self.snapshots(name)?.len() } else { 0 };
        if snapshots > 0 {
            return Err(Problem::has_snapshots(snapshots));
        }
        progress.confirm()?;
        draft::remove(&self.path_of(name), self.places(&file)?)?;
        Ok(true)
    }

    fn roll_back(&self, snapshot: &Name, progress: &Progress) -> Result<(), Problem> {
        let (name, source) = (snapshot.without_snapshot(), self.source(snapshot)?);
        let former = self.seize(&name)?.ok_or(Problem::missing(&name))?;
        let (places, metadata) = (self.places(&former)?, former.metadata()?);
        let (path, bytes) = (self.path_of(&name), metadata.len().max(source.metadata()?.len()));

        let draft = (self.pause_sweeping(), DraftFile::beside(&path)?).1;
        let mut draft = draft.with_label(bytes, &read_label(places, &former), places.folder)?;
        copy_all(&source, draft.file(), progress)?;
        // Only root can keep another user's file that user's.
        let _ = std::os::unix::fs::fchown(draft.file(), Some(metadata.uid()), Some(metadata.gid()));
        draft.file().sync_all()?;
        progress.confirm()?;
        draft.replace(&path)?;
        places.forget();
        Ok(())
    }
}
