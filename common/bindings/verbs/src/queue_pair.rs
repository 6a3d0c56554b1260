//! Creating and connecting a reliable queue pair, with its completion queue and its event.

use std::io;
use std::net::Ipv6Addr;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use zcstore_os::Doing;
use zcstore_verbs_sys as sys;

use crate::device::Owned;
use crate::error::{blame_memlock, check};
use crate::{Domain, Mtu, PeerAccess};

/// Inline sizes to ask for, in turn. No verb says what a device allows.
const INLINE_BYTES: [u32; 3] = [256, 64, 0];

/// From 17 ms to 2 s. One lost packet holds up its queue for that long.
const ACK_TIMEOUT_EXPONENTS: RangeInclusive<u8> = 12..=19;

/// One less than the most: Soft-RoCE takes 7 to mean for ever.
const RETRIES: u8 = 6;

/// Credits ensure that a receive is always posted, so "receiver not ready" is a fault.
const RNR_RETRIES: u8 = 0;

const ENTRY_BYTES_ESTIMATE: usize = 512;

const HOP_LIMIT: u8 = 64;

/// How long a NIC waits before it sends a packet again: 4.096 µs × 2^this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AckTimeout(u8);

impl AckTimeout {
    /// The longest with which all the attempts at a packet fit in `patience`.
    pub fn within(patience: Duration) -> Self {
        let fits = |&exponent: &u8| {
            Duration::from_nanos(4096 << exponent) * u32::from(RETRIES + 1) <= patience
        };
        Self(ACK_TIMEOUT_EXPONENTS.rev().find(fits).unwrap_or(*ACK_TIMEOUT_EXPONENTS.start()))
    }
}

/// How large a queue pair is, and what its peer may do.
#[derive(Clone, Copy, Debug)]
pub struct QueuePairConfig {
    /// The port that it uses.
    pub port: u8,
    /// Its partition, as an index into the port's table.
    pub pkey_index: u16,
    /// Entries in the send queue.
    pub sends: usize,
    /// Entries in the receive queue.
    pub receives: usize,
    /// The longest message that the path carries.
    pub max_message: u32,
    /// What the peer may do with memory that it has a key to.
    pub peer_access: PeerAccess,
}

/// The way to the peer's queue pair, as both ends have agreed on it.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    /// The peer's queue pair.
    pub number: u32,
    /// The peer's InfiniBand address.
    pub lid: u16,
    /// Needed on Ethernet, and between InfiniBand subnets.
    pub global: Option<GlobalRoute>,
    /// The smaller of the two ends'.
    pub mtu: Mtu,
    /// Selects the virtual lane or the Ethernet priority.
    pub service_level: u8,
    /// When a packet is sent again.
    pub ack_timeout: AckTimeout,
    /// The first packet sequence number that we send.
    pub send_psn: u32,
    /// The first that the peer sends.
    pub receive_psn: u32,
    /// RDMA READs that we may have outstanding.
    pub reads_issued: u8,
    /// RDMA READs that the peer may.
    pub reads_served: u8,
}

/// The addresses in each packet's network header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GlobalRoute {
    /// Ours, as an index into the port's table.
    pub gid_index: u8,
    /// The peer's.
    pub gid: Ipv6Addr,
    /// On RoCE v2, the IP header's DSCP and ECN byte.
    pub traffic_class: u8,
}

/// A queue pair. Dropping it ends all its work: the NIC then touches no memory for it any more.
pub struct QueuePair {
    pub(crate) qp: Owned<sys::ibv_qp>,
    pub(crate) cq: Owned<sys::ibv_cq>,
    pub(crate) channel: Channel,
    pub(crate) domain: Arc<Domain>,
    pub(crate) config: QueuePairConfig,
    pub(crate) inline_bytes: u32,
    pub(crate) send_elements: usize,
}

pub struct Channel(pub Owned<sys::ibv_comp_channel>);

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel is alive.
        unsafe { BorrowedFd::borrow_raw((*self.0.as_ptr()).fd) }
    }
}

impl QueuePair {
    /// A queue pair on which receives can be posted. Its completion queue has room for every work
    /// request at once, as when they are all flushed.
    pub fn new(domain: &Arc<Domain>, config: QueuePairConfig) -> io::Result<Self> {
        // A NIC pins its rings. How large their entries are is the provider's business.
        let pinned = (config.sends + config.receives) * ENTRY_BYTES_ESTIMATE;
        Self::create(domain, config).map_err(|error| blame_memlock(error, pinned))
    }

    fn create(domain: &Arc<Domain>, config: QueuePairConfig) -> io::Result<Self> {
        let device = &domain.device;
        let (library, context, name) = (device.library, device.context.as_ptr(), device.name());
        let entries = i32::try_from(config.sends + config.receives).map_err(io::Error::other)?;

        let verb = format_args!("ibv_create_comp_channel({name})");
        // SAFETY: the context stays open while the queue pair holds the domain.
        let channel = Channel(unsafe {
            Owned::new(
                library.ibv_create_comp_channel(context),
                library.ibv_destroy_comp_channel,
                verb,
            )?
        });
        rustix::io::ioctl_fionbio(&channel, true)
            .doing("make a completion channel non-blocking")?;

        let vector = device.next_vector();
        let verb = format_args!("ibv_create_cq({name}, {entries} entries)");
        // SAFETY: as above, and the channel outlives the completion queue.
        let cq = unsafe {
            let cq =
                library.ibv_create_cq(context, entries, null_mut(), channel.0.as_ptr(), vector);
            Owned::new(cq, library.ibv_destroy_cq, verb)?
        };

        let create = |max_inline_data: u32| {
            // Elements and inline data share their room in an entry, so these cost none.
            let room = max_inline_data as usize / size_of::<sys::ibv_sge>();
            let elements = room.min(device.max_elements).max(1);
            let cap = sys::ibv_qp_cap {
                max_send_wr: config.sends as u32,
                max_recv_wr: config.receives as u32,
                max_send_sge: elements as u32,
                max_recv_sge: 1,
                max_inline_data,
            };
            let (send_cq, recv_cq, qp_type) = (cq.as_ptr(), cq.as_ptr(), sys::IBV_QPT_RC);
            let mut wanted =
                sys::ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type, ..Default::default() };
            let verb =
                format_args!("ibv_create_qp({name}, {config:?}, {max_inline_data} bytes inline)");
            // SAFETY: the domain and the completion queue outlive the queue pair.
            let qp = unsafe {
                let qp = library.ibv_create_qp(domain.pd.as_ptr(), &mut wanted);
                Owned::new(qp, library.ibv_destroy_qp, verb)
            };
            // The device has written back what it gives, which can differ.
            qp.map(|qp| (qp, wanted.cap.max_inline_data, elements))
        };
        let [most, less, none] = INLINE_BYTES;
        let (qp, inline_bytes, send_elements) =
            create(most).or_else(|_| create(less)).or_else(|_| create(none))?;

        let pair =
            Self { qp, cq, channel, domain: domain.clone(), config, inline_bytes, send_elements };
        let attributes = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_INIT,
            pkey_index: config.pkey_index,
            port_num: config.port,
            qp_access_flags: config.peer_access.flags(),
            ..Default::default()
        };
        let mask = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
        pair.modify(attributes, mask, "INIT")?;
        log::debug!(
            "queue pair {}: interrupt vector {vector}, {inline_bytes} bytes inline",
            pair.number()
        );
        Ok(pair)
    }

    /// Its number, for the peer.
    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive, and its number never changes.
        unsafe { (*self.qp.as_ptr()).qp_num }
    }

    /// Makes it ready to receive and to send. On Ethernet the kernel resolves the peer's MAC
    /// address meanwhile, which can block for a second.
    pub fn connect(&self, path: &Path) -> io::Result<()> {
        let mut address = sys::ibv_ah_attr {
            dlid: path.lid,
            sl: path.service_level,
            port_num: self.config.port,
            ..Default::default()
        };
        if let Some(GlobalRoute { gid_index, gid, traffic_class }) = path.global {
            address.is_global = 1;
            address.grh = sys::ibv_global_route {
                dgid: sys::ibv_gid { raw: gid.octets() },
                flow_label: 0,
                sgid_index: gid_index,
                hop_limit: HOP_LIMIT,
                traffic_class,
            };
        }
        let attributes = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_RTR,
            ah_attr: address,
            path_mtu: path.mtu.0,
            dest_qp_num: path.number,
            rq_psn: path.receive_psn,
            max_dest_rd_atomic: path.reads_served,
            sq_psn: path.send_psn,
            max_rd_atomic: path.reads_issued,
            timeout: path.ack_timeout.0,
            retry_cnt: RETRIES,
            rnr_retry: RNR_RETRIES,
            ..Default::default()
        };
        let to_receive = sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER;
        self.modify(attributes, to_receive, "RTR")?;
        let to_send = sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_MAX_QP_RD_ATOMIC
            | sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY;
        self.modify(sys::ibv_qp_attr { qp_state: sys::IBV_QPS_RTS, ..attributes }, to_send, "RTS")
    }

    pub(crate) fn modify(
        &self,
        mut attributes: sys::ibv_qp_attr,
        mask: u32,
        state: &str,
    ) -> io::Result<()> {
        let (device, mask) = (&self.domain.device, mask | sys::IBV_QP_STATE);
        // SAFETY: the queue pair is alive, and the attributes hold no pointer.
        let code =
            unsafe { device.library.ibv_modify_qp(self.qp.as_ptr(), &mut attributes, mask as _) };
        check(
            code,
            format_args!("ibv_modify_qp({} port {}, to {state})", device.name(), self.config.port),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_attempts_at_a_packet_fit_in_the_patience_but_stay_frequent() {
        let exponents = [0, 300, 2500, 5000, u64::MAX]
            .map(|ms| AckTimeout::within(Duration::from_millis(ms)).0);
        assert_eq!(exponents, [12, 13, 16, 17, 19]);
    }
}
