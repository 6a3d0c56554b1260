//! Set-up of the `verbs` fabric at a relay.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use zcstore_os::Event;
use zcstore_protocol::control::{Blob, Transport, decode};
use zcstore_protocol::{Depth, IdTable};
use zcstore_verbs::{Domain, Exposed, PeerAccess, Remote};

use super::end::End;
use super::messenger::Side;
use super::nic::{Nic, PortOffer};
use super::opening::Opening;
use super::pairing;
use super::parts::longest_chain;
use super::path::{PathSettings, RelayAddress, blob};
use super::pusher::Pusher;
use super::relay_queue::RelayPair;
use super::watched_nic::{WatchedNic, check};
use crate::push::BUFFER_BYTES;
use crate::{
    Error, FabricRegion, LentRegion, MovableQueue, RelayAttachment, RelayFabric, Result, Route,
    WriteMode,
};

/// The `verbs` fabric at a relay.
pub struct VerbsRelay {
    nic: WatchedNic,
    mode: WriteMode,
    last_path: Mutex<String>,
}

impl VerbsRelay {
    /// The fabric on `nic`.
    pub fn new(nic: Nic, mode: WriteMode) -> std::io::Result<Self> {
        Ok(Self { nic: WatchedNic::start(nic, || ())?, mode, last_path: Mutex::default() })
    }

    /// Logs a path when it differs from the last connection's.
    fn announce(&self, PathSettings { description, .. }: &PathSettings) {
        let mut last = self.last_path.lock().unwrap_or_else(PoisonError::into_inner);
        if *last != *description {
            log::info!("RDMA path: {description}");
            last.clone_from(description);
        }
    }
}

impl RelayFabric for VerbsRelay {
    fn transport(&self) -> Transport {
        Transport::Verbs
    }

    fn failure_event(&self) -> Option<Event<'_>> {
        Some(self.nic.event())
    }

    fn attach(
        &self,
        route: &Route,
        invitation: &Blob,
        io_timeout: Duration,
    ) -> Result<Arc<dyn RelayAttachment>> {
        let theirs: PortOffer = decode(&invitation.0)?;
        let landing_bytes = theirs.landing_bytes / BUFFER_BYTES * BUFFER_BYTES;
        if self.mode == WriteMode::Push && landing_bytes == 0 {
            return Err(Error::peer(
                "takes no pushed writes: its device has no type 2 memory windows, or its --landing-memory is 0; use --write-mode auto",
            ));
        }
        // Its own domain, so that no other connection's queue pair can use its regions' keys.
        let mut end = self.nic.with(|nic| End::new(nic, Domain::new(&nic.device)?, io_timeout))?;
        let pair = pairing::choose(&end.offer.candidates, &theirs.candidates, route).ok_or_else(|| {
            Error::Peer(format!(
                "has no RDMA address of the same kind as this end: it has {}, and this end's {} \
                 has {}; give both interfaces an address in one network",
                pairing::list(&theirs.candidates),
                end.name,
                pairing::list(&end.offer.candidates),
            ))
        })?;
        let settings = end.path_to(pair, &theirs)?;
        self.announce(&settings);
        end.offer.candidates = pair.into();
        let max_message = end.offer.max_message.min(theirs.max_message);
        Ok(Arc::new(AtRelay { end, settings, mode: self.mode, landing_bytes, max_message }))
    }
}

struct AtRelay {
    end: End,
    settings: PathSettings,
    mode: WriteMode,
    landing_bytes: u32,
    max_message: u32,
}

impl AtRelay {
    /// A target that is pushed every write has no business reading.
    fn target_access(&self) -> PeerAccess {
        if self.mode == WriteMode::Push { PeerAccess::Write } else { PeerAccess::ReadWrite }
    }
}

impl RelayAttachment for AtRelay {
    fn check(&self) -> Result<()> {
        check(self.end.domain.device())
    }

    fn path(&self) -> String {
        format!("{} (if a link cannot carry that, try --mtu 1024)", self.settings.description)
    }

    fn export_region(&self, region: LentRegion) -> Result<(FabricRegion, Blob)> {
        let file = region.into_memfd()?;
        let region = Exposed::new(&self.end.domain, &file, self.target_access())?;
        let Remote { address, key } = region.remote();
        Ok((FabricRegion::Exposed(Arc::new(region)), blob(&(address, key))?))
    }

    fn create_queue(&self, depth: Depth) -> Result<Box<MovableQueue>> {
        let longest_chain = longest_chain(self.max_message)?;
        let side = Side {
            longest_chain,
            max_message: self.max_message,
            peer_access: self.target_access(),
        };
        let (messenger, queue) = self.end.queue(side, depth, &self.settings)?;
        let address = blob(&RelayAddress { queue, offer: self.end.offer.clone() })?;
        let pair = RelayPair {
            pair: Opening::new(messenger, address),
            ours: queue,
            settings: self.settings.clone(),
            regions: IdTable::default(),
            max_message: self.max_message,
            pusher: Pusher::new(self.mode, depth, self.landing_bytes),
        };
        Ok(Box::new(pair))
    }
}
