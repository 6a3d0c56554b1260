//! What one load leaves of a volume for the next to compare with.

use std::path::PathBuf;
use std::sync::Arc;

use zcstore_volume::{FileVolume, RbdRequest};

use super::look::{DeviceId, FoundFile};
use crate::catalog::ServedVolume;
use crate::pool_spec::PoolPlace;
use crate::volume_size::VolumeSize;
use crate::volume_spec::VolumeSpec;

#[derive(Clone)]
pub struct OpenVolume {
    pub served: Arc<ServedVolume>,
    pub store: Store,
    pub device: DeviceId,
}

#[derive(Clone)]
pub enum Store {
    Memory,
    File(Arc<FileVolume>),
    Rbd,
    Pool,
}

/// A volume that could not be opened.
#[derive(Clone)]
pub struct AbsentVolume {
    /// It only says why.
    pub stand_in: Arc<ServedVolume>,
    /// What was at its path.
    pub file: Option<FoundFile>,
}

/// A volume of the configuration that is being served.
#[derive(Clone)]
pub struct LoadedVolume {
    pub place: Place,
    pub state: Result<OpenVolume, AbsentVolume>,
}

impl LoadedVolume {
    pub fn served(&self) -> &Arc<ServedVolume> {
        self.state.as_ref().map_or_else(|absent| &absent.stand_in, |open| &open.served)
    }
}

/// Where a configuration says that a volume is.
#[derive(Clone, PartialEq)]
pub enum Place {
    Memory(VolumeSize),
    File(PathBuf),
    Rbd(RbdRequest),
    Pool(PoolPlace),
}

impl Place {
    pub fn of(spec: &VolumeSpec) -> Self {
        match spec {
            VolumeSpec::Memory(size, _) => Self::Memory(*size),
            VolumeSpec::File(request) => Self::File(request.path.clone()),
            VolumeSpec::Rbd(request) => Self::Rbd(request.clone()),
            VolumeSpec::Pool(spec) => Self::Pool(spec.place.clone()),
        }
    }
}
