//! What a connection asks of its volume, and what it is told about that volume's past and present.

use serde::{Deserialize, Serialize};

use super::client::ClientId;
use super::trailer;
use super::values::{Text, VolumeId};
use crate::Geometry;

/// What people are shown for a tenant's or a volume's name, since the default one's is empty.
pub fn shown_name(name: &str) -> &str {
    if name.is_empty() { "default" } else { name }
}

/// What a connection wants to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    /// Read, and write if the volume allows it. Refused while there is a claim.
    ReadWrite,
    /// Only read. Never refused.
    ReadOnly,
    /// Claim the volume, and so be its only writer. The id is the client's own.
    Exclusive(ClientId),
    /// As `ReadOnly`, for a connection that only asks for summaries. It need name no volume.
    Observe,
    /// The same at the relay's target with this number. It never reaches a target.
    ObserveTarget(u16),
    /// The same at the target that has the name, for [commands](super::pool). It never reaches a
    /// target either, and needs a relay with [`Features::POOLS`](super::Features::POOLS).
    Manage,
}

impl Access {
    /// Whether the connection uses no volume.
    pub fn is_observer(self) -> bool {
        matches!(self, Self::Observe | Self::ObserveTarget(_) | Self::Manage)
    }
}

/// A volume as one target has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    /// Which volume it is, unless the target has not reached its storage yet.
    pub id: Option<VolumeId>,
    /// Whether other targets can serve it too.
    pub is_shared: bool,
    /// Whether this target has the lock of such a volume.
    pub has_lock: bool,
}

/// What a target tells a connection without being asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// The volume now has this many bytes.
    Grown(u64),
}

/// Lets an initiator that connects again tell whether the volume has kept its unflushed writes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Lineage {
    reserved: [u8; 16],
    /// The same for as long as those are kept: for a file, until a reboot or a failed sync.
    pub cache: [u8; 16],
    /// Whether the data outlives the target.
    pub is_durable: bool,
    more_reserved: ([u8; 16], u64),
}

impl Lineage {
    /// See the fields.
    pub fn new(cache: [u8; 16], is_durable: bool) -> Self {
        Self { cache, is_durable, ..Self::default() }
    }
}

impl PartialEq for Lineage {
    fn eq(&self, other: &Self) -> bool {
        (self.cache, self.is_durable) == (other.cache, other.is_durable)
    }
}

impl Eq for Lineage {}

/// One of a tenant's volumes, as that tenant sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// Empty for the default tenant.
    pub tenant: Text,
    /// Empty for the default volume.
    pub volume: Text,
    /// Its size, and whether the tenant may write it.
    pub geometry: Geometry,
    /// Whether the data outlives the target.
    pub is_durable: bool,
    /// The tenant's own use of it.
    pub activity: Activity,
    /// Whether any tenant has the volume open for writing, at this target.
    #[serde(with = "trailer")]
    pub has_writer: bool,
    /// What this target is to it.
    pub location: Location,
    /// Why this target cannot serve it now, if so.
    pub problem: Option<Text>,
    /// The claim that keeps other writers out, if there is one.
    #[serde(with = "trailer")]
    pub claim: Option<ClaimSummary>,
    /// Whether it is only for load generators.
    #[serde(with = "trailer")]
    pub is_scratch: bool,
    /// What a reader needs to tell that it has read one state of the volume.
    #[serde(with = "trailer")]
    pub writers: WritersSummary,
}

/// Whether a volume can be changing, as far as one target knows. It needs
/// [`Features::STEADY_READS`](super::Features::STEADY_READS).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WritersSummary {
    /// Whether a writer is connected to any target, is being fenced, or has a claim to come back to.
    pub any: bool,
    /// Differs from an earlier one that came without a writer if there has been one since.
    pub revision: [u8; 16],
}

/// Who has a volume's claim.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClaimSummary {
    /// The client's tenant, as people are shown it.
    pub tenant: Text,
    /// The name of the client's machine. Empty if the client has not given one.
    pub host: Text,
    /// When the client was last known to be connected, in seconds since 1970, unless it is now.
    pub away_since: Option<u64>,
}

/// What is under way now, and totals since the target started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each is a count of what it names")]
pub struct Activity {
    pub connections: u64,
    pub in_flight: u64,
    pub reads: u64,
    pub read_bytes: u64,
    pub writes: u64,
    pub written_bytes: u64,
    pub errors: u64,
    pub throttled: u64,
}
