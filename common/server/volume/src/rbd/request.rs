//! Which image a user has asked for.

use std::sync::Arc;

use zcstore_rbd::{Client, Error, Image, ImageName, Login};

/// What a user has asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RbdRequest {
    /// Which image.
    pub name: ImageName,
    /// Of which cluster.
    pub login: Login,
    /// The preferred request size.
    pub block_size: u32,
    /// Whether to serve its bytes as they are, whatever they look like.
    pub is_raw: bool,
}

impl RbdRequest {
    /// Finds the image, waiting for the cluster. Returns its size, and whether it can have writers.
    pub fn probe(&self) -> Result<(u64, bool), Error> {
        let image = Image::open_unwatched(&self.log_in()?)?;
        image.check_settings()?;
        Ok((image.bytes()?, image.has_lock()?))
    }

    pub(super) fn log_in(&self) -> Result<Arc<Client>, Error> {
        Client::connect(&self.login, &self.name).map(Arc::new)
    }
}
