//! Set-up and teardown, as the application sees them.

mod extents;
mod opening;
mod regions;

use std::sync::Arc;

use zcstore_os::{Clock, SystemClock};
use zcstore_protocol::control::channel::Call;
use zcstore_protocol::control::{self, Client, ClientId, Features, Text};
use zcstore_protocol::{self as protocol, Capacity, limits};
use zcstore_transport::InitiatorChannel;

pub use self::extents::Extent;
pub(crate) use self::opening::Negotiated;
use crate::control::Control;
use crate::data_path::{DataPath, checked_depth};
use crate::host::{new_client_id, this_host};
use crate::polling::block_on;
use crate::{Access, Error, Geometry, Options, Queue};

/// An attachment to one volume. Share it between threads and give each its own [`Queue`].
///
/// It is closed when it and all its queues have been dropped.
pub struct Connection {
    pub(crate) control: Arc<Control>,
    pub(crate) negotiated: Negotiated,
    pub(crate) capacity: Capacity,
    pub(crate) options: Options,
}

impl Connection {
    /// Connects, waiting up to [`Options::control_timeout`] for the relay to appear.
    pub fn open(options: &Options) -> Result<Self, Error> {
        limits::io_timeout(options.io_timeout).map_err(Error::invalid)?;
        Self::open_on(crate::dial::dial(options)?, Arc::new(SystemClock), options)
    }

    /// Connects over any channel and on any clock. For zcstore's own tests; not a stable interface.
    #[doc(hidden)]
    pub fn open_on(
        channel: Box<dyn InitiatorChannel>,
        clock: Arc<dyn Clock>,
        options: &Options,
    ) -> Result<Self, Error> {
        Self::attach(channel, clock, options, |id| options.access.on_wire(id))
    }

    pub(crate) fn attach(
        channel: Box<dyn InitiatorChannel>,
        clock: Arc<dyn Clock>,
        options: &Options,
        access: impl FnOnce(ClientId) -> control::Access,
    ) -> Result<Self, Error> {
        let client = Client { id: new_client_id()?, ..Client::default() };
        let access = access(client.id);
        let io_timeout = limits::io_timeout(options.io_timeout).map_err(Error::invalid)?;
        let control = Arc::new(Control::new(channel, clock.clone(), options.control_timeout));
        let volume = Text::of(options.volume.as_deref().unwrap_or_default());
        let (features, host) = (Features::OURS, this_host());
        let open = Call::Open { features, volume, io_timeout, access, client, host };
        block_on(&*clock, Self::negotiate(control, options, open))
    }

    /// Another connection to the same volume, which must have lost nothing meanwhile.
    pub(crate) fn open_again(&self, access: Access) -> Result<Self, Error> {
        let new = Self::open(&Options { access, ..self.options.clone() })?;
        let [was, is] =
            [self, &new].map(|side| (side.negotiated.admission.volume, side.negotiated.lineage));
        if was != is {
            let fault = control::Fault::new(
                control::Role::Target,
                control::Cause::OtherVolume,
                "now has another volume",
            );
            return Err(Error::ended(&fault));
        }
        Ok(new)
    }

    /// The volume's size and alignment. The size rises if the volume grows.
    pub fn geometry(&self) -> Geometry {
        self.control.check();
        self.known_geometry()
    }

    /// The same without a look at the channel.
    pub(crate) fn known_geometry(&self) -> Geometry {
        let Negotiated { geometry, lineage, .. } = self.negotiated;
        let capacity = self.capacity.get() & !u64::from(geometry.io_alignment - 1);
        Geometry::new(protocol::Geometry { capacity, ..geometry }, lineage.is_durable)
    }

    /// The name of the fabric between relay and target, such as `shm`.
    pub fn transport(&self) -> &str {
        self.negotiated.transport.name()
    }

    /// Opens a queue for this thread, with up to `depth` requests in flight. It returns once a
    /// probe has been through both hops of the new data path.
    pub fn open_queue(&self, depth: usize) -> Result<Queue, Error> {
        block_on(&*self.control.clock, DataPath::open(self, checked_depth(depth)?)).map(Queue::new)
    }

    /// Closes the connection, and waits until target and relay have let go of its regions.
    /// Requests still in flight fail.
    pub fn close(self) -> Result<(), Error> {
        block_on(&*self.control.clock, self.control.close())
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connection")
            .field("geometry", &self.negotiated.geometry)
            .field("transport", &self.negotiated.transport)
            .finish_non_exhaustive()
    }
}
