//! The front end's side of a vhost-user socket.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use vhost::vhost_user::message::{
    BackendReq, VhostUserConfigFlags, VhostUserHeaderFlag, VhostUserInflight,
};
use vhost::vhost_user::{self, VhostUserFrontend, VhostUserProtocolFeatures as Protocol};
use vhost::{VhostBackend, VhostUserDirtyLogRegion};
use virtio_bindings::virtio_config::VIRTIO_F_RING_PACKED;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;

use super::{Queue, Ram};
use crate::PATIENCE;

const LOG_ALL: u32 = 26;

/// A connection to a back end.
pub struct Frontend {
    /// For any message.
    pub socket: vhost_user::Frontend,
    /// Virtio's, as the back end has offered them.
    pub offered: u64,
    /// Whether the back end can keep an in-flight area.
    pub tracks_requests: bool,
    accepted: u64,
    backend_channel: UnixStream,
}

/// What a front end keeps for a back end's successor.
pub struct Inflight(VhostUserInflight, File);

impl Frontend {
    /// Connects, and accepts the features that are offered, but for the bits in `declined`.
    pub fn connect(path: &Path, declined: &[u32]) -> Self {
        let mut socket = vhost_user::Frontend::connect(path, 256).unwrap();
        socket.set_owner().unwrap();
        let offered = socket.get_features().unwrap();
        let wanted = Protocol::MQ
            | Protocol::LOG_SHMFD
            | Protocol::REPLY_ACK
            | Protocol::BACKEND_REQ
            | Protocol::CONFIG
            | Protocol::INFLIGHT_SHMFD
            | Protocol::CONFIGURE_MEM_SLOTS;
        let protocol = socket.get_protocol_features().unwrap() & wanted;
        socket.set_protocol_features(protocol).unwrap();
        socket.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        let accepted = declined
            .iter()
            .chain(&[LOG_ALL, VIRTIO_F_RING_PACKED])
            .fold(offered, |bits, bit| bits & !(1 << bit));
        socket.set_features(accepted).unwrap();
        let (backend_channel, theirs) = UnixStream::pair().unwrap();
        if protocol.contains(Protocol::BACKEND_REQ) {
            socket.set_backend_request_fd(&theirs).unwrap();
        }
        Self {
            socket,
            offered,
            tracks_requests: protocol.contains(Protocol::INFLIGHT_SHMFD),
            accepted,
            backend_channel,
        }
    }

    /// Makes these the guest's only regions.
    pub fn set_memory(&self, regions: &[&Ram]) {
        self.socket
            .set_mem_table(&Vec::from_iter(regions.iter().map(|it| it.description())))
            .unwrap();
    }

    /// Has the back end make an in-flight area. It is used after [`Self::set_inflight`].
    pub fn new_inflight(&mut self, queues: u16, queue_size: u16) -> Inflight {
        let (layout, file) =
            self.socket.get_inflight_fd(&VhostUserInflight::new(0, 0, queues, queue_size)).unwrap();
        Inflight(layout, file)
    }

    /// Has the back end track its requests there.
    pub fn set_inflight(&mut self, Inflight(layout, file): &Inflight) {
        self.socket.set_inflight_fd(layout, file.as_raw_fd()).unwrap();
    }

    /// Starts a queue from its used index, as QEMU does when it has lost a back end.
    pub fn start(&mut self, index: usize, queue: &mut Queue) {
        self.start_at(index, queue, queue.used_index());
    }

    /// Starts a queue from where a back end has stopped it.
    pub fn start_at(&mut self, index: usize, queue: &mut Queue, base: u16) {
        queue.has_event_index = self.accepted & 1 << VIRTIO_RING_F_EVENT_IDX != 0;
        let (socket, description) = (&mut self.socket, queue.description());
        socket.set_vring_num(index, description.queue_size).unwrap();
        socket.set_vring_base(index, base).unwrap();
        socket.set_vring_addr(index, &description).unwrap();
        socket.set_vring_err(index, &queue.error).unwrap();
        socket.set_vring_call(index, &queue.call).unwrap();
        socket.set_vring_kick(index, &queue.kick).unwrap();
        socket.set_vring_enable(index, true).unwrap();
    }

    /// Says whether the back end has to log the pages that it writes.
    pub fn want_log(&self, wants_log: bool) {
        self.socket.set_features(self.accepted | u64::from(wants_log) << LOG_ALL).unwrap();
    }

    /// Has the back end log there.
    pub fn set_log(&self, log: &Ram) {
        let region = VhostUserDirtyLogRegion {
            mmap_size: log.bytes,
            mmap_offset: 0,
            mmap_handle: log.file.as_raw_fd(),
        };
        self.socket.set_log_base(0, Some(region)).unwrap();
    }

    /// The little-endian number in `bytes` at `offset` of the configuration space.
    pub fn config(&mut self, offset: usize, bytes: usize) -> u64 {
        let (_, space) =
            self.socket.get_config(0, 60, VhostUserConfigFlags::WRITABLE, &[0; 60]).unwrap();
        space[offset..offset + bytes]
            .iter()
            .rev()
            .fold(0, |number, &byte| number << 8 | u64::from(byte))
    }

    /// Waits until the back end announces a change of its configuration.
    #[track_caller]
    pub fn await_announcement(&mut self) {
        let mut header = [0; 12];
        self.backend_channel.set_read_timeout(Some(PATIENCE)).unwrap();
        self.backend_channel.read_exact(&mut header).expect("an announcement");
        let header: [u32; 3] = zerocopy::transmute!(header);
        assert_eq!(header, [BackendReq::CONFIG_CHANGE_MSG.into(), 1, 0]);
    }
}
