//! The parts of the target that links and connections share.

use std::time::Instant;

use zcstore_protocol::ConnectionId;
use zcstore_transport::TargetFabric;
use zcstore_worker::{Pool, Throttle};

use crate::task::TargetTask;
use crate::{Catalog, Settings};

/// Names a link, in order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId(pub u64);

/// Whose a queue is.
pub type Owner = (LinkId, ConnectionId);

pub struct Shared {
    /// First, so that workers end before what their queues use is dropped.
    pub workers: Pool<TargetTask, Owner>,
    pub fabrics: Vec<Box<dyn TargetFabric>>,
    pub catalog: Catalog,
    pub settings: Settings,
    /// A connection that opened a queue has ended.
    pub has_served: bool,
    pub refusals: Throttle,
    pub now: Instant,
}
