//! What a target is given when it starts.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use zcstore_metrics::Registry;
use zcstore_protocol::Incarnation;
use zcstore_protocol::control::{Secrecy, Site};
use zcstore_transport::{LinkListener, TargetFabric};
use zcstore_worker::Workers;

use crate::catalog::Catalog;

/// How a target behaves.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Which relays are served without a key.
    pub keyless: Keyless,
    /// Whether `tcp` has to be encrypted for the others.
    pub secrecy: Secrecy,
    /// Which run of the target this is.
    pub incarnation: Incarnation,
    /// Where it runs.
    pub site: Site,
    /// What runs its workers.
    pub workers: Workers,
    /// How long a relay may be silent.
    pub control_timeout: Duration,
    /// Tells the date, for messages.
    pub wall_clock: fn() -> SystemTime,
    /// Shut down when the first connection that opened a queue has ended.
    pub once: bool,
}

/// Which relays a target serves although nothing proves who they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keyless {
    /// None.
    Nobody,
    /// Those of a trusted user on its own machine.
    ThisMachine,
    /// All that can reach its port.
    Anybody,
}

/// A target's ways to its peers and its data.
pub struct Io {
    /// Where relays come from.
    pub listener: Box<dyn LinkListener>,
    /// Where NVMe hosts come from.
    pub nvme: Vec<Box<dyn zcstore_nvme::Listener>>,
    /// The fabrics that it offers.
    pub fabrics: Vec<Arc<dyn TargetFabric>>,
    /// What it serves, and to whom.
    pub catalog: Catalog,
    /// Where it counts.
    pub meters: Registry,
}
