//! What is where a volume should be, as far as that shows without opening it.

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use zcstore_volume::{FileKey, FileRequest, FolderPool, FolderRequest};

use super::errands::{Errands, PATIENCE};
use super::occasion::Occasion;
use crate::config::CheckedVolume;
use crate::pool_spec::{PoolPlace, PoolSpec};
use crate::volume_spec::VolumeSpec;

/// What volumes compete for.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceId {
    Memory,
    Disk(u64),
    Pool(String),
}

pub struct Look {
    pub device: DeviceId,
    pub file: Option<FoundFile>,
    /// Why it could not be opened, with the key of the configuration that this concerns.
    pub obstacle: Option<(&'static str, String)>,
}

/// A file or a block device.
#[derive(Clone, Copy, PartialEq)]
pub struct FoundFile {
    pub key: FileKey,
    /// A device has to be opened to tell.
    pub bytes: Option<u64>,
    pub modified: SystemTime,
}

/// Looks at volumes.
pub struct Lookout<'a> {
    pub occasion: Occasion,
    pub state_folder: Option<&'a Path>,
    pub errands: &'a mut Errands,
}

impl Lookout<'_> {
    /// A look at each of these volumes, in order.
    pub fn look_at<'v>(
        &mut self,
        volumes: impl Iterator<Item = &'v CheckedVolume> + Clone,
    ) -> Vec<anyhow::Result<Look>> {
        let (occasion, state_folder) = (self.occasion, self.state_folder);
        let errand = |volume: &CheckedVolume| {
            let folder = state_folder.map(Path::to_owned);
            let (path, look): (_, Box<dyn FnOnce() -> _ + Send>) =
                match (&volume.spec, folder_of(volume).cloned()) {
                    (VolumeSpec::File(request), _) => {
                        let request = request.clone();
                        (
                            request.path.clone(),
                            Box::new(move || look_at_file(&request, folder.as_deref(), occasion)),
                        )
                    }
                    (_, Some(request)) => (
                        request.path.clone(),
                        Box::new(move || Ok(look_at_folder(&request, folder.as_deref()))),
                    ),
                    _ => return None,
                };
            Some((path, look))
        };
        let errands = volumes.clone().filter_map(errand).collect();
        let mut files = self.errands.run(errands, PATIENCE).into_iter();
        let on = |device| Ok(Look { device, file: None, obstacle: None });
        let look = |volume: &CheckedVolume| match &volume.spec {
            VolumeSpec::Memory(..) => on(DeviceId::Memory),
            VolumeSpec::Rbd(request)
            | VolumeSpec::Pool(PoolSpec { place: PoolPlace::Rbd(request), .. }) => {
                on(DeviceId::Pool(request.name.pool.clone()))
            }
            VolumeSpec::File(_) | VolumeSpec::Pool(_) => {
                files.next().expect("each path has had an errand")
            }
        };
        volumes.map(look).collect()
    }
}

pub fn folder_of(volume: &CheckedVolume) -> Option<&FolderRequest> {
    match &volume.spec {
        VolumeSpec::Pool(PoolSpec { place: PoolPlace::Folder(request), .. }) => Some(request),
        _ => None,
    }
}

fn look_at_folder(request: &FolderRequest, state_folder: Option<&Path>) -> Look {
    let checked = FolderPool::new(request.clone(), state_folder.map(Into::into)).check();
    let device = DeviceId::Disk(request.path.metadata().map_or(0, |folder| folder.dev()));
    Look {
        device,
        file: None,
        obstacle: checked.err().map(|error| ("folder", format!("{error:#}"))),
    }
}

fn look_at_file(
    request: &FileRequest,
    state_folder: Option<&Path>,
    occasion: Occasion,
) -> anyhow::Result<Look> {
    let (device, file) = match request.path.metadata() {
        Ok(found) => {
            let (key, bytes) = (FileKey::of(&found), found.is_file().then_some(found.len()));
            let device = if found.is_file() { found.dev() } else { found.rdev() };
            (device, Some(FoundFile { key, bytes, modified: found.modified()? }))
        }
        Err(_) => {
            (request.path.with_file_name(".").metadata().map_or(0, |folder| folder.dev()), None)
        }
    };
    // Where there is a file to open, opening it tells more.
    let obstacle = match file.is_none() || occasion.is_only_asking() {
        true => check(request, state_folder, occasion).err(),
        false => None,
    };
    Ok(Look { device: DeviceId::Disk(device), file, obstacle })
}

fn check(
    request: &FileRequest,
    state_folder: Option<&Path>,
    occasion: Occasion,
) -> Result<(), (&'static str, String)> {
    VolumeSpec::check_file(request, state_folder)
        .map_err(|error| ("file", format!("{error:#}")))?;
    match request.check() {
        // The target that has it open would grow it to its capacity.
        Err(_) if occasion == Occasion::Check && is_being_served(request) => Ok(()),
        checked => checked.map_err(|error| ("capacity", error.to_string())),
    }
}

fn is_being_served(request: &FileRequest) -> bool {
    let is_locked = |file: File| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
    File::open(&request.path).is_ok_and(is_locked)
}
