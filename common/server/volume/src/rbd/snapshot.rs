//! An RBD snapshot, made as `rbd snap create` makes it.
//!
//! Its handle asks whoever has the lock to make the snapshot, and librbd holds the writes there. If
//! the lock is free, the handle takes it for a moment. It has a login of its own, so that every
//! target sees one more `rbd` command in it.

use anyhow::{Context, ensure};
use zcstore_rbd::{Error, Image, ImageName};

use super::fencing;
use super::request::RbdRequest;
use crate::custody::LockState;
use crate::seam::Snapshot;

pub struct RbdSnapshot {
    image: Image,
    name: ImageName,
}

impl RbdSnapshot {
    /// `identity` is that of the image which is being served, unless that has yet to be found.
    pub fn prepare(
        request: &RbdRequest,
        identity: Option<&str>,
        name: &str,
    ) -> anyhow::Result<Self> {
        ensure!(request.name.snapshot.is_none(), "it is a snapshot itself");
        let name = format!("{}@{name}", request.name).parse().ok();
        let name = name.context("a snapshot's name is not empty, and has no / or @")?;
        let mut image = Image::open(&request.log_in()?)?;
        if let Some(identity) = identity {
            image = image.checked_against(identity)?;
        }
        Ok(Self { image, name })
    }

    /// librbd of Ceph 16 cannot break a dead holder's lock with an entry that lasts, and fails.
    fn try_capture(&self) -> Result<(), Error> {
        if let LockState::Abandoned(owner) = fencing::lock_state(&self.image)? {
            fencing::break_lock(&self.image, &owner)?;
        }
        self.image.create_snapshot(self.name.snapshot.as_deref().unwrap_or_default())
    }
}

impl Snapshot for RbdSnapshot {
    fn needs_hold(&self) -> bool {
        false
    }

    fn capture(&mut self) -> anyhow::Result<()> {
        match self.try_capture() {
            // It has waited for a silent holder, which Ceph takes to be dead by now.
            Err(Error::Locked) => Ok(self.try_capture()?),
            made => Ok(made?),
        }
    }

    fn finish(self: Box<Self>) -> anyhow::Result<String> {
        Ok(self.name.to_string())
    }
}
