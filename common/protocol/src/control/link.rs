//! What relay and target say on their control link, which carries all the relay's connections.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Access, Admission, Allocation, Blob, Cause, Client, Fault, Features, Host, Lineage, Location,
    Notice, Process, Site, Summary, Text, Transport, Transports,
};
use super::{pool, trailer};
use crate::{ConnectionId, Depth, Geometry, Incarnation, QueueId, RegionId, RelayId, VolumeOffset};

/// From the relay.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToTarget {
    /// Always first. The target ends this relay's earlier link with the same key.
    Hello {
        /// The relay's.
        features: Features,
        /// Which relay this is.
        relay: RelayId,
        /// Which run of it.
        incarnation: Incarnation,
    },
    /// A step in one connection's life.
    Call(ConnectionId, Call),
    /// Asks for a sign of life.
    Probe,
    /// Answers [`ToRelay::Probe`].
    Alive,
}

/// From the target.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToRelay {
    /// Answers [`ToTarget::Hello`].
    Welcome {
        /// The features that both ends have.
        features: Features,
        /// Which run of the target this is.
        incarnation: Incarnation,
        /// The fabrics that it serves.
        offers: Transports,
        /// Where it runs.
        site: Site,
    },
    /// The target will not serve this relay as it is, and closes the link.
    Refused(Text),
    /// A step in one connection's life.
    Answer(ConnectionId, Answer),
    /// The target is shutting down: finish what is in flight and close every connection.
    Leaving,
    /// Asks for a sign of life.
    Probe,
    /// Answers [`ToTarget::Probe`].
    Alive,
    /// The target closes the link over a fault that may pass.
    Dropped(Fault),
}

/// What a relay asks for a connection. It waits for each call's answer before it makes the next.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Call {
    /// Attach to a volume. Always first.
    Open {
        /// Empty for the default tenant.
        tenant: Text,
        /// Empty for the default volume.
        volume: Text,
        /// One of the target's offers.
        transport: Transport,
        /// How long the initiator tolerates silence.
        io_timeout: Duration,
        /// Whether it will write.
        access: Access,
        /// The features that initiator, relay and target all have.
        #[serde(with = "trailer")]
        features: Features,
        /// Who the initiator is.
        #[serde(with = "trailer")]
        client: Client,
        /// Its process, if the channel can tell.
        process: Option<Process>,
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
        /// How the fabric reaches it.
        handle: Blob,
    },
    /// Add a queue, with the lowest id that is free.
    OpenQueue {
        /// Its depth.
        depth: Depth,
        /// The relay's end of it.
        address: Blob,
    },
    /// Fence the connection and let go of its regions. Allowed at any time.
    Close,
    /// Describe the tenant's volume with this number, from 0.
    Summarize(u32),
    /// Let go of a region.
    Reclaim(RegionId),
    /// Close a queue.
    CloseQueue(QueueId),
    /// Say what [`Call::Open`] would find. It opens nothing.
    Locate {
        /// Empty for the default tenant.
        tenant: Text,
        /// Empty for the default volume.
        volume: Text,
        /// What the connection wants to do.
        access: Access,
    },
    /// Say which parts of a range hold data.
    Map {
        /// Where the range starts.
        offset: VolumeOffset,
        /// Its length, which is not zero.
        length: u64,
    },
    /// Let a lasting claim end with this connection. It needs [`Features::LASTING_CLAIMS`].
    Release,
    /// Send the next [`Listed`]. It opens nothing, and needs [`Features::LISTING`].
    List,
    /// Give a command. It needs [`Features::POOLS`].
    Command(pool::Command),
}

/// What a target says about a connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// Answers [`Call::Open`].
    Opened {
        /// The volume's.
        geometry: Geometry,
        /// What the relay's end of the fabric needs to attach.
        invitation: Blob,
        /// The volume's.
        lineage: Lineage,
        /// Its name, which the call may have left out.
        volume: Text,
        /// Whether its tenant has a latency objective.
        is_urgent: bool,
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
        /// The target's end of it.
        address: Blob,
    },
    /// Answers [`Call::Close`]: none of the connection's requests can land any more.
    Closed,
    /// The connection cannot go on. It may come at any time; the relay still has to close it.
    Failed(Text, #[serde(with = "trailer")] Cause),
    /// Answers [`Call::Summarize`]; `None` past the last volume.
    Summary(Option<Summary>),
    /// Answers [`Call::Reclaim`].
    Reclaimed,
    /// Answers [`Call::CloseQueue`].
    QueueClosed,
    /// The call failed, and changed nothing.
    Refused(Fault),
    /// It may come at any time, and answers no call.
    Notice(Notice),
    /// Replaces `is_urgent` of [`Answer::Opened`]. It may come at any time, and answers no call.
    Urgency(bool),
    /// Answers [`Call::Locate`].
    Located(Result<Location, Fault>),
    /// Answers [`Call::Map`].
    Allocation(Allocation),
    /// Answers [`Call::Release`], once that has been recorded.
    Released,
    /// Answers [`Call::List`]. [`Listed::Start`] also comes unasked, whenever the list has changed.
    Listed(Listed),
    /// Answers [`Call::Command`].
    Report(pool::Report),
}

/// One step of the list of what [`Call::Locate`] would find on this link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Listed {
    /// Forget the former list.
    Start,
    /// A tenant, a name that it can ask for, and what that leads to.
    Volume(Text, Text, Location),
    /// There is no more. Further calls get no answer until the next start.
    End,
}
