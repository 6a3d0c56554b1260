//! A pool, as `--pool` and `--config` both describe it.

use std::path::{Path, PathBuf};

use zcstore_protocol::control::check_part;
use zcstore_volume::{CephPool, FolderPool, FolderRequest, Pool, RbdRequest};

#[derive(Clone)]
pub struct PoolSpec {
    pub place: PoolPlace,
    /// The limit on the total size of its volumes.
    pub max_bytes: Option<u64>,
}

#[derive(Clone, PartialEq)]
pub enum PoolPlace {
    Folder(FolderRequest),
    /// The request names no image.
    Rbd(RbdRequest),
}

impl PoolPlace {
    /// This touches no storage.
    pub fn pool(&self, state_folder: Option<&Path>) -> Box<dyn Pool> {
        match self.clone() {
            Self::Folder(request) => {
                Box::new(FolderPool::new(request, state_folder.map(Into::into)))
            }
            Self::Rbd(request) => Box::new(CephPool::new(request)),
        }
    }

    /// The key of the configuration that gives it, and that key's value.
    pub fn as_written(&self) -> (&'static str, String) {
        match self {
            Self::Folder(request) => ("folder", request.path.display().to_string()),
            Self::Rbd(request) => ("rbd", request.name.to_string().trim_end_matches('/').into()),
        }
    }
}

/// The value of `--pool`.
pub fn parse_flag(text: &str) -> Result<(String, PathBuf), String> {
    let parts = text.split_once('=').filter(|(_, folder)| !folder.is_empty());
    let (name, folder) = parts.ok_or("expected NAME=FOLDER, as in vms=/srv/vms")?;
    check_part("pool", name).map(|()| (name.into(), folder.into()))
}
