//! What a target is given when it starts.

use std::time::Duration;

use zcstore_protocol::Incarnation;
use zcstore_protocol::control::Site;
use zcstore_transport::{LinkListener, TargetFabric};
use zcstore_worker::Workers;

use crate::Catalog;

/// How a target behaves.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Which relays are served without a key.
    pub keyless: Keyless,
    /// Which run of the target this is.
    pub incarnation: Incarnation,
    /// Where it runs.
    pub site: Site,
    /// What runs its workers.
    pub workers: Workers,
    /// How long a relay may be silent.
    pub control_timeout: Duration,
    /// Shut down when the first connection that opened a queue has ended.
    pub once: bool,
}

/// Which relays a target serves although nothing proves who they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keyless {
    /// None.
    Nobody,
    /// Those on its own machine.
    ThisMachine,
    /// All that can reach its port.
    Anybody,
}

/// A target's ways to its peers and its data.
pub struct Io {
    /// Where relays come from.
    pub listener: Box<dyn LinkListener>,
    /// The fabrics that it offers.
    pub fabrics: Vec<Box<dyn TargetFabric>>,
    /// What it serves, and to whom.
    pub catalog: Catalog,
}
