//! What initiator and relay say on a channel. The initiator waits for each call's answer before
//! it makes the next.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Access, Admission, Allocation, Blob, Client, Fault, Features, Host, Lineage, Notice, Summary,
    Text, Transport,
};
use super::{pool, trailer};
use crate::{Depth, Geometry, QueueId, RegionId, VolumeOffset};

/// From the initiator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Call {
    /// Attach to a volume. Always first.
    Open {
        /// The initiator's.
        features: Features,
        /// Empty for the default volume.
        volume: Text,
        /// How long the initiator tolerates the relay's silence.
        io_timeout: Duration,
        /// Whether it will write.
        access: Access,
        /// Who it is.
        #[serde(with = "trailer")]
        client: Client,
        /// Where it runs.
        #[serde(with = "trailer")]
        host: Host,
        /// Whether it stores nothing that it needs, and so may write a scratch volume.
        #[serde(with = "trailer")]
        allows_scratch: bool,
    },
    /// Add a region, with the lowest id that is free.
    Lend {
        /// Its size.
        bytes: u64,
        /// How the channel's back end finds it.
        handle: Blob,
    },
    /// Add a queue, with the lowest id that is free.
    OpenQueue {
        /// Its depth.
        depth: Depth,
        /// The initiator's end of it.
        address: Blob,
    },
    /// End the connection. Allowed at any time.
    Close,
    /// Describe the tenant's volume with this number, from 0.
    Summarize(u32),
    /// Take a region back.
    Reclaim(RegionId),
    /// Close a queue.
    CloseQueue(QueueId),
    /// Describe the relay's target with this number, from 0.
    SummarizeTarget(u16),
    /// Say which parts of a range hold data.
    Map {
        /// Where the range starts.
        offset: VolumeOffset,
        /// Its length, which is not zero.
        length: u64,
    },
    /// Let a lasting claim end with this connection. It needs [`Features::LASTING_CLAIMS`].
    Release,
    /// Give a command. It needs [`Features::POOLS`].
    Command(pool::Command),
}

/// From the relay.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// Answers [`Call::Open`].
    Opened {
        /// The features that initiator, relay and target all have.
        features: Features,
        /// The volume's.
        geometry: Geometry,
        /// The fabric between relay and target.
        transport: Transport,
        /// The volume's.
        lineage: Lineage,
        /// The relay's own features, which tell who lacks one that the connection lacks.
        #[serde(with = "trailer")]
        relay_features: Features,
        /// What the client resumes with.
        #[serde(with = "trailer")]
        admission: Admission,
        /// Whether the client has a claim that lasts until [`Call::Release`].
        #[serde(with = "trailer")]
        has_lasting_claim: bool,
        /// Whether the volume is only for load generators.
        #[serde(with = "trailer")]
        is_scratch: bool,
    },
    /// Answers [`Call::Lend`].
    Lent,
    /// Answers [`Call::OpenQueue`].
    QueueOpened {
        /// The relay's end of it.
        address: Blob,
    },
    /// Answers [`Call::Close`], once target and relay have both let go of the regions.
    Closed,
    /// The connection is over. It may come at any time, in place of any answer.
    Ended(Fault),
    /// Answers [`Call::Summarize`]; `None` past the last volume.
    Summary(Option<Summary>),
    /// Answers [`Call::Reclaim`], once target and relay have both let go of the region.
    Reclaimed,
    /// Answers [`Call::CloseQueue`].
    QueueClosed,
    /// The call failed, and changed nothing.
    Refused(Fault),
    /// It may come at any time, and answers no call.
    Notice(Notice),
    /// Answers [`Call::SummarizeTarget`]; `None` past the last target.
    TargetSummary(Option<TargetSummary>),
    /// Answers [`Call::Map`].
    Allocation(Allocation),
    /// Answers [`Call::Release`], once the target has recorded it.
    Released,
    /// Answers [`Call::Command`].
    Report(pool::Report),
}

/// One of a relay's targets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TargetSummary {
    /// As the relay was given it.
    pub address: Text,
    /// Whether the relay has a link to it for this tenant.
    pub is_up: bool,
    /// The fabric that the relay prefers for it, if it is up.
    #[serde(with = "trailer")]
    pub transport: Option<Transport>,
    /// Whether that fabric is encrypted.
    #[serde(with = "trailer")]
    pub is_encrypted: bool,
}
