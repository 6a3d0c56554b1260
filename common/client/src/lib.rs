//! Reads and writes a zcstore volume without copying, through a relay or [directly](Direct).
//!
//! Open a [`Connection`], [lend](Connection::lend) it [`Buffer`]s, and open a [`Queue`] on each
//! thread that does I/O. Submitting a [`Request`] moves its buffer into the queue and the
//! [`Completion`] brings it back, so a buffer in flight cannot be touched.
//!
//! ```no_run
//! use std::time::Duration;
//! use zcstore_client::{Connection, Options, Request};
//!
//! let connection = Connection::open(&Options::default())?;
//! let mut buffers = connection.lend(8, 4096)?;
//! let mut queue = connection.open_queue(8)?;
//!
//! let mut buffer = buffers.remove(0);
//! buffer.fill(0xAB);
//! queue.submit(Request::write(0, buffer).user_data(7))?;
//!
//! let mut completions = Vec::new();
//! queue.wait(&mut completions, Duration::MAX);
//! for completion in completions {
//!     completion.result?;
//!     buffers.extend(completion.buffer);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A queue can also [join an event loop](Queue::descriptor). For simple programs, a [`Volume`] has
//! blocking calls on plain slices. `examples/` shows both. A [`Monitor`] lists a tenant's volumes,
//! and [`Pools`] creates, clones and removes them.
//!
//! A [`Disk`] takes the same requests and outlives its connections: it holds requests while a relay
//! or target is away, and takes any offset and length. A [`DiskFile`] gives it `Read`, `Write` and
//! `Seek`. Most programs that keep data should start there. A disk can also be
//! [lent a file](Disk::lend_file), such as a virtual machine's memory.
//!
//! # What to expect of a connection
//!
//! - Every request that [`Queue::submit`] accepts completes exactly once.
//! - Requests in flight are unordered. A completed write is visible to every later read, on any
//!   connection.
//! - When a peer is lost, the connection is over: its requests complete with an error that names
//!   the peer, and their buffers do not come back, since a late transfer could still reach them.
//! - A completed write survives the target's death if the volume is [durable](Geometry::durable),
//!   and a loss of power once it has been [flushed](Request::flush).

#![forbid(unsafe_code)]

mod blocking;
mod connection;
mod dial;
mod direct;
mod disk;
mod disk_file;
mod error;
mod geometry;
mod host;
mod monitor;
mod options;
mod pools;
mod queue;
mod request;
#[doc(hidden)]
pub mod stepped;
mod sync;
mod volume;
mod writers;

pub use connection::Connection;
pub use direct::Direct;
pub use disk::{
    Disk, DiskOptions, DiskOutages, DiskQueue, DiskStatus, HandOver, LentFile, Memo, Segment,
    SegmentRequest, StateFile,
};
pub use disk_file::DiskFile;
pub use error::{Error, Failure, Peer};
pub use geometry::{Extent, Geometry};
pub use monitor::{ClaimStatus, Monitor, TargetStatus, VolumePath, VolumeStatus};
pub use options::{Access, Options};
pub use pools::{Import, NewVolume, PoolSpace, PoolStatus, PoolVolume, Pools};
pub use queue::Queue;
pub use request::{Buffer, Completion, Rejected, Request};
pub use volume::Volume;
pub use writers::{Revision, Writers};
pub use zcstore_protocol::control::Cause;
pub use zcstore_transport::link::{Key, KeyError};
pub use zcstore_transport::verbs::{Mtu, Options as RdmaOptions};
pub use zcstore_transport::{Fabric, WriteMode};

/// The most requests that a queue can have in flight.
pub const MAX_DEPTH: usize = zcstore_protocol::limits::MAX_DEPTH as usize;

/// The most queues that a connection can have open.
pub const MAX_QUEUES: usize = zcstore_protocol::limits::MAX_QUEUES;

// Which types may cross threads is part of the interface, and a new field could change it unseen.
const _: () = {
    const fn crosses_threads<T: Send + Sync>() {}
    crosses_threads::<(Connection, Monitor, Options, Pools, VolumeStatus)>();
    crosses_threads::<(Disk, DiskFile, DiskOptions, DiskStatus, StateFile)>();
    crosses_threads::<(LentFile, Segment)>();
    crosses_threads::<(Buffer, Request, Completion, Rejected, Error)>();
};
