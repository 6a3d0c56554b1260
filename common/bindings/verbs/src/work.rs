//! The data path of a queue pair: chains of work requests in, completions out.
//!
//! Posting, polling and arming are inline functions in C, with no symbol to load. Like those, we
//! call the provider through the context's table.

use std::ffi::CStr;
use std::io;
use std::ptr::null_mut;

use zcstore_os::{Event, Memory};
use zcstore_verbs_sys as sys;

use crate::chain::SendChain;
use crate::error::check;
use crate::{Exposed, Purpose, QueuePair, Registration, Remote, Window};

/// A send queue's entries are freed only by a later completion, so one in this many asks for one.
const SIGNAL_INTERVAL: u64 = 32;

/// Completions taken in one poll.
const BATCH: usize = 64;

/// The kind of work is kept in the low bits of its id, since a failed completion does not give it.
const KIND_BITS: u32 = 3;
const KIND_NAMES: [&str; 5] = ["SEND", "RDMA WRITE", "RDMA READ", "RECV", "window BIND"];
const SEND: u64 = 0;
const RECEIVE: u64 = 3;
const BIND: u64 = 4;

/// Which way an RDMA operation moves its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// RDMA WRITE.
    ToPeer = 1,
    /// RDMA READ.
    FromPeer = 2,
}

/// A message that has arrived.
#[derive(Clone, Copy, Debug)]
pub struct Completion {
    /// Where in the message buffer its receive was posted.
    pub offset: u64,
    /// Its length.
    pub bytes: usize,
}

/// Work that failed. The queue pair is of no more use.
#[derive(Debug, thiserror::Error)]
#[error("{work} failed with \"{name}\" (status {status}, vendor code {vendor:#x}); {}", hint(*.status))]
pub struct WorkError {
    work: &'static str,
    name: String,
    status: sys::ibv_wc_status,
    vendor: u32,
}

fn hint(status: sys::ibv_wc_status) -> &'static str {
    match status {
        sys::IBV_WC_RETRY_EXC_ERR => {
            "no acknowledgement came: the peer has died, the two GIDs cannot reach each other (try \
             --gid-index), a firewall drops UDP port 4791, or a link cannot carry the MTU (try --mtu \
             1024)"
        }
        sys::IBV_WC_RNR_RETRY_EXC_ERR => "the peer had no receive posted, against its credits",
        sys::IBV_WC_REM_ACCESS_ERR => "the peer's memory key is wrong or has been withdrawn",
        sys::IBV_WC_REM_INV_REQ_ERR | sys::IBV_WC_LOC_LEN_ERR => {
            "the two ends disagree on a message's length, the MTU or the READ depth"
        }
        sys::IBV_WC_WR_FLUSH_ERR => "the queue pair has failed: the port or the peer may have gone",
        _ => "the kernel log of either machine may say more",
    }
}

/// A queue pair with its message buffer, and the work that is waiting to be posted on it.
///
/// Work on the send queue is numbered from 1 and completes in that order.
pub struct WorkQueues {
    /// Before the buffer, so that the NIC is done with that before it is unmapped.
    pair: QueuePair,
    buffer: Registration,
    ops: Operations,
    sends: SendChain,
    receives: Vec<(sys::ibv_recv_wr, sys::ibv_sge)>,
    completions: Box<[sys::ibv_wc]>,
    pushed: u64,
    signalled: u64,
    completed: u64,
}

// SAFETY: the pointers in the unposted work requests are set afresh by each `post`.
unsafe impl Send for WorkQueues {}

struct Operations {
    post_send: unsafe extern "C" fn(
        *mut sys::ibv_qp,
        *mut sys::ibv_send_wr,
        *mut *mut sys::ibv_send_wr,
    ) -> i32,
    post_recv: unsafe extern "C" fn(
        *mut sys::ibv_qp,
        *mut sys::ibv_recv_wr,
        *mut *mut sys::ibv_recv_wr,
    ) -> i32,
    poll_cq: unsafe extern "C" fn(*mut sys::ibv_cq, i32, *mut sys::ibv_wc) -> i32,
    req_notify_cq: unsafe extern "C" fn(*mut sys::ibv_cq, i32) -> i32,
}

impl WorkQueues {
    /// The fewest send queue entries that leave room for `chain` at once, whatever came before.
    pub fn sends_needed(chain: usize) -> usize {
        chain + SIGNAL_INTERVAL as usize
    }

    /// Gives `pair` a message buffer of `buffer_bytes`.
    pub fn new(pair: QueuePair, buffer_bytes: usize) -> io::Result<Self> {
        // SAFETY: the context is open, and its table never changes.
        let table = unsafe { (*pair.domain.device.context.as_ptr()).ops };
        let ops = || {
            Some(Operations {
                post_send: table.post_send?,
                post_recv: table.post_recv?,
                poll_cq: table.poll_cq?,
                req_notify_cq: table.req_notify_cq?,
            })
        };
        Ok(Self {
            ops: ops().ok_or_else(|| io::Error::other("the RDMA provider has no data path"))?,
            buffer: Registration::new(
                &pair.domain,
                Memory::private(buffer_bytes)?,
                Purpose::Messages,
            )?,
            sends: SendChain::new(pair.config.sends, pair.send_elements, pair.config.max_message),
            receives: Vec::with_capacity(pair.config.receives),
            completions: vec![sys::ibv_wc::default(); BATCH].into(),
            pair,
            pushed: 0,
            signalled: 0,
            completed: 0,
        })
    }

    /// The queue pair.
    pub fn pair(&self) -> &QueuePair {
        &self.pair
    }

    /// What messages are sent from and received into.
    #[inline]
    pub fn buffer(&self) -> &Memory {
        self.buffer.memory()
    }

    /// How much more work the send queue takes.
    #[inline]
    pub fn room(&self) -> usize {
        self.pair.config.sends.saturating_sub((self.pushed - self.completed) as usize)
    }

    /// The number of the last work that was pushed.
    #[inline]
    pub fn pushed(&self) -> u64 {
        self.pushed
    }

    /// The number of the last work that is known to be complete.
    #[inline]
    pub fn completed(&self) -> u64 {
        self.completed
    }

    /// Adds a receive into a part of the buffer.
    #[inline]
    pub fn push_receive(&mut self, offset: u64, bytes: u32) {
        let request = sys::ibv_recv_wr {
            wr_id: offset << KIND_BITS | RECEIVE,
            num_sge: 1,
            ..Default::default()
        };
        self.receives.push((request, self.buffer.element(offset, bytes)));
    }

    /// Adds a SEND of a part of the buffer, inline if it is short enough.
    #[inline]
    pub fn push_send(&mut self, offset: u64, bytes: u32) {
        let is_inline = bytes <= self.pair.inline_bytes;
        let element = self.buffer.element(offset, bytes);
        let request = self.push(SEND, sys::IBV_WR_SEND, Some(element));
        if is_inline {
            request.send_flags |= sys::IBV_SEND_INLINE;
        }
    }

    /// Adds an RDMA operation between a part of `local` and the peer's memory. It may become part
    /// of the work request before it, and then has that one's number.
    #[inline]
    pub fn push_rdma(
        &mut self,
        direction: Direction,
        local: &Registration,
        offset: u64,
        bytes: u32,
        remote: Remote,
    ) {
        let opcode = match direction {
            Direction::ToPeer => sys::IBV_WR_RDMA_WRITE,
            Direction::FromPeer => sys::IBV_WR_RDMA_READ,
        };
        let element = local.element(offset, bytes);
        if !self.sends.join(opcode, element, remote) {
            self.push(direction as u64, opcode, Some(element));
            self.sends.aim_last(remote, bytes);
        }
    }

    /// Adds an RDMA WRITE from pages that only the NIC can read.
    #[inline]
    pub fn push_from_exposed(&mut self, local: &Exposed, offset: u64, bytes: u32, remote: Remote) {
        self.push_rdma(Direction::ToPeer, &local.0, offset, bytes, remote);
    }

    /// Opens `window` to this queue pair's peer, ahead of any later SEND. It posts at once, since
    /// the provider reads the window's own structure.
    pub fn bind(&mut self, window: &Window) -> io::Result<()> {
        let Remote { address, key } = window.remote();
        let bind_info = sys::ibv_mw_bind_info {
            mr: window.registration.mr.as_ptr(),
            addr: address,
            length: window.memory().bytes() as u64,
            mw_access_flags: sys::IBV_ACCESS_REMOTE_WRITE,
        };
        let request = self.push(BIND, sys::IBV_WR_BIND_MW, None);
        request.__bindgen_anon_2.bind_mw = sys::ibv_send_wr__bindgen_ty_4__bindgen_ty_1 {
            mw: window.mw.as_ptr(),
            rkey: key,
            bind_info,
        };
        // If the receives fail, the request must not stay behind with its pointers.
        self.post().inspect_err(|_| _ = self.sends.clear())
    }

    #[inline]
    fn push(
        &mut self,
        kind: u64,
        opcode: u32,
        element: Option<sys::ibv_sge>,
    ) -> &mut sys::ibv_send_wr {
        self.pushed += 1;
        self.sends.push(self.pushed << KIND_BITS | kind, opcode, element);
        if self.pushed - self.signalled >= SIGNAL_INTERVAL {
            self.signal_last();
        }
        self.sends.last()
    }

    /// Asks for a completion of the last work that was pushed and not yet posted.
    #[inline]
    pub fn signal_last(&mut self) {
        if !self.sends.is_empty() {
            self.sends.last().send_flags |= sys::IBV_SEND_SIGNALED;
            self.signalled = self.pushed;
        }
    }

    /// Posts all that was pushed, as one chain for each queue. The receives go first, since a send
    /// may be what makes the peer use them.
    pub fn post(&mut self) -> io::Result<()> {
        let qp = self.pair.qp.as_ptr();
        if let Some(first) = link(&mut self.receives) {
            // SAFETY: the chain is valid until the call returns, and lies in the buffer.
            let code = unsafe { (self.ops.post_recv)(qp, first, &mut null_mut()) };
            let count = self.receives.drain(..).len();
            check(code, format_args!("ibv_post_recv({count} requests)"))?;
        }
        if let Some(first) = self.sends.link() {
            // SAFETY: the chain is valid until the call returns. The CPU reads only inline data,
            // which lies in the buffer; the NIC checks the rest against its keys.
            let code = unsafe { (self.ops.post_send)(qp, first, &mut null_mut()) };
            let count = self.sends.clear();
            check(code, format_args!("ibv_post_send({count} requests)"))?;
        }
        Ok(())
    }

    /// Takes a batch of completions, and passes on the messages among them. Returns whether there
    /// were any. The outer error is ours; the inner one is the work's.
    #[inline]
    pub fn poll(
        &mut self,
        mut arrived: impl FnMut(Completion),
    ) -> io::Result<Result<bool, WorkError>> {
        // SAFETY: the completion queue is alive, and the array has this many entries.
        let count = unsafe {
            (self.ops.poll_cq)(self.pair.cq.as_ptr(), BATCH as i32, self.completions.as_mut_ptr())
        };
        let count = usize::try_from(count).map_err(|_| {
            io::Error::other(format!("cannot run ibv_poll_cq: it returned {count}"))
        })?;
        for completion in &self.completions[..count] {
            let (id, kind) = (completion.wr_id >> KIND_BITS, completion.wr_id % (1 << KIND_BITS));
            if completion.status != sys::IBV_WC_SUCCESS {
                return Ok(Err(self.explain(completion, kind)));
            } else if kind == RECEIVE {
                arrived(Completion { offset: id, bytes: completion.byte_len as usize });
            } else {
                self.completed = id;
            }
        }
        Ok(Ok(count > 0))
    }

    #[cold]
    fn explain(&self, completion: &sys::ibv_wc, kind: u64) -> WorkError {
        let (library, status) = (self.pair.domain.device.library, completion.status);
        // SAFETY: it returns a static string for any value.
        let name = unsafe { CStr::from_ptr(library.ibv_wc_status_str(status)) };
        let (work, vendor) = (KIND_NAMES[kind as usize], completion.vendor_err);
        WorkError { work, name: name.to_string_lossy().into(), status, vendor }
    }

    /// Makes the event signal at the next completion. One that came before will not, so poll after.
    pub fn arm(&mut self) -> io::Result<()> {
        let (library, cq) = (self.pair.domain.device.library, self.pair.cq.as_ptr());
        let channel = self.pair.channel.0.as_ptr();
        // SAFETY: both are alive, and the channel serves only this queue. Each event is
        // acknowledged at once, or destroying the queue would wait for ever.
        let code = unsafe {
            while library.ibv_get_cq_event(channel, &mut null_mut(), &mut null_mut()) == 0 {
                library.ibv_ack_cq_events(cq, 1);
            }
            (self.ops.req_notify_cq)(cq, 0)
        };
        check(code, "ibv_req_notify_cq")
    }

    /// The completion channel.
    pub fn event(&self) -> Event<'_> {
        Event::input(&self.pair.channel)
    }
}

/// Points each request at its element and at the next request. Returns the first.
fn link(receives: &mut [(sys::ibv_recv_wr, sys::ibv_sge)]) -> Option<*mut sys::ibv_recv_wr> {
    let mut next = null_mut();
    for (request, element) in receives.iter_mut().rev() {
        (request.sg_list, request.next) = (element, next);
        next = request;
    }
    (!next.is_null()).then_some(next)
}
