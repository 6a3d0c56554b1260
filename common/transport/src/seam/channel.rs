//! The control side of the seam between initiator and relay.

use std::io;

use zcstore_os::{Event, Region, SealedFile};
use zcstore_protocol::control::Blob;
use zcstore_protocol::{Depth, RegionId, Request};

use crate::{Pipe, Plan, Requester, Responder, Result};

/// An initiator's end of a channel.
pub trait InitiatorChannel: Pipe + Send {
    /// Makes `region` reachable, and returns the handle to send in the next message.
    fn export_region(&mut self, id: RegionId, region: &Region) -> Result<Blob>;

    /// Undoes [`Self::export_region`], once the relay has refused the region or let go of it.
    fn withdraw_region(&mut self, _id: RegionId) {}

    /// Prepares a queue, whose address goes in the next message.
    fn plan_queue(&mut self, depth: Depth) -> Result<Plan<dyn Requester<Request>>>;
}

/// Accepts the initiators of one channel name.
pub trait ChannelListener {
    /// The next initiator that is waiting. One that is not allowed in fails at its first message.
    fn accept(&mut self) -> io::Result<Option<Box<dyn RelayChannel>>>;

    /// Signals when one is waiting. Without one, it has to be polled.
    fn event(&self) -> Option<Event<'_>>;
}

/// A relay's end of one initiator's channel.
pub trait RelayChannel: Pipe {
    /// Who the initiator is, for the log.
    fn peer(&self) -> String;

    /// Finds and checks the region that the last message lent.
    fn import_region(&mut self, bytes: u64, handle: &Blob) -> Result<LentRegion>;

    /// Prepares the other end of the queue that the last message named.
    fn plan_queue(&mut self, depth: Depth, peer: &Blob) -> Result<Plan<dyn Responder>>;
}

/// An initiator's region on its way from the relay's channel to its fabric. The relay's own logic
/// has no way to the bytes.
#[derive(Debug)]
pub enum LentRegion {
    /// From the software channel.
    Memfd(SealedFile),
    /// From the Comch channel.
    #[cfg(feature = "doca")]
    Doca(std::sync::Arc<zcstore_doca::Map>),
}

impl LentRegion {
    /// The region as every fabric but `doca` needs it.
    pub fn into_memfd(self) -> Result<SealedFile> {
        match self {
            Self::Memfd(file) => Ok(file),
            #[cfg(feature = "doca")]
            Self::Doca(_) => Err(crate::Error::local("can use only the doca fabric behind Comch")),
        }
    }
}
