//! What initiator and relay say on a channel. The initiator waits for each call's answer before
//! it makes the next.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Access, Blob, Fault, Features, Lineage, Summary, Text, Transport};
use crate::{Depth, Geometry};

/// From the initiator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Call {
    /// Attach to a volume. Always first.
    Open {
        /// What the initiator can do beyond version 1.
        features: Features,
        /// Empty for the default volume.
        volume: Text,
        /// How long the initiator tolerates the relay's silence.
        io_timeout: Duration,
        /// Whether it will write.
        access: Access,
    },
    /// Add a region, with the next id.
    Lend {
        /// Its size.
        bytes: u64,
        /// How the channel's back end finds it.
        handle: Blob,
    },
    /// Add a queue, which may use every region lent so far.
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
}

/// From the relay.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// Answers [`Call::Open`].
    Opened {
        /// The features that both ends have.
        features: Features,
        /// The volume's.
        geometry: Geometry,
        /// The fabric between relay and target.
        transport: Transport,
        /// The volume's.
        lineage: Lineage,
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
    /// The connection is over. It may come at any time, and is the only way a call fails.
    Ended(Fault),
    /// Answers [`Call::Summarize`]; `None` past the last volume.
    Summary(Option<Summary>),
}
