//! What one load leaves of a volume for the next to compare with.

use std::sync::Arc;

use zcstore_volume::{FileVolume, RbdRequest};

use crate::catalog::ServedVolume;
use crate::volume_size::VolumeSize;

#[derive(Clone)]
pub struct OpenVolume {
    pub served: Arc<ServedVolume>,
    pub store: Store,
}

#[derive(Clone)]
pub enum Store {
    Memory(VolumeSize),
    File(Arc<FileVolume>),
    Rbd(RbdRequest),
}
