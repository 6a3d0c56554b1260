//! An RBD snapshot, made as `rbd snap create` makes it.
//!
//! Its handle asks whoever has the lock to make the snapshot, and librbd holds the writes there. If
//! the lock is free, the handle takes it for a moment. It has a login of its own, so that every
//! target sees one more `rbd` command in it.

use anyhow::{Context, ensure};
use zcstore_rbd::{Image, ImageName};

use super::fencing;
use super::request::RbdRequest;
use crate::progress::Progress;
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
}

impl Snapshot for RbdSnapshot {
    fn needs_hold(&self) -> bool {
        false
    }

    fn capture(&mut self) -> anyhow::Result<()> {
        let name = self.name.snapshot.as_deref().unwrap_or_default();
        Ok(fencing::past_dead_holder(&self.image, || self.image.create_snapshot(name))?)
    }

    fn finish(self: Box<Self>, _: &Progress) -> anyhow::Result<String> {
        Ok(self.name.to_string())
    }
}
