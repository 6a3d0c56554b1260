//! Keeps one tenant from using up what another needs, with no setting at all.
//!
//! A tenant may always have an equal part of each resource. Beyond that, it may hold up to three
//! times what is still free, as a switch's ports share its buffer. So a greedy tenant stops at
//! three quarters, the next at three quarters of the rest, and something is always left.
//!
//! What is held for no tenant yet has no equal part, and stops at a quarter.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use zcstore_os::host;
use zcstore_protocol::Depth;
use zcstore_protocol::control::{Cause, Fault, Role, Transport};
use zcstore_protocol::limits::MAX_CONNECTIONS;

use crate::Holdings;
use crate::handshakes::most_pending;

const TIMES_WHAT_IS_FREE: u64 = 3;

/// The lower half of the smallest address space that Linux gives a 64-bit server.
const ADDRESS_SPACE: u64 = 1 << 46;

/// The most that something takes of each resource, on any fabric.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    connections: u64,
    descriptors: u64,
    mappings: u64,
    memory: u64,
    address_space: u64,
    pinned: u64,
    holdings: Holdings,
}

const RESOURCES: [&str; 6] = [
    "connections",
    "descriptors",
    "memory mappings",
    "bytes of memory",
    "bytes of address space",
    "bytes of pinned memory",
];

type Amounts = [u64; RESOURCES.len()];

impl Footprint {
    /// An initiator's channel at a relay, or a link at a target.
    pub fn peer() -> Self {
        Self { connections: 1, descriptors: 1, ..Self::default() }
    }

    /// A volume at a target: a file, or this many bytes of memory.
    pub fn volume(memory_bytes: Option<u64>) -> Self {
        match memory_bytes {
            Some(memory) => Self { memory, ..Self::default() },
            None => Self { descriptors: 2, ..Self::default() },
        }
    }

    /// A relay's listener for one channel.
    pub fn listener() -> Self {
        Self { descriptors: 1, ..Self::default() }
    }

    /// The same, counted as one of its tenant's connections.
    pub fn with_connection(self) -> Self {
        Self { holdings: Holdings { connections: 1, ..self.holdings }, ..self }
    }

    /// What it counts as against a [`Quota`](crate::Quota).
    pub fn holdings(self) -> Holdings {
        self.holdings
    }

    /// A connection's hold on its fabric.
    pub fn attachment(transport: Transport) -> Self {
        Self {
            descriptors: (transport == Transport::Shm).into(),
            memory: 4 << 10,
            ..Self::default()
        }
    }

    /// A region. Its memory is the initiator's, and only one end of each fabric maps it.
    pub fn region(bytes: u64, role: Role, transport: Transport) -> Self {
        let lent = Self {
            holdings: Holdings { lent_bytes: bytes, ..Holdings::default() },
            ..Self::default()
        };
        let mapped = Self { descriptors: 1, mappings: 1, address_space: bytes, ..lent };
        match (role, transport) {
            (Role::Target, Transport::Shm) | (Role::Relay, Transport::Tcp) => mapped,
            (Role::Relay, Transport::Verbs) => Self { pinned: bytes, ..mapped },
            _ => lent,
        }
    }

    /// A queue, with `buffer_bytes` for payload.
    pub fn queue(depth: Depth, buffer_bytes: u64, transport: Transport) -> Self {
        let records = if transport == Transport::Tcp {
            zcstore_transport::tcp::RECORD_BUFFER_BYTES as u64
        } else {
            0
        };
        let memory = Self::queue_heap_bytes(depth) + records + buffer_bytes;
        let pinned = if transport == Transport::Verbs { buffer_bytes } else { 0 };
        let holdings = Holdings { queues: 1, ..Holdings::default() };
        Self {
            connections: 0,
            descriptors: 3,
            mappings: 5,
            memory,
            address_space: memory,
            pinned,
            holdings,
        }
    }

    /// The most that building a queue allocates on the heap.
    pub fn queue_heap_bytes(depth: Depth) -> u64 {
        (32 << 10) + 768 * depth.credits() as u64
    }

    fn amounts(self) -> Amounts {
        let Self { connections, descriptors, mappings, memory, address_space, pinned, .. } = self;
        [connections, descriptors, mappings, memory, address_space, pinned]
    }
}

/// What each tenant of one server holds.
pub struct FairShare {
    role: Role,
    /// What there was to share at the start. The limit on descriptors is read anew each time.
    totals: Footprint,
    own_descriptors: u64,
    accounts: Arc<Mutex<Accounts>>,
}

#[derive(Clone, Copy)]
enum Share {
    Tenant,
    Unassigned,
}

#[derive(Debug, Default)]
struct Accounts {
    all: Amounts,
    by_holder: BTreeMap<Arc<str>, (Amounts, Holdings)>,
}

/// Counts against its holder until it is dropped.
#[derive(Debug)]
pub struct Charge {
    accounts: Arc<Mutex<Accounts>>,
    holder: Arc<str>,
    cost: Footprint,
}

impl FairShare {
    /// Shares out what this process has left. Call it once the server has opened all of its own.
    pub fn new(role: Role) -> Self {
        let mapped = host::kibibytes("/proc/self/status", "VmSize:").unwrap_or(0);
        let totals = Footprint {
            connections: MAX_CONNECTIONS as u64,
            descriptors: 0,
            // The rest is for threads, libraries and the allocator.
            mappings: host::mapping_limit() * 7 / 8,
            memory: host::kibibytes("/proc/meminfo", "MemAvailable:").unwrap_or(u64::MAX),
            address_space: host::address_space_limit()
                .unwrap_or(ADDRESS_SPACE)
                .saturating_sub(mapped),
            pinned: zcstore_verbs::memlock_limit().unwrap_or(u64::MAX),
            holdings: Holdings::default(),
        };
        Self { role, totals, own_descriptors: host::descriptors_in_use(), accounts: Arc::default() }
    }

    /// The server has opened something of its own since it started.
    pub fn add_own(&mut self, cost: Footprint) {
        self.own_descriptors += cost.descriptors;
        self.totals.memory = self.totals.memory.saturating_sub(cost.memory);
    }

    /// It has closed something of its own.
    pub fn remove_own(&mut self, cost: Footprint) {
        self.own_descriptors = self.own_descriptors.saturating_sub(cost.descriptors);
        self.totals.memory = self.totals.memory.saturating_add(cost.memory);
    }

    /// What `holder` has now, with what is still being opened or released.
    pub fn holdings(&self, holder: &str) -> Holdings {
        lock(&self.accounts).by_holder.get(holder).map(|it| it.1).unwrap_or_default()
    }

    /// Adds `cost` to what `holder` has, unless that is more than the share of one of `tenants`.
    /// A server's only tenant is never refused here, but by the system itself.
    pub fn charge(
        &self,
        holder: &Arc<str>,
        cost: Footprint,
        tenants: usize,
    ) -> Result<Charge, Fault> {
        self.charge_within(self.totals(), holder, cost, Share::Tenant, tenants as u64)
    }

    /// The same for a `holder` that is no tenant, and that a tenant can fill besides its own share.
    pub fn charge_unassigned(
        &self,
        holder: &Arc<str>,
        cost: Footprint,
        tenants: usize,
    ) -> Result<Charge, Fault> {
        self.charge_within(self.totals(), holder, cost, Share::Unassigned, tenants as u64)
    }

    fn totals(&self) -> Footprint {
        let descriptors =
            host::descriptor_limit().saturating_sub(self.own_descriptors + most_pending());
        Footprint { descriptors, ..self.totals }
    }

    fn charge_within(
        &self,
        totals: Footprint,
        holder: &Arc<str>,
        cost: Footprint,
        share: Share,
        tenants: u64,
    ) -> Result<Charge, Fault> {
        let (amounts, mut accounts) = (cost.amounts(), lock(&self.accounts));
        let (held, _) = accounts.by_holder.get(holder).copied().unwrap_or_default();
        for (index, total) in totals.amounts().into_iter().enumerate() {
            let (held, more) = (held[index], amounts[index]);
            let free = total.saturating_sub(accounts.all[index] + more);
            let most = match share {
                Share::Tenant => {
                    (total / tenants.max(1)).max(free.saturating_mul(TIMES_WHAT_IS_FREE))
                }
                Share::Unassigned => free.div_ceil(TIMES_WHAT_IS_FREE),
            };
            if tenants > 1 && more > 0 && held + more > most {
                let reason = format_args!(
                    "keeps the rest of its {total} {} for other tenants: {holder} has {held}, and \
                     asks for {more} more; close something, or raise the server's limit",
                    RESOURCES[index]
                );
                return Err(Fault::new(self.role, Cause::Shortage, reason));
            }
        }
        accounts.change(holder, cost, u64::saturating_add);
        Ok(Charge { accounts: self.accounts.clone(), holder: holder.clone(), cost })
    }
}

impl Accounts {
    fn change(&mut self, holder: &Arc<str>, cost: Footprint, apply: fn(u64, u64) -> u64) {
        let (amounts, account) =
            (cost.amounts(), self.by_holder.entry(holder.clone()).or_default());
        for sums in [&mut account.0, &mut self.all] {
            *sums = std::array::from_fn(|index| apply(sums[index], amounts[index]));
        }
        account.1 = account.1.combine(cost.holdings, apply);
        if *account == Default::default() {
            self.by_holder.remove(holder);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        lock(&self.accounts).change(&self.holder, self.cost, u64::saturating_sub);
    }
}

fn lock(accounts: &Mutex<Accounts>) -> MutexGuard<'_, Accounts> {
    accounts.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes connections, out of 1000, until it is refused.
    fn take_all(share: &FairShare, holder: &str, tenants: u64) -> Vec<Charge> {
        let totals = Footprint { connections: 1000, descriptors: u64::MAX, ..Footprint::default() };
        let take = || {
            share
                .charge_within(totals, &holder.into(), Footprint::peer(), Share::Tenant, tenants)
                .ok()
        };
        std::iter::from_fn(take).take(1000).collect()
    }

    #[test]
    fn greedy_tenants_leave_something_and_what_they_give_back_is_free_again() {
        let share = FairShare::new(Role::Relay);
        let held = ["a", "b", "c"].map(|holder| take_all(&share, holder, 100));
        assert_eq!(held.each_ref().map(Vec::len), [750, 187, 47]);
        drop(held);
        assert_eq!(take_all(&share, "c", 100).len(), 750);
    }

    #[test]
    fn an_only_tenant_has_everything() {
        assert_eq!(take_all(&FairShare::new(Role::Relay), "a", 1).len(), 1000);
    }
}
