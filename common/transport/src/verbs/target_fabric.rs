//! Set-up of the `verbs` fabric at a target.

use std::sync::Arc;
use std::time::Duration;

use zcstore_os::{Event, Memory};
use zcstore_protocol::Depth;
use zcstore_protocol::control::{Blob, Transport, decode};
use zcstore_verbs::{PeerAccess, Remote, Window};

use super::budget::Budget;
use super::end::End;
use super::landing::Landing;
use super::messenger::Side;
use super::nic::Nic;
use super::opening::Opening;
use super::parts::longest_chain;
use super::path::{RelayAddress, blob};
use super::target_memory::TargetMemory;
use super::target_queue::TargetPair;
use super::watched_nic::{WatchedNic, check};
use crate::push::BUFFER_BYTES;

use crate::seam::fabric::required;
use crate::{
    Error, FabricRegion, Plan, Result, Route, TargetAttachment, TargetFabric, TargetQueue,
    VolumeRegistration,
};

/// The `verbs` fabric at a target.
pub struct VerbsTarget {
    nic: WatchedNic,
    memory: Arc<TargetMemory>,
    budget: Arc<Budget>,
}

impl VerbsTarget {
    /// The fabric on `nic`, with up to `landing_bytes` of memory for pushed writes.
    pub fn new(nic: Nic, landing_bytes: u32) -> std::io::Result<Self> {
        let memory = Arc::new(TargetMemory::new());
        let domain = memory.domain(&nic.device).map_err(std::io::Error::other)?;
        // Some devices report windows that their provider cannot allocate.
        let has_windows = nic.device.has_windows()
            && Window::new(&domain, Memory::private(BUFFER_BYTES as usize)?).is_ok();
        let watched = memory.clone();
        let nic = WatchedNic::start(nic, move || watched.release_failed())?;
        Ok(Self { nic, memory, budget: Budget::new(if has_windows { landing_bytes } else { 0 }) })
    }
}

impl TargetFabric for VerbsTarget {
    fn transport(&self) -> Transport {
        Transport::Verbs
    }

    fn failure_event(&self) -> Option<Event<'_>> {
        Some(self.nic.event())
    }

    fn register_volume(&self, pages: &Memory) -> std::io::Result<Option<VolumeRegistration>> {
        self.memory
            .add_volume(self.nic.with(|nic| self.memory.domain(&nic.device)).ok(), pages)
            .map(Some)
    }

    fn attach(&self, _: &Route, io_timeout: Duration) -> Result<(Arc<dyn TargetAttachment>, Blob)> {
        let mut end =
            self.nic.with(|nic| End::new(nic, self.memory.domain(&nic.device)?, io_timeout))?;
        end.offer.landing_bytes = self.budget.bytes;
        let invitation = blob(&end.offer)?;
        Ok((
            Arc::new(AtTarget { end, memory: self.memory.clone(), budget: self.budget.clone() }),
            invitation,
        ))
    }
}

struct AtTarget {
    end: End,
    memory: Arc<TargetMemory>,
    budget: Arc<Budget>,
}

impl TargetAttachment for AtTarget {
    fn check(&self) -> Result<()> {
        check(self.end.domain.device())
    }

    fn import_region(&self, _: u64, handle: &Blob) -> Result<FabricRegion> {
        let (address, key) = decode(&handle.0)?;
        Ok(FabricRegion::Remote(Remote { address, key }))
    }

    fn plan_queue(
        &self,
        depth: Depth,
        peer: &Blob,
        local: Option<Memory>,
    ) -> Result<Plan<dyn TargetQueue>> {
        let local = required(local)?;
        let RelayAddress { queue: theirs, offer } = decode(&peer.0)?;
        let settings = match offer.candidates[..] {
            [relay, target] if self.end.offer.candidates.contains(&target) => {
                self.end.path_to([target, relay], &offer)?
            }
            _ => return Err(Error::peer("chose an RDMA address that was not offered")),
        };
        if settings.path.reads_issued == 0 {
            return Err(Error::local("and its peer have no RDMA READ depth in common"));
        }
        let max_message = self.end.offer.max_message.min(offer.max_message);
        let longest_chain = longest_chain(max_message)?;

        let local = self.memory.register(&self.end.domain, local)?;
        let peer_access = if self.budget.bytes > 0 { PeerAccess::Write } else { PeerAccess::None };
        let (messenger, ours) =
            self.end.queue(Side { longest_chain, max_message, peer_access }, depth, &settings)?;
        let mut opening = Opening::new(messenger, blob(&ours)?);
        opening.connect(settings.path(ours, theirs))?;
        let landing = Landing::new(self.end.domain.clone(), self.budget.clone(), depth);
        let pair = TargetPair::new(opening, landing, depth, local, max_message);
        Ok(Box::new(|| Ok(Box::new(pair))))
    }
}
