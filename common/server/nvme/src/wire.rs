//! What the TCP and RDMA transports have in common. It is cut at commands, not at bytes.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;

use zcstore_os::{Event, Memory, Span};
use zcstore_transport::{Result, Route};

use crate::auth::Hosts;
use crate::command::{Command, Completion};
use crate::nqn::Nqn;
use crate::status::Status;

/// The most entries that a queue can have.
pub const MAX_ENTRIES: u16 = 128;
/// The most that one command moves.
pub const MAX_TRANSFER: u32 = 1 << 20;
/// What a wire's scratch memory has for each slot.
pub const SCRATCH_BYTES: u32 = 4096;

/// One of NVMe's transports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    /// NVMe/TCP.
    Tcp,
    /// NVMe/RDMA.
    Rdma,
}

impl Fabric {
    /// The most data that a write may bring along. On RDMA, that much is pinned for each entry.
    pub(crate) fn in_capsule_bytes(self) -> u32 {
        match self {
            Self::Tcp => 16 << 10,
            Self::Rdma => 4 << 10,
        }
    }
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Tcp { "nvme-tcp" } else { "nvme-rdma" })
    }
}

/// Where hosts connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    /// Its transport.
    pub fabric: Fabric,
    /// The address may stand for all of this machine's.
    pub address: SocketAddr,
}

/// Accepts the queues of hosts at one port.
pub trait Listener {
    /// Where it listens.
    fn port(&self) -> Port;

    /// The next queue that is waiting. If that asks for TLS, its key is one of `hosts`.
    fn accept(&mut self, hosts: &Arc<Hosts>) -> io::Result<Option<(Box<dyn Wire>, Route)>>;

    /// Signals when one is waiting. Without one, it has to be polled.
    fn event(&self) -> Option<Event<'_>>;
}

/// A wire's own name for a command, from its arrival until its completion. It is at most
/// `MAX_ENTRIES`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub(crate) u16);

impl Slot {
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }
}

/// Which way a command's data goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToHost,
    FromHost,
}

/// Where a command's data is at the target. It lies inside its memory.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    /// In the wire's own memory, and not in the one that it has been given.
    pub is_scratch: bool,
    pub offset: u64,
    pub bytes: u32,
}

impl Place {
    #[inline]
    pub fn span<'a>(self, scratch: &'a Memory, given: Option<&'a Memory>) -> Span<'a> {
        let memory = if self.is_scratch { Some(scratch) } else { given };
        let span = memory.and_then(|memory| memory.span(self.offset, self.bytes as usize));
        span.expect("a place lies inside its memory")
    }
}

/// The data for one command, and then its completion.
#[derive(Clone, Copy)]
pub struct Delivery {
    pub place: Place,
    pub completion: Completion,
    /// The host needs nothing of the completion but that the command has succeeded.
    pub is_implied: bool,
}

/// One queue of one host. No method blocks unless it says so. Each that returns `false` says "again".
pub trait Wire: Send {
    /// The host whose TLS key it has proved.
    fn tls_host(&self) -> Option<Nqn> {
        None
    }

    /// Memory of its own, for data that is no volume's.
    fn scratch(&self) -> &Memory;

    /// Makes it an I/O queue, which may hold more.
    fn widen(&mut self) {}

    /// Gives it the memory for payload, which may be the volume itself. This may block.
    fn set_memory(&mut self, memory: Memory, is_volume: bool) -> Result<()>;

    /// Takes in what has arrived. Returns whether that was anything.
    fn progress(&mut self) -> Result<bool>;

    /// Whether [`Self::receive`] has something.
    fn has_command(&self) -> bool;

    /// The next command.
    fn receive(&mut self) -> Option<(Slot, Command)>;

    /// Whether a command's descriptor fits this much data. Only then may that be moved.
    fn check(
        &self,
        slot: Slot,
        bytes: u32,
        direction: Direction,
    ) -> std::result::Result<(), Status>;

    /// Starts to bring a command's data to a place.
    fn fetch(&mut self, slot: Slot, place: Place) -> bool;

    /// Starts to send a command's data, and completes it.
    fn deliver(&mut self, slot: Slot, delivery: Delivery) -> bool;

    /// Completes a command that has no data to send.
    fn complete(&mut self, slot: Slot, completion: Completion);

    /// The next command whose fetch or delivery has finished with its place. After a delivery, the
    /// slot is not used again until it has been returned here.
    fn reap(&mut self) -> Option<Slot>;

    /// Sends off what it has been given, as far as that is possible now.
    fn flush(&mut self) -> Result<()>;

    /// Whether anything has yet to leave.
    fn is_sending(&self) -> bool;

    /// Asks for [`Self::event`] to signal. Returns `false` if there is work already.
    fn arm(&mut self) -> Result<bool>;

    /// Without one, it has to be polled.
    fn event(&self) -> Option<Event<'_>>;

    /// Hangs up. Once ready, it touches no memory any more.
    fn poll_close(&mut self) -> Poll<()>;
}

/// Numbers a queue's completions, so that the host can tell how full the queue is.
pub struct Completions {
    queue: u16,
    entries: u16,
    /// Unless the host has turned flow control off.
    head: Option<u16>,
    unreported: u16,
}

impl Completions {
    pub fn new() -> Self {
        Self { queue: 0, entries: MAX_ENTRIES, head: Some(0), unreported: 0 }
    }

    /// Follows the Connect command, which has been taken.
    pub fn configure(&mut self, queue: u16, entries: u16, has_flow_control: bool) {
        *self = Self { queue, entries, head: has_flow_control.then_some(1), unreported: 0 };
    }

    #[inline]
    pub fn note_command(&mut self) {
        if let Some(head) = &mut self.head {
            *head = if *head + 1 == self.entries { 0 } else { *head + 1 };
        }
    }

    #[inline]
    pub fn make(&self, id: u16, status: Status, result: u64) -> Completion {
        Completion {
            result: result.into(),
            head: self.head.unwrap_or(u16::MAX).into(),
            queue: self.queue.into(),
            id: id.into(),
            status: (status.0 << 1).into(),
        }
    }

    /// Whether a read can do without its completion. Linux and SPDK ignore the queue's head, but a
    /// host that follows it must hear of it now and then.
    #[inline]
    pub fn may_imply(&self) -> bool {
        self.head.is_none() || self.unreported < self.entries / 4
    }

    #[inline]
    pub fn note_delivery(&mut self, is_implied: bool) {
        self.unreported = if is_implied { self.unreported.saturating_add(1) } else { 0 };
    }
}
