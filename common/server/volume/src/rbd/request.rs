//! Which image a user has asked for.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use zcstore_os::spawn_thread;
use zcstore_rbd::{Client, Error, Image, ImageName, Login};

use super::fitness;

/// librbd waits without end for a pool that has too few OSDs.
const CHECK_TIMEOUT: Duration = Duration::from_secs(15);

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

/// What a target would make of an image that it can serve.
#[derive(Debug)]
pub struct RbdReport {
    /// Its size.
    pub bytes: u64,
    /// Why it would refuse writers, if it would.
    pub why_read_only: Option<String>,
}

impl RbdRequest {
    /// Makes the checks that a target would, and changes nothing. This waits for a few seconds at most.
    pub fn check(&self) -> anyhow::Result<RbdReport> {
        let (request, (tell, told)) = (self.clone(), mpsc::channel());
        spawn_thread("rbd-check", move || drop(tell.send(request.examine())))?;
        Ok(told.recv_timeout(CHECK_TIMEOUT).unwrap_or(Err(Error::NoAnswer(CHECK_TIMEOUT)))?)
    }

    fn examine(&self) -> Result<RbdReport, Error> {
        let image = Image::open_for_reading(&self.log_in()?)?;
        fitness::check_header(&image)?;
        fitness::check_data(&image, self.is_raw)?;
        let why_read_only = match image.check_writable() {
            Err(Error::OnlyReadable(why)) => Some(why),
            checked => checked.map(|()| None)?,
        };
        Ok(RbdReport { bytes: image.bytes()?, why_read_only })
    }

    pub(super) fn log_in(&self) -> Result<Arc<Client>, Error> {
        Client::connect(&self.login, &self.name).map(Arc::new)
    }
}
