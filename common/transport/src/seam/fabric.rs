//! The control side of the seam between relay and target.

use zcstore_os::Memory;
use zcstore_protocol::control::{Blob, Transport};
use zcstore_protocol::{Checked, Depth};

use crate::{LentRegion, Plan, Requester, Result, Route, TargetQueue};

/// One kind of fabric, at the relay.
pub trait RelayFabric {
    /// Which kind.
    fn transport(&self) -> Transport;

    /// Takes up a target's invitation for one connection.
    fn attach(&mut self, route: &Route, invitation: &Blob) -> Result<Box<dyn RelayAttachment>>;
}

/// What a relay's fabric holds for one connection. It is dropped after the connection's queues,
/// and after the target has let go of its own.
pub trait RelayAttachment {
    /// The way that its queues take, for when one of them gets no answer.
    fn path(&self) -> String;

    /// Lets the target reach the connection's next region, by the handle that is returned.
    fn export_region(&mut self, region: LentRegion) -> Result<Blob>;

    /// Prepares a queue that can use the regions exported so far.
    fn plan_queue(&mut self, depth: Depth) -> Result<Plan<dyn Requester<Checked>>>;
}

/// One kind of fabric, at the target.
pub trait TargetFabric {
    /// Which kind.
    fn transport(&self) -> Transport;

    /// Starts one connection, and returns the invitation for its relay.
    fn attach(&mut self, route: &Route) -> Result<(Box<dyn TargetAttachment>, Blob)>;
}

/// What a target's fabric holds for one connection. It is dropped after the connection's queues.
pub trait TargetAttachment {
    /// Takes the connection's next region.
    fn import_region(&mut self, bytes: u64, handle: &Blob) -> Result<()>;

    /// The regions imported so far, if they are in this process's own memory.
    fn mapped_regions(&self) -> Option<&[Memory]> {
        None
    }

    /// Prepares a queue that moves payload between `local` and the regions imported so far.
    fn plan_queue(
        &mut self,
        depth: Depth,
        peer: &Blob,
        local: Memory,
    ) -> Result<Plan<dyn TargetQueue>>;
}
