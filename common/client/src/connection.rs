//! Set-up and teardown, as the application sees them.

use std::sync::Arc;

use zcstore_os::{Clock, Region, SystemClock, host};
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{
    self, ClientId, Features, Lineage, Preamble, Purpose, Text, Trailer, Transport,
};
use zcstore_protocol::{self as protocol, Bounds, Depth, limits};
use zcstore_transport::{InitiatorChannel, Probe};

use crate::control::{Control, Line};
use crate::{Access, Buffer, Error, MAX_DEPTH, Options, Queue};

/// A volume's size and the shape of the requests that it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(fuzzing, derive(Default))]
#[non_exhaustive]
pub struct Geometry {
    /// Bytes in the volume.
    pub capacity: u64,
    /// The preferred request size.
    pub block_size: usize,
    /// Offsets and lengths must be multiples of this.
    pub io_alignment: usize,
    /// The alignment of the buffers that [`Connection::lend`] returns.
    pub buffer_alignment: usize,
    /// The longest read or write.
    pub max_transfer: usize,
    /// The longest discard or write of zeroes.
    pub max_discard: usize,
    /// Whether this connection can only read and flush.
    pub read_only: bool,
    /// Whether the data outlives the target, as it does in a file and does not in memory.
    pub durable: bool,
}

impl Geometry {
    pub(crate) fn new(geometry: protocol::Geometry, durable: bool) -> Self {
        Self {
            capacity: geometry.capacity,
            block_size: geometry.block_size as usize,
            io_alignment: geometry.io_alignment as usize,
            buffer_alignment: geometry.buffer_alignment as usize,
            max_transfer: geometry.max_transfer as usize,
            max_discard: geometry.max_discard as usize,
            read_only: geometry.read_only,
            durable,
        }
    }
}

/// What has become of a volume between a connection and the one that [reopened](Connection::reopen)
/// it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Continuity {
    /// Every change that completed is there.
    Intact,
    /// The server was rebooted. Changes that had not been flushed or forced may be gone.
    Rebooted,
    /// The connection was [exclusive](Access::Exclusive), and another writer has been there since.
    OtherWriter,
    /// It is not the same volume: another file, or a memory volume that has started empty again.
    OtherVolume,
}

/// An attachment to one volume. Share it between threads and give each its own [`Queue`].
///
/// It is closed when it and all its queues have been dropped.
pub struct Connection {
    pub(crate) control: Arc<Control>,
    geometry: protocol::Geometry,
    transport: Transport,
    lineage: Lineage,
    access: control::Access,
    options: Options,
}

impl Connection {
    /// Connects, waiting up to [`Options::control_timeout`] for the relay to appear.
    pub fn open(options: &Options) -> Result<Self, Error> {
        limits::io_timeout(options.io_timeout).map_err(invalid)?;
        Self::open_on(crate::dial::dial(options)?, Arc::new(SystemClock), options)
    }

    /// Opens a new connection like this one, which need not have ended, and says whether its
    /// volume is as this one left it. None of this one's failed requests can land any more.
    pub fn reopen(&self) -> Result<(Self, Continuity), Error> {
        let (channel, clock) = (crate::dial::dial(&self.options)?, self.control.clock.clone());
        let new = Self::attach(channel, clock, &self.options, self.access)?;
        let (was, is) = (self.lineage, new.lineage);
        let own_handovers = if is.run == was.run { was.handovers } else { 1 };
        let continuity = if (is.volume, new.geometry) != (was.volume, self.geometry) {
            Continuity::OtherVolume
        } else if is.handovers > own_handovers && self.options.access == Access::Exclusive {
            Continuity::OtherWriter
        } else if is.cache != was.cache {
            Continuity::Rebooted
        } else {
            Continuity::Intact
        };
        Ok((new, continuity))
    }

    /// Connects over any channel and on any clock. For zcstore's own tests; not a stable interface.
    #[doc(hidden)]
    pub fn open_on(
        channel: Box<dyn InitiatorChannel>,
        clock: Arc<dyn Clock>,
        options: &Options,
    ) -> Result<Self, Error> {
        let access = match options.access {
            Access::ReadWrite => control::Access::ReadWrite,
            Access::ReadOnly => control::Access::ReadOnly,
            Access::Exclusive => {
                control::Access::Exclusive(ClientId(host::random().map_err(Error::resources)?))
            }
        };
        Self::attach(channel, clock, options, access)
    }

    pub(crate) fn attach(
        channel: Box<dyn InitiatorChannel>,
        clock: Arc<dyn Clock>,
        options: &Options,
        access: control::Access,
    ) -> Result<Self, Error> {
        let io_timeout = limits::io_timeout(options.io_timeout).map_err(invalid)?;
        let control = Arc::new(Control::new(channel, clock, options.control_timeout));
        let mut line = control.line()?;
        let greeted = line.channel.send_bytes(&Preamble::clear(Purpose::Channel).encode());
        greeted.map_err(|error| control.fail(&mut line, error))?;
        let volume = Text::of(options.volume.as_deref().unwrap_or_default());
        let open = Call::Open {
            features: Features::NONE,
            volume,
            io_timeout,
            access,
            client: Trailer::NONE,
        };
        let (geometry, transport, lineage) =
            control.call(&mut line, &open, |answer| match answer {
                Answer::Opened { geometry, transport, lineage, .. } if geometry.is_sound() => {
                    Some((geometry, transport, lineage))
                }
                _ => None,
            })?;
        drop(line);
        Ok(Self { control, geometry, transport, lineage, access, options: options.clone() })
    }

    /// The volume's size and alignment.
    pub fn geometry(&self) -> Geometry {
        Geometry::new(self.geometry, self.lineage.is_durable)
    }

    /// The name of the fabric between relay and target, such as `shm`.
    pub fn transport(&self) -> &str {
        self.transport.name()
    }

    /// Lends a new region and returns it as `count` zeroed buffers of `size` bytes.
    ///
    /// They can be used on any queue that is opened afterwards. A region stays lent until the
    /// connection closes, and a connection has at most 64.
    pub fn lend(&self, count: usize, size: usize) -> Result<Vec<Buffer>, Error> {
        let stride = size.checked_next_multiple_of(self.geometry().buffer_alignment);
        let stride = stride.unwrap_or(usize::MAX);
        let bytes = stride.saturating_mul(count) as u64;
        let mut line = self.control.line()?;
        let id = limits::next_region(&self.bounds(&line).region_bytes, bytes).map_err(invalid)?;
        let (region, pieces) = Region::create(count, size, stride)
            .map_err(|error| Error::Resources(format!("{error}; lend fewer or smaller buffers")))?;
        let exported = line.channel.export_region(id, &region);
        line.regions.push(region);
        let handle = exported.map_err(|error| self.control.fail(&mut line, error))?;
        let lend = Call::Lend { bytes, handle };
        self.control.call(&mut line, &lend, |answer| (answer == Answer::Lent).then_some(()))?;
        let buffer = |piece| Buffer { piece, region: id, lent_to: self.control.serial };
        Ok(pieces.into_iter().map(buffer).collect())
    }

    /// Opens a queue for this thread, with up to `depth` requests in flight. It returns once a
    /// probe has been through both hops of the new data path.
    pub fn open_queue(&self, depth: usize) -> Result<Queue, Error> {
        let depth = Depth::new(depth).ok_or_else(|| {
            Error::Invalid(format!(
                "depth {depth} is outside the allowed range of 1 to {MAX_DEPTH}"
            ))
        })?;
        let control = &self.control;
        let line = &mut *control.line()?;
        limits::next_queue(&(0..line.queues_opened).collect()).map_err(invalid)?;
        line.queues_opened += 1;
        let built = line.channel.plan_queue(depth).and_then(|build| build());
        let mut end = built.map_err(|error| control.fail(line, error))?;

        let address = control.drive(line, || end.poll_address())?;
        let peer = control.call(line, &Call::OpenQueue { depth, address }, |it| match it {
            Answer::QueueOpened { address } => Some(address),
            _ => None,
        })?;
        end.connect(&peer).map_err(|error| control.fail(line, error))?;
        control.drive(line, || end.poll_open())?;
        let mut probe = Probe::default();
        control.drive(line, || probe.poll(&mut *end))?;

        Ok(Queue::new(end, depth, self.bounds(line), control.clone(), self.options.io_timeout))
    }

    fn bounds(&self, line: &Line) -> Bounds {
        Bounds::new(self.geometry, line.regions.iter().map(|it| it.file().bytes() as u64))
    }

    /// Closes the connection, and waits until target and relay have let go of its regions.
    /// Requests still in flight fail.
    pub fn close(self) -> Result<(), Error> {
        self.control.close()
    }
}

fn invalid(excess: limits::Excess) -> Error {
    Error::Invalid(excess.to_string())
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connection")
            .field("geometry", &self.geometry)
            .field("transport", &self.transport)
            .finish_non_exhaustive()
    }
}
