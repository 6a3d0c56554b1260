//! The shared counters.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use zcstore_protocol::Operation;
use zcstore_protocol::control::{Activity, shown_name};

use crate::Events;

/// The upper bounds of the latency buckets but the last, which has none.
pub(crate) const BOUNDS_US: [u64; 18] = [
    10, 20, 50, 100, 200, 500, 1_000, 2_000, 5_000, 10_000, 20_000, 50_000, 100_000, 200_000,
    500_000, 1_000_000, 2_000_000, 5_000_000,
];

/// So many transient meters are kept although nothing uses them.
const TRANSIENT_METERS: usize = 256;

/// A number that any thread may change. A gauge goes down by wrapping round.
#[derive(Debug, Default)]
pub(crate) struct Count(AtomicU64);

impl Count {
    #[inline]
    pub fn add(&self, amount: u64) {
        if amount != 0 {
            self.0.fetch_add(amount, Relaxed);
        }
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Debug, Default)]
pub(crate) struct ByOperation {
    pub succeeded: Count,
    pub bytes: Count,
    pub failed: Count,
    pub latencies: [Count; BOUNDS_US.len() + 1],
    pub latency_ns: Count,
}

/// One tenant's use of one volume.
#[derive(Debug, Default)]
pub struct Meter {
    pub(crate) operations: [ByOperation; Operation::ALL.len()],
    pub(crate) connections: Count,
    pub(crate) in_flight: Count,
    pub(crate) throttled: Count,
    pub(crate) throttled_ns: Count,
    pub(crate) cost_ns: Count,
    pub(crate) volume_errors: Count,
    pub(crate) reconnects: Count,
    pub(crate) evictions: Count,
    pub(crate) is_timed: bool,
}

impl Meter {
    /// Its counts now.
    pub fn activity(&self) -> Activity {
        let [reads, writes] =
            [Operation::Read, Operation::Write].map(|it| &self.operations[it as usize]);
        Activity {
            connections: self.connections.get(),
            in_flight: self.in_flight.get(),
            reads: reads.succeeded.get(),
            read_bytes: reads.bytes.get(),
            writes: writes.succeeded.get(),
            written_bytes: writes.bytes.get(),
            errors: self.operations.iter().map(|it| it.failed.get()).sum(),
            throttled: self.throttled.get(),
        }
    }
}

/// Counts as one of a meter's connections while it lasts.
#[derive(Debug)]
pub struct OpenConnection {
    pub(crate) meter: Arc<Meter>,
    pub(crate) in_flight: Arc<Count>,
}

impl OpenConnection {
    /// One more connection.
    pub fn new(meter: Arc<Meter>) -> Self {
        meter.connections.add(1);
        Self { meter, in_flight: Arc::default() }
    }

    /// The requests that its queues have taken and not yet answered.
    pub fn in_flight(&self) -> u64 {
        self.in_flight.get()
    }

    /// Its client has had a connection before.
    pub fn note_reconnect(&self) {
        self.meter.reconnects.add(1);
    }

    /// An administrator has evicted it.
    pub fn note_eviction(&self) {
        self.meter.evictions.add(1);
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.meter.connections.add(1u64.wrapping_neg());
    }
}

/// By tenant and volume.
type Meters = BTreeMap<[String; 2], Arc<Meter>>;

/// A server's meters. Clones are handles on the same ones.
#[derive(Clone, Debug, Default)]
pub struct Registry {
    meters: Arc<Mutex<Meters>>,
    /// The names of the transient ones, oldest first.
    transient: Arc<Mutex<VecDeque<[String; 2]>>>,
    events: Arc<Mutex<Events>>,
    is_timed: bool,
}

impl Registry {
    /// One whose meters also record latencies, which costs a clock reading for each batch.
    pub fn timed() -> Self {
        Self { is_timed: true, ..Self::default() }
    }

    /// The meter for these names. An empty one is the default tenant or volume.
    pub fn meter(&self, tenant: &str, volume: &str) -> Arc<Meter> {
        let names = [tenant, volume].map(|name| shown_name(name).into());
        let new = || Arc::new(Meter { is_timed: self.is_timed, ..Meter::default() });
        let mut meters = self.meters.lock().unwrap_or_else(PoisonError::into_inner);
        meters.entry(names).or_insert_with(new).clone()
    }

    /// The same for a pool's volume. Those come and go, so the oldest unused meters give way.
    pub fn transient_meter(&self, tenant: &str, volume: &str) -> Arc<Meter> {
        let (meter, own) = (self.meter(tenant, volume), [shown_name(tenant).into(), volume.into()]);
        let mut transient = self.transient.lock().unwrap_or_else(PoisonError::into_inner);
        let mut meters = self.meters.lock().unwrap_or_else(PoisonError::into_inner);
        transient.retain(|names| *names != own && meters.contains_key(names));
        let is_unused = |names: &[String; 2]| Arc::strong_count(&meters[names]) == 1;
        if transient.iter().filter(|names| is_unused(names)).count() > TRANSIENT_METERS
            && let Some(oldest) = transient.iter().position(is_unused)
            && let Some(names) = transient.remove(oldest)
        {
            meters.remove(&names);
        }
        transient.push_back(own);
        meter
    }

    /// Keeps only the meters that are wanted, by the names that they are shown with.
    pub fn retain(&self, is_wanted: impl Fn(&str, &str) -> bool) {
        let mut meters = self.meters.lock().unwrap_or_else(PoisonError::into_inner);
        meters.retain(|[tenant, volume], _| is_wanted(tenant, volume));
    }

    /// What has happened to the server as a whole.
    pub fn events(&self) -> MutexGuard<'_, Events> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn all(&self) -> Meters {
        self.meters.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
