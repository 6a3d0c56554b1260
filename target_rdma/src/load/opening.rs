//! The steps of a load that leave a trace on a disk, and how they are taken back.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use zcstore_transport::TargetFabric;
use zcstore_volume::{FileVolume, RbdVolume, Volume};

use super::matching::Kept;
use super::open_volume::{OpenVolume, Store};
use crate::catalog::ServedVolume;
use crate::config::CheckedVolume;
use crate::volume_spec::VolumeSpec;

/// Takes its steps back when it is dropped. No client has seen any of them by then.
#[derive(Default)]
pub struct Undo {
    created: Vec<PathBuf>,
    /// Each from its former size to its new one.
    extended: Vec<(Arc<FileVolume>, Range<u64>)>,
}

impl Undo {
    pub fn open(
        &mut self,
        volume: &CheckedVolume,
        state_folder: Option<&Path>,
        fabrics: &[Arc<dyn TargetFabric>],
        timeout: Option<Duration>,
    ) -> anyhow::Result<OpenVolume> {
        let (volume, store): (Arc<dyn Volume>, _) = match &volume.spec {
            VolumeSpec::Memory(size, filling) => {
                (Arc::new(VolumeSpec::allocate(*size, filling)?), Store::Memory(*size))
            }
            VolumeSpec::Rbd(request) => {
                let image = RbdVolume::start(request.clone())?;
                timeout.map_or(Ok(()), |it| image.wait(false, it))?;
                (Arc::new(image), Store::Rbd(request.clone()))
            }
            VolumeSpec::File(request) => {
                let file = Arc::new(VolumeSpec::open(request, state_folder, &mut self.created)?);
                (file.clone(), Store::File(file))
            }
        };
        let served = ServedVolume::new(volume, fabrics)
            .context("cannot register the volume with the RDMA device")?;
        Ok(OpenVolume { served, store })
    }

    pub fn extend(&mut self, Kept { open, capacity }: &Kept) -> anyhow::Result<OpenVolume> {
        if let Store::File(file) = &open.store
            && let bytes = file.file_bytes()?
            && bytes < *capacity
        {
            self.extended.push((file.clone(), bytes..*capacity));
            file.resize_file(*capacity)
                .with_context(|| format!("cannot grow its file to {capacity} bytes"))?;
        }
        Ok(open.clone())
    }

    /// Keeps the steps.
    pub fn dismiss(mut self) {
        self.created.clear();
        self.extended.clear();
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        let removed = self.created.iter().map(fs::remove_file);
        // One that has been resized from outside since is left alone.
        let ours = self
            .extended
            .iter()
            .filter(|(file, added)| file.file_bytes().is_ok_and(|it| it == added.end));
        let restored = ours.map(|(file, added)| file.resize_file(added.start));
        for error in removed.chain(restored).filter_map(Result::err) {
            log::warn!("a file that was created or extended for nothing stays so: {error}");
        }
    }
}
