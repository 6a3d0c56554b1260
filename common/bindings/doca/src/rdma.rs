//! A DOCA RDMA context with one reliable connection, on a worker's own engine.

use std::cell::RefCell;
use std::io;
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, ready};

use zcstore_doca_sys as sys;
use zcstore_os::Event;

use crate::context::{Context, Engine, NO_DATA, Notifier, on_task};
use crate::handle::copy_blob;
use crate::memory::{Buffers, LOCAL, RDMA};
use crate::{Device, Map, MessageBuffers, MessageQueue, Slots};

/// A user's choices. What is left out is the SDK's default.
#[derive(Clone, Copy, Debug, Default)]
pub struct RdmaSettings {
    /// The address to use.
    pub gid_index: Option<u8>,
    /// The service level of the packets that are sent.
    pub service_level: Option<u8>,
}

/// The memory that a target moves payload to and from.
pub struct Payload {
    /// Its own.
    pub local: Arc<Map>,

    /// How many transfers can be under way. Their slots are numbered after the messages'.
    pub slots: usize,
}

/// Which way a transfer moves its bytes.
#[derive(Clone, Copy, Debug)]
pub enum Direction {
    /// RDMA WRITE.
    ToRegion,
    /// RDMA READ.
    FromRegion,
}

/// One end of a fabric's queue.
pub struct Rdma {
    context: Context<sys::doca_rdma>,
    /// A target's alone. A relay has to poll Comch anyway.
    notifier: Option<Notifier>,
    slots: MessageBuffers,
    /// The local memory's buffers, then each region's.
    payload: Rc<RefCell<Vec<Option<Buffers>>>>,
    /// For each transfer that has not been reaped, its region.
    transfers: Box<[Option<usize>]>,
    exported: Option<(Vec<u8>, *mut sys::doca_rdma_connection)>,
    peer: Option<Vec<u8>>,
    is_connected: bool,
}

impl Rdma {
    /// A target's end if it has `payload`. Else a relay's, through which regions can be reached.
    pub fn new(
        device: &Arc<Device>,
        settings: RdmaSettings,
        shape: Slots,
        payload: Option<Payload>,
    ) -> io::Result<Self> {
        let (access, transfers) =
            payload.as_ref().map_or((LOCAL | RDMA, 0), |it| (LOCAL, it.slots));
        let notifier = payload.as_ref().map(|_| Notifier::new()).transpose()?;
        let engine = notifier.as_ref().map_or_else(Engine::new, |it| Ok(it.engine.clone()))?;
        let local = payload.map(|it| Buffers::overlaid(it.local, transfers)).transpose()?;
        let payload = Rc::new(RefCell::new(vec![local]));
        let slots = MessageBuffers::new(device, shape, LOCAL)?;
        let needs = (slots.buffers.clone(), payload.clone(), device.clone());

        // SAFETY: the context holds its device and every buffer, and is configured while idle.
        let mut context = unsafe {
            let object = create!(doca_rdma_create(device.handle.as_ptr()), doca_rdma_destroy)?;
            let context = Context::new(
                object,
                sys::doca_rdma_as_ctx,
                &engine,
                shape.count() + transfers,
                needs,
            )?;
            let it = context.object();
            call!(doca_rdma_set_permissions(it, access))?;
            call!(doca_rdma_set_send_queue_size(it, (shape.sends + transfers) as u32))?;
            // Later releases refuse this, and size the queue by the pool.
            sys::doca_rdma_set_recv_queue_size(it, shape.receives as u32);
            if let Some(index) = settings.gid_index {
                call!(doca_rdma_set_gid_index(it, index.into()))?;
            }
            if let Some(level) = settings.service_level {
                call!(doca_rdma_set_sl(it, level.into()))?;
            }
            macro_rules! pool {
                ($configure:ident, $size:expr) => {
                    call!($configure(
                        it,
                        Some(on_task::<_, ()>),
                        Some(on_task::<_, ()>),
                        $size as u32
                    ))?
                };
            }
            pool!(doca_rdma_task_send_set_conf, shape.sends);
            pool!(doca_rdma_task_receive_set_conf, shape.receives);
            if transfers > 0 {
                pool!(doca_rdma_task_read_set_conf, transfers);
                pool!(doca_rdma_task_write_set_conf, transfers);
            }
            context
        };
        context.start()?;
        let transfers = vec![None; transfers].into();
        Ok(Self {
            context,
            notifier,
            slots,
            payload,
            transfers,
            exported: None,
            peer: None,
            is_connected: false,
        })
    }

    /// Lets transfers reach a region under this number, or no longer.
    pub fn set_region(&mut self, region: usize, map: Option<Arc<Map>>) -> io::Result<()> {
        if self.transfers.contains(&Some(region)) {
            return Err(io::Error::other("a region was changed while a transfer was using it"));
        }
        let buffers = map.map(|map| Buffers::overlaid(map, self.transfers.len())).transpose()?;
        let mut payload = self.payload.borrow_mut();
        let places = payload.len().max(region + 2);
        payload.resize_with(places, || None);
        payload[1 + region] = buffers;
        Ok(())
    }

    fn connection(&self) -> io::Result<*mut sys::doca_rdma_connection> {
        let connection = self.exported.as_ref().filter(|_| self.is_connected).map(|it| it.1);
        connection
            .ok_or_else(|| io::Error::other("an RDMA context was used before it was connected"))
    }

    /// Queues a transfer of `bytes` between an offset of the local memory and one of a region.
    pub fn transfer(
        &mut self,
        slot: usize,
        direction: Direction,
        local_offset: u64,
        (region, region_offset): (usize, u64),
        bytes: usize,
    ) -> io::Result<()> {
        let (connection, index) = (self.connection()?, slot - self.slots.shape.count());
        let payload = self.payload.borrow();
        let (Some(local), Some(Some(remote))) = (&payload[0], payload.get(1 + region)) else {
            return Err(io::Error::other("a transfer names memory that its queue lacks"));
        };
        assert!(self.transfers[index].is_none(), "a slot has one transfer at a time");
        self.transfers[index] = Some(region);
        // SAFETY: the context holds both buffers, which `set_region` leaves alone until the task
        // has been reaped. The connection is its own.
        unsafe {
            match direction {
                Direction::ToRegion => {
                    let from = local.source(index, local_offset, bytes)?;
                    let to = remote.destination(index, region_offset, bytes)?;
                    let make = |it, out| {
                        call!(doca_rdma_task_write_allocate_init(
                            it, connection, from, to, NO_DATA, out
                        ))
                    };
                    self.context.queue(slot, make, sys::doca_rdma_task_write_as_task)
                }
                Direction::FromRegion => {
                    let from = remote.source(index, region_offset, bytes)?;
                    let to = local.destination(index, local_offset, bytes)?;
                    let make = |it, out| {
                        call!(doca_rdma_task_read_allocate_init(
                            it, connection, from, to, NO_DATA, out
                        ))
                    };
                    self.context.queue(slot, make, sys::doca_rdma_task_read_as_task)
                }
            }
        }
    }
}

impl MessageQueue for Rdma {
    /// Releases differ on whether this is done while starting or running, so it waits for neither.
    fn poll_address(&mut self) -> Poll<io::Result<Vec<u8>>> {
        if let Some((address, _)) = &self.exported {
            return Poll::Ready(Ok(address.clone()));
        }
        let (it, mut connection) = (self.context.object(), null_mut());
        // SAFETY: the context has been started, and the blob lives as long as it does.
        let address = unsafe {
            copy_blob(|blob, length| call!(doca_rdma_export(it, blob, length, &mut connection)))?
        };
        self.exported = Some((address.clone(), connection));
        Poll::Ready(Ok(address))
    }

    fn connect(&mut self, peer: &[u8]) -> io::Result<()> {
        self.peer = Some(peer.into());
        Ok(())
    }

    fn poll_open(&mut self) -> Poll<io::Result<()>> {
        ready!(self.poll_address()?);
        if let (Some(peer), Some((_, connection))) = (self.peer.take(), &self.exported) {
            // SAFETY: the connection came from this context's export, and the SDK checks the blob.
            unsafe {
                call!(doca_rdma_connect(
                    self.context.object(),
                    peer.as_ptr().cast(),
                    peer.len(),
                    *connection
                ))?
            };
            self.is_connected = true;
        }
        self.progress();
        if self.is_connected { self.context.poll_running() } else { Poll::Pending }
    }

    fn slots(&self) -> &MessageBuffers {
        &self.slots
    }

    fn receive(&mut self, slot: usize) -> io::Result<()> {
        let buffer = self.slots.buffers.destination(slot, 0, self.slots.shape.bytes)?;
        // SAFETY: the context holds the buffer.
        unsafe {
            let make =
                |it, out| call!(doca_rdma_task_receive_allocate_init(it, buffer, NO_DATA, out));
            self.context.queue(slot, make, sys::doca_rdma_task_receive_as_task)
        }
    }

    fn send(&mut self, slot: usize, bytes: usize) -> io::Result<()> {
        let (connection, buffer) = (self.connection()?, self.slots.buffers.source(slot, 0, bytes)?);
        // SAFETY: the context holds the buffer, and the connection is its own.
        unsafe {
            let make = |it, out| {
                call!(doca_rdma_task_send_allocate_init(it, connection, buffer, NO_DATA, out))
            };
            self.context.queue(slot, make, sys::doca_rdma_task_send_as_task)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.context.flush(false)
    }

    fn progress(&mut self) -> bool {
        self.context.engine().progress()
    }

    fn event(&self) -> Option<Event<'_>> {
        self.notifier.as_ref().map(Event::input)
    }

    fn arm(&mut self) -> io::Result<bool> {
        let is_armed = self.notifier.as_ref().map(Notifier::arm).transpose()?.is_some();
        Ok(is_armed && !self.context.has_unsubmitted())
    }

    fn reap(&mut self) -> io::Result<Option<usize>> {
        match self.context.reap() {
            Some((_, Err(name))) => {
                let why = format!("cannot be reached by RDMA: a task failed with {name}");
                Err(io::Error::new(io::ErrorKind::InvalidData, why))
            }
            Some((slot, Ok(()))) => {
                if let Some(index) = slot.checked_sub(self.slots.shape.count()) {
                    self.transfers[index] = None;
                }
                Ok(Some(slot))
            }
            None => Ok(None),
        }
    }

    fn poll_close(&mut self) -> Poll<()> {
        self.context.poll_stop()
    }
}
