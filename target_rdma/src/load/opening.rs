//! The steps of a load that leave a trace on a disk, and how they are taken back.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use zcstore_transport::TargetFabric;
use zcstore_volume::{FileRequest, FileVolume, RbdVolume, Volume};

use super::look::DeviceId;
use super::open_volume::{OpenVolume, Store};
use super::pools;
use crate::catalog::ServedVolume;
use crate::pool_spec::PoolSpec;
use crate::volume_spec::VolumeSpec;

/// Takes its step back when it is dropped. No client has seen the step by then.
#[derive(Default)]
pub struct Undo {
    created: Vec<PathBuf>,
    /// From its former size to its new one.
    extended: Option<(Arc<FileVolume>, Range<u64>)>,
}

/// Opens a file, and creates it if it should be.
pub fn open_file(
    request: &FileRequest,
    state_folder: Option<&Path>,
) -> anyhow::Result<(Arc<FileVolume>, Undo)> {
    let mut undo = Undo::default();
    Ok((Arc::new(VolumeSpec::open(request, state_folder, &mut undo.created)?), undo))
}

/// Makes a file as large as `capacity`, unless it is.
pub fn extend(file: Arc<FileVolume>, capacity: u64) -> anyhow::Result<Undo> {
    let (mut undo, bytes) = (Undo::default(), file.file_bytes()?);
    if bytes < capacity {
        undo.extended = Some((file.clone(), bytes..capacity));
        file.resize_file(capacity)
            .with_context(|| format!("cannot grow its file to {capacity} bytes"))?;
    }
    Ok(undo)
}

/// Gets a volume ready to be served. If it is in a file, that is the next of `files`.
pub fn serve(
    spec: &VolumeSpec,
    device: DeviceId,
    mut files: impl Iterator<Item = anyhow::Result<Arc<FileVolume>>>,
    fabrics: &[Arc<dyn TargetFabric>],
    state_folder: Option<&Path>,
    timeout: Option<Duration>,
) -> anyhow::Result<OpenVolume> {
    let (volume, store): (Arc<dyn Volume>, _) = match spec {
        VolumeSpec::Memory(size, filling) => {
            (Arc::new(VolumeSpec::allocate(*size, filling)?), Store::Memory)
        }
        VolumeSpec::Rbd(request) => {
            let image = RbdVolume::start(request.clone())?;
            timeout.map_or(Ok(()), |timeout| image.wait(false, timeout))?;
            (Arc::new(image), Store::Rbd)
        }
        VolumeSpec::File(_) => {
            let file = files.next().expect("each file has had an errand")?;
            (file.clone(), Store::File(file))
        }
        VolumeSpec::Pool(PoolSpec { place, .. }) => {
            timeout.map_or(Ok(()), |timeout| pools::check_ceph(place, timeout))?;
            let served = ServedVolume::of_pool(place.pool(state_folder));
            return Ok(OpenVolume { served, store: Store::Pool, device });
        }
    };
    let served = ServedVolume::new(volume, fabrics)
        .context("cannot register the volume with the RDMA device")?;
    Ok(OpenVolume { served, store, device })
}

impl Undo {
    /// Keeps the step.
    pub fn dismiss(mut self) {
        (self.created, self.extended) = Default::default();
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        let removed = self.created.iter().map(fs::remove_file);
        // One that has been resized from outside since is left alone.
        let ours = self
            .extended
            .iter()
            .filter(|(file, added)| file.file_bytes().is_ok_and(|bytes| bytes == added.end));
        let restored = ours.map(|(file, added)| file.resize_file(added.start));
        for error in removed.chain(restored).filter_map(Result::err) {
            log::warn!("a file that was created or extended for nothing stays so: {error}");
        }
    }
}
