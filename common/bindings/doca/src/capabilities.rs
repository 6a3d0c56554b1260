//! A device's limits, to which every pool and message is fitted.

use std::fmt;

use zcstore_doca_sys as sys;

/// The entries of an address table that a context can be told to use.
const USABLE_GIDS: u32 = 256;

/// A limit that the SDK does not give is 0.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// The longest Comch control message.
    pub control_bytes: usize,
    /// The clients of one Comch server. The SDK itself turns further ones away.
    pub clients: usize,
    /// The pairs of a producer and a consumer on one connection.
    pub fast_paths: usize,
    /// The tasks of one consumer.
    pub comch_receives: usize,
    /// The tasks of one producer.
    pub comch_sends: usize,
    /// The longest message from a producer to a consumer.
    pub fast_path_bytes: usize,
    /// The entries of an RDMA send queue, which transfers use too.
    pub rdma_sends: usize,
    /// The entries of an RDMA receive queue.
    pub rdma_receives: usize,
    /// The most that one RDMA task moves.
    pub rdma_bytes: usize,
    /// The RDMA addresses that it has.
    pub gids: usize,
}

impl Capabilities {
    /// # Safety
    ///
    /// `info` is an entry of a list that is alive.
    pub(crate) unsafe fn read(info: *mut sys::doca_devinfo) -> Self {
        let limit =
            |ask: unsafe extern "C" fn(*const sys::doca_devinfo, *mut u32) -> sys::doca_error_t| {
                let mut answer = 0;
                // SAFETY: the caller's promise.
                if unsafe { ask(info, &mut answer) } == sys::DOCA_SUCCESS { answer } else { 0 }
            };
        let is_in_use = |&index: &u32| {
            let mut gid = sys::doca_rdma_gid { raw: Default::default() };
            // SAFETY: the caller's promise, and there is room for the one entry.
            unsafe {
                sys::doca_rdma_cap_get_gid(info, index, 1, &mut gid) == sys::DOCA_SUCCESS
                    && gid.raw != [0; 16]
            }
        };
        let both = |consumer, producer| limit(consumer).min(limit(producer)) as usize;
        Self {
            control_bytes: limit(sys::doca_comch_cap_get_max_msg_size) as usize,
            clients: limit(sys::doca_comch_cap_get_max_clients) as usize,
            fast_paths: both(
                sys::doca_comch_consumer_cap_get_max_consumers,
                sys::doca_comch_producer_cap_get_max_producers,
            ),
            comch_receives: limit(sys::doca_comch_consumer_cap_get_max_num_tasks) as usize,
            comch_sends: limit(sys::doca_comch_producer_cap_get_max_num_tasks) as usize,
            fast_path_bytes: both(
                sys::doca_comch_consumer_cap_get_max_buf_size,
                sys::doca_comch_producer_cap_get_max_buf_size,
            ),
            rdma_sends: limit(sys::doca_rdma_cap_get_max_send_queue_size) as usize,
            rdma_receives: limit(sys::doca_rdma_cap_get_max_recv_queue_size) as usize,
            rdma_bytes: limit(sys::doca_rdma_cap_get_max_message_size) as usize,
            gids: (0..limit(sys::doca_rdma_cap_get_gid_table_size).min(USABLE_GIDS))
                .filter(is_in_use)
                .count(),
        }
    }
}

/// One line for RDMA, and one for Comch if the device has it.
impl fmt::Display for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            control_bytes,
            clients,
            fast_paths,
            comch_receives,
            comch_sends,
            fast_path_bytes,
            rdma_sends,
            rdma_receives,
            rdma_bytes,
            gids,
        } = self;
        write!(
            f,
            "RDMA: {gids} GIDs, {rdma_sends} sends and {rdma_receives} receives a queue, {rdma_bytes} bytes a task"
        )?;
        if *control_bytes > 0 {
            write!(
                f,
                "\nComch: {clients} clients with {fast_paths} queues each, {comch_sends} sends and {comch_receives} \
                 receives of {fast_path_bytes} bytes a queue, control messages of {control_bytes} bytes"
            )?;
        }
        Ok(())
    }
}
