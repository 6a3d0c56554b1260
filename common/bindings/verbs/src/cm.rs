//! The listening side of librdmacm, for peers that find a queue pair by IP address and port.
//!
//! The connection manager only agrees on the path. The queue pair is made as any other.

use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::LazyLock;

use rustix::net::SocketAddrAny;
use rustix::net::addr::{SocketAddrOpaque, SocketAddrStorage};
use zcstore_os::{Doing, Event};
use zcstore_verbs_sys as sys;

use crate::QueuePair;

const PORT_SPACE_TCP: c_int = 0x0106;
const BACKLOG: c_int = 1024;

const CONNECT_REQUEST: c_int = 4;
const ESTABLISHED: c_int = 9;
const DEVICE_REMOVAL: c_int = 11;
const ADDRESS_CHANGE: c_int = 14;

/// The peer sends again for as long as we have no receive posted.
const ENDLESS_RETRIES: u8 = 7;

#[repr(C)]
struct RawChannel {
    fd: c_int,
}

/// The start of `rdma_cm_id`.
#[repr(C)]
struct RawId {
    verbs: *mut sys::ibv_context,
    channel_context_and_qp: [*mut c_void; 3],
    local: SocketAddrStorage,
    peer: SocketAddrStorage,
    gids_and_pkey: [u64; 5],
    paths: *mut c_void,
    path_count: c_int,
    padding: c_int,
    port_space: c_int,
    port: u8,
}

/// `rdma_conn_param`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    private_data: *const u8,
    private_bytes: u8,
    reads_served: u8,
    reads_issued: u8,
    flow_control: u8,
    retries: u8,
    rnr_retries: u8,
    srq: u8,
    queue_pair: u32,
}

/// The start of `rdma_cm_event`.
#[repr(C)]
struct RawEvent {
    id: *mut RawId,
    listener: *mut RawId,
    kind: c_int,
    status: c_int,
    parameters: Parameters,
}

zcstore_os::dynamic_library! {
    Api = "librdmacm.so.1";
    rdma_create_event_channel() -> *mut RawChannel;
    rdma_destroy_event_channel(*mut RawChannel);
    rdma_create_id(*mut RawChannel, *mut *mut RawId, *mut c_void, c_int) -> c_int;
    rdma_destroy_id(*mut RawId) -> c_int;
    rdma_migrate_id(*mut RawId, *mut RawChannel) -> c_int;
    rdma_bind_addr(*mut RawId, *const SocketAddrOpaque) -> c_int;
    rdma_listen(*mut RawId, c_int) -> c_int;
    rdma_get_cm_event(*mut RawChannel, *mut *mut RawEvent) -> c_int;
    rdma_ack_cm_event(*mut RawEvent) -> c_int;
    rdma_init_qp_attr(*mut RawId, *mut sys::ibv_qp_attr, *mut c_int) -> c_int;
    rdma_accept(*mut RawId, *const Parameters) -> c_int;
    rdma_reject(*mut RawId, *const u8, u8) -> c_int;
    rdma_disconnect(*mut RawId) -> c_int;
}

static API: LazyLock<Result<Api, String>> = LazyLock::new(Api::load);

fn check(result: c_int, call: &str) -> io::Result<()> {
    if result == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error()).doing(format_args!("run {call}"))
    }
}

struct Channel(&'static Api, NonNull<RawChannel>);

/// An id with a channel of its own, once it has been accepted.
struct Id(&'static Api, NonNull<RawId>);

// SAFETY: librdmacm is thread-safe, and none of its objects belongs to a thread.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Send for Id {}

impl Channel {
    fn new(api: &'static Api) -> io::Result<Self> {
        // SAFETY: it takes no argument.
        let channel = NonNull::new(unsafe { (api.rdma_create_event_channel)() });
        let channel =
            channel.ok_or_else(io::Error::last_os_error).doing("open /dev/infiniband/rdma_cm")?;
        let channel = Self(api, channel);
        rustix::io::ioctl_fionbio(&channel, true).doing("make a channel non-blocking")?;
        Ok(channel)
    }

    /// Has `read` look at the next event, if there is one.
    fn next<T>(&self, read: impl FnOnce(&RawEvent) -> T) -> Option<T> {
        let mut event = null_mut();
        // SAFETY: the channel is alive, and an event is valid until it is acknowledged.
        unsafe {
            ((self.0.rdma_get_cm_event)(self.1.as_ptr(), &mut event) == 0).then(|| {
                let found = read(&*event);
                (self.0.rdma_ack_cm_event)(event);
                found
            })
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel is alive.
        unsafe { BorrowedFd::borrow_raw(self.1.as_ref().fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: it is destroyed only here, and each owner drops its id first.
        unsafe { (self.0.rdma_destroy_event_channel)(self.1.as_ptr()) };
    }
}

impl Id {
    fn raw(&self) -> &RawId {
        // SAFETY: the id is alive, and only our own calls change it.
        unsafe { self.1.as_ref() }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: it is destroyed only here, and each of its events has been acknowledged.
        unsafe { (self.0.rdma_destroy_id)(self.1.as_ptr()) };
    }
}

fn address_of(storage: &SocketAddrStorage) -> SocketAddr {
    // SAFETY: librdmacm zeroes an id, so all of the storage is initialised.
    let any = unsafe { SocketAddrAny::read(storage, size_of::<SocketAddrStorage>() as _) };
    any.try_into().unwrap_or(SocketAddr::from(([0; 4], 0)))
}

/// Listens for peers' requests to connect.
pub struct CmListener {
    id: Id,
    channel: Channel,
}

/// A peer's request. Dropping it rejects it.
pub struct CmRequest {
    id: Id,
    private_data: Vec<u8>,
    /// The most RDMA READs that the peer serves at once.
    reads_issued: u8,
}

/// A connection that has been accepted. Dropping it tells the peer that it has ended.
pub struct CmConnection {
    id: Id,
    channel: Channel,
}

impl CmListener {
    /// Listens at an address of an RDMA device, or at those of all.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let missing =
            |why| io::Error::other(format!("{why}; install librdmacm (Debian: librdmacm1)"));
        let channel = Channel::new(API.as_ref().map_err(missing)?)?;
        let (api, mut id, address) = (channel.0, null_mut(), SocketAddrAny::from(address));
        // SAFETY: the channel outlives the id, and the address is read only during the call.
        unsafe {
            check(
                (api.rdma_create_id)(channel.1.as_ptr(), &mut id, null_mut(), PORT_SPACE_TCP),
                "rdma_create_id",
            )?;
            let listener = Self { id: Id(api, NonNull::new_unchecked(id)), channel };
            check((api.rdma_bind_addr)(id, address.as_ptr().cast()), "rdma_bind_addr")?;
            check((api.rdma_listen)(id, BACKLOG), "rdma_listen").map(|()| listener)
        }
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        address_of(&self.id.raw().local)
    }

    /// The next request. After an error, it listens no more.
    pub fn next(&self) -> io::Result<Option<CmRequest>> {
        let read = |event: &RawEvent| match (event.kind, NonNull::new(event.id)) {
            (CONNECT_REQUEST, Some(id)) => {
                let Parameters { private_data, private_bytes, reads_issued, .. } = event.parameters;
                // SAFETY: an event has that much private data, unless it has none.
                let data = NonNull::new(private_data.cast_mut()).map(|start| unsafe {
                    std::slice::from_raw_parts(start.as_ptr(), private_bytes.into()).to_vec()
                });
                let private_data = data.unwrap_or_default();
                Some(Ok(CmRequest { id: Id(self.id.0, id), private_data, reads_issued }))
            }
            (DEVICE_REMOVAL | ADDRESS_CHANGE, _) => {
                Some(Err(io::Error::other("its device has gone or changed")))
            }
            _ => None,
        };
        std::iter::from_fn(|| self.channel.next(read)).flatten().next().transpose()
    }

    /// Signals when there is a request.
    pub fn event(&self) -> Event<'_> {
        Event::input(&self.channel)
    }
}

impl CmRequest {
    /// What the peer has sent along.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// The name of the device that it has come to.
    pub fn device(&self) -> String {
        // SAFETY: a request's id has an open context, whose device's name ends in a zero.
        let name = unsafe { CStr::from_ptr((*(*self.id.raw().verbs).device).name.as_ptr()) };
        name.to_string_lossy().into()
    }

    /// That device's port.
    pub fn port(&self) -> u8 {
        self.id.raw().port
    }

    /// The address that it has come to.
    pub fn local_address(&self) -> SocketAddr {
        address_of(&self.id.raw().local)
    }

    /// The address that it has come from.
    pub fn peer_address(&self) -> SocketAddr {
        address_of(&self.id.raw().peer)
    }

    /// Tells the peer why not.
    pub fn reject(&self, private_data: &[u8; 4]) {
        // SAFETY: the id is alive, and the data has this length.
        unsafe { (self.id.0.rdma_reject)(self.id.1.as_ptr(), private_data.as_ptr(), 4) };
    }

    /// Connects `pair` to the peer's, which may then send but not reach our memory. This can block.
    pub fn accept(self, pair: &QueuePair, private_data: &[u8; 32]) -> io::Result<CmConnection> {
        let (api, id) = (self.id.0, self.id.1.as_ptr());
        let reads_issued = self.reads_issued.min(pair.domain.device.limits().reads_issued);
        let connection = CmConnection { channel: Channel::new(api)?, id: self.id };
        // SAFETY: the id and its new channel are alive, and none of its events is outstanding.
        let migrated = unsafe { (api.rdma_migrate_id)(id, connection.channel.1.as_ptr()) };
        check(migrated, "rdma_migrate_id")?;
        for (qp_state, name) in
            [(sys::IBV_QPS_INIT, "INIT"), (sys::IBV_QPS_RTR, "RTR"), (sys::IBV_QPS_RTS, "RTS")]
        {
            let (mut attributes, mut mask) =
                (sys::ibv_qp_attr { qp_state, ..Default::default() }, 0);
            // SAFETY: the id is alive, and the call fills a structure of this type.
            let filled = unsafe { (api.rdma_init_qp_attr)(id, &mut attributes, &mut mask) };
            check(filled, "rdma_init_qp_attr")?;
            (attributes.qp_access_flags, attributes.max_dest_rd_atomic) = (0, 0);
            attributes.max_rd_atomic = reads_issued;
            pair.modify(attributes, mask as u32, name)?;
        }
        let parameters = Parameters {
            private_data: private_data.as_ptr(),
            private_bytes: 32,
            reads_served: 0,
            reads_issued,
            flow_control: 1,
            retries: 0,
            rnr_retries: ENDLESS_RETRIES,
            srq: 0,
            queue_pair: pair.number(),
        };
        // SAFETY: the id is alive, and the private data has the length that is given.
        check(unsafe { (api.rdma_accept)(id, &parameters) }, "rdma_accept").map(|()| connection)
    }
}

impl CmConnection {
    /// Takes the events that have come. Returns `false` if one of them has ended it.
    pub fn is_open(&self) -> bool {
        std::iter::from_fn(|| self.channel.next(|event| event.kind)).all(|kind| kind == ESTABLISHED)
    }

    /// Signals when it may have ended.
    pub fn event(&self) -> Event<'_> {
        Event::input(&self.channel)
    }
}

impl Drop for CmConnection {
    fn drop(&mut self) {
        // SAFETY: the id is alive.
        unsafe { (self.id.0.rdma_disconnect)(self.id.1.as_ptr()) };
    }
}
