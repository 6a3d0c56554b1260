//! Set-up of the `verbs` fabric.
//!
//! The target's invitation is its [`Offer`]. The relay picks the pair of addresses, and each
//! queue's address then carries that choice to the target.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use zcstore_os::{Memory, host};
use zcstore_protocol::control::{Blob, Transport, decode, encode};
use zcstore_protocol::{Checked, Depth};
use zcstore_verbs::{
    Domain, Exposed, GlobalRoute, Limits, Mtu, Path, PeerAccess, Registration, Remote, Window,
};

use super::budget::Budget;
use super::landing::Landing;
use super::messenger::{Messenger, Side};
use super::nic::{Nic, Offer, Options};
use super::opening::Opening;
use super::pairing::{self, Candidate};
use super::parts::longest_chain;
use super::pusher::Pusher;
use super::relay_queue::RelayPair;
use super::target_queue::TargetPair;
use crate::push::BUFFER_BYTES;
use crate::{
    Error, LentRegion, Plan, RelayAttachment, RelayFabric, Requester, Result, Route,
    TargetAttachment, TargetFabric, TargetQueue, WriteMode,
};

/// One end of a queue, as the other end is told of it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct QueueAddress {
    number: u32,
    /// Random, so that a late packet for an earlier queue pair of the same number is not taken.
    psn: u32,
}

/// The relay's end, with what it has chosen.
#[derive(Serialize, Deserialize)]
pub struct RelayAddress {
    queue: QueueAddress,
    /// Its candidates are the relay's choice for itself, then for the target.
    offer: Offer,
}

/// What is settled about a connection's path before its queue pairs exist.
#[derive(Clone)]
pub struct Terms {
    path: Path,
    /// Device, port, both addresses and the MTU, for every message about this path.
    pub description: String,
}

impl Terms {
    fn new(end: &End, [ours, theirs]: [Candidate; 2], peer: &Offer) -> Result<Self> {
        let Options { traffic_class, service_level, .. } = end.options;
        let mtu = Mtu::from_bytes(end.offer.mtu.min(peer.mtu));
        let mtu = mtu.ok_or_else(|| Error::Peer(format!("offers an MTU of {}", peer.mtu)))?;
        let is_global = ours.needs_global_route(&theirs)
            || peer.needs_global_route
            || end.offer.needs_global_route;
        let global = GlobalRoute { gid_index: ours.index, gid: theirs.gid, traffic_class };
        let path = Path {
            number: 0,
            lid: peer.lid,
            global: is_global.then_some(global),
            mtu,
            service_level,
            send_psn: 0,
            receive_psn: 0,
            reads_issued: end.reads_issued.min(peer.reads_served),
            reads_served: end.offer.reads_served,
        };
        Ok(Self { path, description: format!("{} {ours} to {theirs}, MTU {mtu}", end.name) })
    }

    pub fn mtu(&self) -> Mtu {
        self.path.mtu
    }

    pub fn path(&self, ours: QueueAddress, theirs: QueueAddress) -> Path {
        Path { number: theirs.number, send_psn: ours.psn, receive_psn: theirs.psn, ..self.path }
    }

    /// Logs a path when it differs from the last connection's.
    fn announce(&self, last: &mut String) {
        if *last != self.description {
            log::info!("RDMA path: {}", self.description);
            last.clone_from(&self.description);
        }
    }
}

/// Our end of one connection.
struct End {
    domain: Arc<Domain>,
    name: String,
    port: u8,
    limits: Limits,
    reads_issued: u8,
    options: Options,
    offer: Offer,
}

impl End {
    fn new(nic: &mut Nic, domain: Arc<Domain>) -> Result<Self> {
        Ok(Self {
            domain,
            name: nic.name(),
            port: nic.port.number,
            limits: nic.device.limits(),
            reads_issued: nic.reads_issued(),
            options: nic.options.clone(),
            offer: nic.offer()?,
        })
    }

    fn queue<Out: crate::Message, In: crate::Message>(
        &self,
        side: Side,
        depth: Depth,
        terms: &Terms,
    ) -> Result<(Messenger<Out, In>, QueueAddress)> {
        let shape = side.shape(self.port, depth, self.limits)?;
        let messenger = Messenger::new(&self.domain, shape, depth, terms)?;
        let psn = u32::from_le_bytes(host::random()?) & 0xFF_FFFF;
        let address = QueueAddress { number: messenger.work.pair().number(), psn };
        Ok((messenger, address))
    }
}

fn blob(value: &impl Serialize) -> Result<Blob> {
    encode(value).map(Blob).map_err(Error::local)
}

/// The `verbs` fabric at a relay.
pub struct VerbsRelay {
    nic: Nic,
    mode: WriteMode,
    last_path: String,
}

impl VerbsRelay {
    /// The fabric on `nic`.
    pub fn new(nic: Nic, mode: WriteMode) -> Self {
        Self { nic, mode, last_path: String::new() }
    }
}

impl RelayFabric for VerbsRelay {
    fn transport(&self) -> Transport {
        Transport::Verbs
    }

    fn attach(&mut self, route: &Route, invitation: &Blob) -> Result<Box<dyn RelayAttachment>> {
        let theirs: Offer = decode(&invitation.0)?;
        let landing_bytes = theirs.landing_bytes / BUFFER_BYTES * BUFFER_BYTES;
        if self.mode == WriteMode::Push && landing_bytes == 0 {
            return Err(Error::peer(
                "takes no pushed writes: its device has no type 2 memory windows, or its --landing-memory is 0; give the relay --write-mode auto",
            ));
        }
        // Its own domain, so that no other connection's queue pair can use its regions' keys.
        let domain = Domain::new(&self.nic.device)?;
        let mut end = End::new(&mut self.nic, domain)?;
        let pair = pairing::choose(&end.offer.candidates, &theirs.candidates, route).ok_or_else(|| {
            Error::Peer(format!(
                "has no RDMA address of the same kind as the relay: it has {}, and the relay's {} \
                 has {}; give both interfaces an address in one network",
                pairing::list(&theirs.candidates),
                end.name,
                pairing::list(&end.offer.candidates),
            ))
        })?;
        let terms = Terms::new(&end, pair, &theirs)?;
        terms.announce(&mut self.last_path);
        end.offer.candidates = pair.into();
        let max_message = end.offer.max_message.min(theirs.max_message);
        Ok(Box::new(AtRelay {
            regions: Vec::new(),
            end,
            terms,
            mode: self.mode,
            landing_bytes,
            max_message,
        }))
    }
}

struct AtRelay {
    regions: Vec<Arc<Exposed>>,
    end: End,
    terms: Terms,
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
    fn path(&self) -> String {
        format!("{} (if a link cannot carry that, try --mtu 1024)", self.terms.description)
    }

    fn export_region(&mut self, region: LentRegion) -> Result<Blob> {
        let file = region.into_memfd()?;
        let region = Exposed::new(&self.end.domain, &file, self.target_access())?;
        let Remote { address, key } = region.remote();
        self.regions.push(Arc::new(region));
        blob(&(address, key))
    }

    fn plan_queue(&mut self, depth: Depth) -> Result<Plan<dyn Requester<Checked>>> {
        let longest_chain = longest_chain(self.max_message)?;
        let side = Side { longest_chain, peer_access: self.target_access() };
        let (messenger, queue) = self.end.queue(side, depth, &self.terms)?;
        let address = blob(&RelayAddress { queue, offer: self.end.offer.clone() })?;
        let pair = RelayPair {
            pair: Opening::new(messenger, address),
            ours: queue,
            terms: self.terms.clone(),
            regions: self.regions.clone(),
            max_message: self.max_message,
            pusher: Pusher::new(self.mode, depth, self.landing_bytes),
        };
        Ok(Box::new(|| Ok(Box::new(pair))))
    }
}

/// The `verbs` fabric at a target.
pub struct VerbsTarget {
    nic: Nic,
    /// One for all connections, since each registration counts against the memlock limit. Nothing
    /// in it can be reached by a peer but through a window.
    domain: Arc<Domain>,
    volumes: Vec<Arc<Registration>>,
    budget: Arc<Budget>,
}

impl VerbsTarget {
    /// The fabric on `nic`, with the memory of each of `volumes` registered once and for all,
    /// and up to `landing_bytes` more for pushed writes.
    pub fn new(nic: Nic, volumes: &[Memory], landing_bytes: u32) -> std::io::Result<Self> {
        let domain = Domain::new(&nic.device)?;
        let register = |memory: &Memory| Registration::new(&domain, memory.clone()).map(Arc::new);
        // Some devices report windows that their provider cannot allocate.
        let has_windows = nic.device.has_windows()
            && Window::new(&domain, Memory::private(BUFFER_BYTES as usize)?).is_ok();
        Ok(Self {
            volumes: volumes.iter().map(register).collect::<std::io::Result<_>>()?,
            budget: Budget::new(if has_windows { landing_bytes } else { 0 }),
            nic,
            domain,
        })
    }
}

impl TargetFabric for VerbsTarget {
    fn transport(&self) -> Transport {
        Transport::Verbs
    }

    fn attach(&mut self, _: &Route) -> Result<(Box<dyn TargetAttachment>, Blob)> {
        let mut end = End::new(&mut self.nic, self.domain.clone())?;
        end.offer.landing_bytes = self.budget.bytes;
        let invitation = blob(&end.offer)?;
        Ok((
            Box::new(AtTarget {
                end,
                volumes: self.volumes.clone(),
                budget: self.budget.clone(),
                regions: Vec::new(),
            }),
            invitation,
        ))
    }
}

struct AtTarget {
    end: End,
    volumes: Vec<Arc<Registration>>,
    budget: Arc<Budget>,
    regions: Vec<Remote>,
}

impl TargetAttachment for AtTarget {
    fn import_region(&mut self, _: u64, handle: &Blob) -> Result<()> {
        let (address, key) = decode(&handle.0)?;
        self.regions.push(Remote { address, key });
        Ok(())
    }

    fn plan_queue(
        &mut self,
        depth: Depth,
        peer: &Blob,
        local: Memory,
    ) -> Result<Plan<dyn TargetQueue>> {
        let RelayAddress { queue: theirs, offer } = decode(&peer.0)?;
        let terms = match offer.candidates[..] {
            [relay, target] if self.end.offer.candidates.contains(&target) => {
                Terms::new(&self.end, [target, relay], &offer)?
            }
            _ => return Err(Error::peer("chose an RDMA address that was not offered")),
        };
        if terms.path.reads_issued == 0 {
            return Err(Error::local("and the relay have no RDMA READ depth in common"));
        }
        let max_message = self.end.offer.max_message.min(offer.max_message);
        let longest_chain = longest_chain(max_message)?;

        let known = self.volumes.iter().find(|it| it.memory().as_ptr() == local.as_ptr());
        let local = match known {
            Some(volume) => volume.clone(),
            None => Arc::new(Registration::new(&self.end.domain, local)?),
        };
        let peer_access = if self.budget.bytes > 0 { PeerAccess::Write } else { PeerAccess::None };
        let (messenger, ours) =
            self.end.queue(Side { longest_chain, peer_access }, depth, &terms)?;
        let mut opening = Opening::new(messenger, blob(&ours)?);
        opening.connect(terms.path(ours, theirs))?;
        let landing = Landing::new(self.end.domain.clone(), self.budget.clone(), depth);
        let pair =
            TargetPair::new(opening, landing, depth, local, self.regions.clone(), max_message);
        Ok(Box::new(|| Ok(Box::new(pair))))
    }
}
