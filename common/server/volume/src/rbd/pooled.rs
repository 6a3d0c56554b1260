//! What commands do to an image of a pool while it is open. Each has a login of its own, so that every
//! target sees one more `rbd` command in it.

use std::time::Duration;

use zcstore_protocol::control::Name;
use zcstore_protocol::control::pool::{LimitChange, Limits};
use zcstore_rbd::Image;

use super::session::Command;
use super::{RbdVolume, fencing, records};
use crate::custody::Problem;
use crate::pool::{Label, PoolVolume};
use crate::seam::{Snapshot, Volume};

/// librbd waits without end for a pool that has too few OSDs.
pub const PATIENCE: Duration = Duration::from_secs(15);
/// A target that is silent for longer reads the limits when it next looks at the image.
const NOTICE_TIME: Duration = Duration::from_secs(1);

impl RbdVolume {
    fn change(
        &self,
        change: impl FnOnce(&Image) -> Result<(), zcstore_rbd::Error>,
    ) -> Result<(), Problem> {
        let identity = self.status.state().image.as_ref().map(|image| image.identity.clone());
        change(
            &Image::open(&self.request.log_in()?)?
                .checked_against(&identity.unwrap_or_default())?,
        )?;
        self.send(Command::Refresh);
        self.prepare(false, PATIENCE)
    }
}

impl PoolVolume for RbdVolume {
    fn limits(&self) -> Limits {
        self.status.state().limits
    }

    fn change_limits(&self, change: LimitChange) -> Result<(), Problem> {
        self.change(|image| {
            let header = image.header()?;
            let label = records::read_label(&header)?;
            records::store_label(
                &header,
                &Label { limits: change.applied_to(label.limits), ..label },
            )?;
            image.announce_change(NOTICE_TIME)
        })
    }

    fn grow_to(&self, bytes: u64) -> Result<(), Problem> {
        self.change(|image| fencing::past_dead_holder(image, || image.grow(bytes)))
    }

    fn start_snapshot(&self, name: &Name) -> Result<Box<dyn Snapshot>, Problem> {
        Ok(self.prepare_snapshot(name.snapshot().unwrap_or_default())?)
    }
}
