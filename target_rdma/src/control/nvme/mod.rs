//! NVMe hosts. Towards the rest of the control thread, each controller plays a relay with one client:
//! it has a link's id, opens connections, makes calls and gets answers.
//!
//! | File | Its events |
//! |---|---|
//! | `greeting.rs` | a new queue says who its host is, and proves that |
//! | `subsystem.rs` | a controller asks for its volume |
//! | `association.rs` | a controller's admin queue has a command, or its connection has news |
//! | `activation.rs` | an I/O queue has its first command |
//! | `discovery.rs` | a host asks which subsystems it has |

mod activation;
mod association;
mod discovery;
mod greeting;
mod subsystem;

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use zcstore_control::{ACCEPT_RETRY, PendingHandshakes};
use zcstore_nvme::auth::Host;
use zcstore_nvme::{Exchange, Fabric, Listener, Nqn};
use zcstore_os::host;
use zcstore_protocol::control::link::Answer;
use zcstore_protocol::control::{Cause, Fault, Role};
use zcstore_transport::Route;

use self::association::Association;
use self::greeting::Greeting;
pub use self::subsystem::cache_name;
use super::connection::ConnectionKey;
use super::consequences::present_grant;
use super::relay_link::LinkId;
use super::{Source, Target};
use crate::catalog::Catalog;

/// How many queues may be on their way in. On RDMA, each has pinned up to a MiB.
const MAX_GREETINGS: usize = 256;

/// What the control thread keeps of NVMe.
pub struct Nvme {
    listeners: Vec<Box<dyn Listener>>,
    /// Tells this target's ports from another's that have the same addresses.
    machine: [u8; 16],
    greetings: BTreeMap<LinkId, Greeting>,
    pending: PendingHandshakes<LinkId, IpAddr>,
    associations: BTreeMap<LinkId, Association>,
    by_controller: BTreeMap<u16, LinkId>,
    /// What controllers have yet to be told about their connections.
    answers: VecDeque<(ConnectionKey, Answer)>,
}

/// A host, on one of its queues.
#[derive(Clone)]
pub struct HostOrigin {
    pub nqn: Nqn,
    /// What it has had to prove.
    pub entry: Arc<Host>,
    /// It has come for discovery, and was spared DH-HMAC-CHAP.
    pub is_unproved: bool,
    pub fabric: Fabric,
    pub route: Route,
}

impl HostOrigin {
    /// Whether a catalog serves it on the same terms.
    pub fn check(&self, catalog: &Catalog) -> Result<(), Fault> {
        let why = match catalog.nvme_hosts.get(&self.nqn) {
            _ if self.is_unproved && !catalog.nvme_hosts.open_discovery.contains(&self.nqn) => {
                "no longer has `open_discovery` for this host"
            }
            Some(entry) if *entry == self.entry => return Ok(()),
            Some(entry) if entry.lacks_key => {
                "cannot read this host's key file (`reload --dry-run` says why)"
            }
            Some(_) => "has changed this host's tenant or keys",
            None => "no longer has a [[nvme_host]] for this host",
        };
        Err(Fault::new(Role::Target, Cause::Denied, why))
    }
}

impl fmt::Display for HostOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NVMe host {} at {}", self.nqn, self.route.peer.ip())
    }
}

impl Nvme {
    pub fn new(listeners: Vec<Box<dyn Listener>>) -> Self {
        Self {
            listeners,
            machine: host::lasting_id("nvme"),
            greetings: BTreeMap::new(),
            pending: PendingHandshakes::with_limit(MAX_GREETINGS),
            associations: BTreeMap::new(),
            by_controller: BTreeMap::new(),
            answers: VecDeque::new(),
        }
    }

    /// Keeps an answer for its controller, if it is for one.
    pub fn post(&mut self, key: ConnectionKey, answer: Answer) {
        if self.greetings.contains_key(&key.0) || self.associations.contains_key(&key.0) {
            self.answers.push_back((key, answer));
        }
    }
}

impl Target {
    pub(super) fn listen_for_hosts(&mut self) {
        for (index, listener) in self.nvme.listeners.iter().enumerate() {
            self.reactor.watch(Source::NvmePort(index), listener.event());
        }
    }

    pub(super) fn accept_host(&mut self, index: usize) {
        let Some(listener) = self.nvme.listeners.get_mut(index) else { return };
        let (fabric, hosts) = (listener.port().fabric, &self.catalog.nvme_hosts);
        match listener.accept(hosts) {
            Ok(None) => {}
            Ok(Some((wire, route))) => {
                let (id, deadline) = (self.next_link, self.now + self.settings.control_timeout);
                self.next_link.0 += 1;
                let greeting =
                    Greeting::new(Exchange::new(wire), fabric, route, hosts.clone(), deadline);
                self.reactor.watch(Source::Nvme(id), greeting.event());
                self.nvme.greetings.insert(id, greeting);
                if let Some(displaced) = self.nvme.pending.insert(id, route.peer.ip(), self.now) {
                    self.drop_greeting(displaced);
                }
                self.reactor.revisit(Source::NvmePort(index));
            }
            Err(error) => {
                self.refusals.warn(self.now, format_args!("cannot accept an NVMe queue: {error}"));
                self.reactor.set_deadline(Source::NvmePort(index), Some(self.now + ACCEPT_RETRY));
            }
        }
    }

    pub(super) fn visit_host(&mut self, id: LinkId) {
        match self.nvme.greetings.contains_key(&id) {
            true => self.greet(id),
            false => self.attend(id),
        }
    }

    /// Passes on one of the answers that controllers have been sent. Returns whether there was one.
    pub(super) fn answer_controller(&mut self) -> bool {
        let Some((key, answer)) = self.nvme.answers.pop_front() else { return false };
        match self.nvme.greetings.contains_key(&key.0) {
            true => self.on_subsystem_answer(key.0, answer),
            false => self.on_controller_answer(key, answer),
        }
        true
    }

    /// Ends the controllers of hosts that a new catalog treats differently.
    pub(super) fn review_hosts(&mut self) {
        let changed = self.nvme.associations.iter().filter_map(|(&id, association)| {
            let gain = || {
                let why = "now lets it write, which it learns when it connects again";
                self.has_gained_writing(id)
                    .then(|| Fault::new(Role::Target, Cause::Disconnected, why))
            };
            association.origin.check(&self.catalog).err().or_else(gain).map(|fault| (id, fault))
        });
        for (id, fault) in Vec::from_iter(changed) {
            self.end_association(id, Some(fault));
        }
    }

    /// A controller that stayed read-only would fail the writes that its host's other paths take.
    fn has_gained_writing(&self, id: LinkId) -> bool {
        self.connections_of(id).any(|(connection, _)| {
            let (former, present) = (&connection.grant, present_grant(&self.catalog, connection));
            former.read_only && present.is_ok_and(|present| !present.is_read_only_as(former))
        })
    }

    /// A host sends what it has in flight again, to another target or to this one's next run.
    pub(super) fn dismiss_hosts(&mut self) {
        for (index, listener) in std::mem::take(&mut self.nvme.listeners).iter().enumerate() {
            self.reactor.forget(Source::NvmePort(index), listener.event());
        }
        for id in Vec::from_iter(self.nvme.greetings.keys().copied()) {
            self.drop_greeting(id);
        }
        for id in Vec::from_iter(self.nvme.associations.keys().copied()) {
            self.end_association(id, None);
        }
    }
}
