//! The control side of the seam between relay and target.
//!
//! Attaching, adding a region, planning a queue and dropping any of these may block. A role does
//! them on background threads, one at a time for each connection.

use std::sync::Arc;
use std::time::Duration;

use zcstore_os::{Event, Memory};
use zcstore_protocol::control::{Blob, Transport};
use zcstore_protocol::{Checked, Depth};

use crate::{
    FabricRegion, LentRegion, MovableQueue, Plan, Requester, Result, Route, TargetQueue,
    VolumeRegistration,
};

/// One kind of fabric, at the relay.
pub trait RelayFabric: Send + Sync {
    /// Which kind.
    fn transport(&self) -> Transport;

    /// Signals when its device has failed, so that its attachments must be checked.
    fn failure_event(&self) -> Option<Event<'_>> {
        None
    }

    /// Takes up a target's invitation for one connection.
    fn attach(
        &self,
        route: &Route,
        invitation: &Blob,
        io_timeout: Duration,
    ) -> Result<Arc<dyn RelayAttachment>>;
}

/// What a relay's fabric holds for one connection. It is dropped after the connection's queues,
/// and after the target has let go of its own.
pub trait RelayAttachment: Send + Sync {
    /// Fails once its device has. The connection must then end, so that the device can be closed.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// The way that its queues take, for when one of them gets no answer.
    fn path(&self) -> String;

    /// Lets the target reach a region, by the handle that is returned.
    fn export_region(&self, region: LentRegion) -> Result<(FabricRegion, Blob)>;

    /// Makes a queue that is tied to no thread.
    fn create_queue(&self, _depth: Depth) -> Result<Box<MovableQueue>> {
        Err(crate::Error::local("has a fabric that only a relay can use"))
    }

    /// Prepares a queue that stays on one worker.
    fn plan_queue(&self, depth: Depth) -> Result<Plan<dyn Requester<Checked>>> {
        let queue = self.create_queue(depth)?;
        Ok(Box::new(|| Ok(queue)))
    }
}

/// One kind of fabric, at the target.
pub trait TargetFabric: Send + Sync {
    /// Which kind.
    fn transport(&self) -> Transport;

    /// Signals when its device has failed, so that its attachments must be checked.
    fn failure_event(&self) -> Option<Event<'_>> {
        None
    }

    /// Registers a volume's memory once for all its queues, if this fabric has a device to tell.
    fn register_volume(&self, _pages: &Memory) -> std::io::Result<Option<VolumeRegistration>> {
        Ok(None)
    }

    /// Starts one connection, and returns the invitation for its relay.
    fn attach(
        &self,
        route: &Route,
        io_timeout: Duration,
    ) -> Result<(Arc<dyn TargetAttachment>, Blob)>;
}

/// What a target's fabric holds for one connection. It is dropped after the connection's queues.
pub trait TargetAttachment: Send + Sync {
    /// Fails once its device has. The connection must then end, so that the device can be closed.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Whether its regions are [mapped](FabricRegion::Mapped), so that a volume can reach them.
    fn maps_regions(&self) -> bool {
        false
    }

    /// Drops whatever came with a call that is refused.
    fn discard_call(&self) {}

    /// Takes a region.
    fn import_region(&self, bytes: u64, handle: &Blob) -> Result<FabricRegion>;

    /// Prepares a queue that moves payload between `local` and the regions. Only a fabric that
    /// maps regions is ever given no memory, and then no transfers either.
    fn plan_queue(
        &self,
        depth: Depth,
        peer: &Blob,
        local: Option<Memory>,
    ) -> Result<Plan<dyn TargetQueue>>;
}

/// The memory of a queue on a fabric that does not map regions.
pub(crate) fn required(local: Option<Memory>) -> Result<Memory> {
    local.ok_or_else(|| crate::Error::local("planned a queue with no memory for its payload"))
}
