//! One client's socket in the transmission phase. No call here waits.
//!
//! Replies are copied into the socket. If their pages were spliced, a proxy that splices them onward
//! could still be holding a buffer when its next request filled it.

mod departure;
mod inbox;
mod receive;

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Write};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use rustix::net::sockopt;
use smallvec::SmallVec;
use zcstore_client::Geometry;
use zcstore_os::Event;

pub use self::departure::log_departure;
use self::inbox::Inbox;
pub use self::receive::Intake;
use super::header::{Command, Extensions, Header};
use super::request::{ClientNumber, RequestId};
use super::worker::Worker;

/// Replies in one call.
const BATCH: usize = 64;

/// Room for a long reply in one call, but not for more than stays in the cache.
const SEND_BUFFER_BYTES: usize = 256 << 10;

/// A write whose data is arriving.
#[derive(Clone, Copy)]
struct Arriving {
    request: RequestId,
    bytes: usize,
    arrived: usize,
}

pub struct Client {
    id: ClientNumber,
    socket: UnixStream,
    geometry: Geometry,
    /// What its writes must be multiples of.
    minimum_size: u32,
    extensions: Extensions,
    inbox: Inbox,
    arriving: Option<Arriving>,
    /// Long writes come in runs, so after one the inbox takes only the next header.
    expects_long_write: bool,
    answers: VecDeque<RequestId>,
    sent_of_first: usize,
    requests: usize,
    bytes: usize,
    can_read: bool,
    can_write: bool,
    /// There has been an event since we last asked whether it has hung up.
    may_have_gone: bool,
    /// Its `NBD_CMD_DISC` has been taken off the socket.
    has_disconnected: bool,
    /// It has closed its socket after `NBD_CMD_DISC`. Its requests are served, and not answered.
    has_hung_up: bool,
    /// When its socket last took or gave anything.
    pub last_moved: Instant,
}

impl Client {
    /// `socket` must not block.
    pub fn new(
        id: ClientNumber,
        socket: UnixStream,
        geometry: Geometry,
        minimum_size: u32,
        extensions: Extensions,
    ) -> io::Result<Self> {
        sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER_BYTES)?;
        let (arriving, expects_long_write, answers, sent_of_first, requests, bytes) =
            Default::default();
        let (can_read, can_write) = (true, true);
        Ok(Self {
            id,
            socket,
            geometry,
            minimum_size,
            extensions,
            inbox: Inbox::new(),
            arriving,
            expects_long_write,
            answers,
            sent_of_first,
            requests,
            bytes,
            can_read,
            can_write,
            may_have_gone: false,
            has_disconnected: false,
            has_hung_up: false,
            last_moved: Instant::now(),
        })
    }

    pub fn event(&self) -> Event<'_> {
        Event::input_or_space(&self.socket)
    }

    pub fn on_event(&mut self) {
        (self.can_read, self.can_write, self.may_have_gone) = (true, true, true);
    }

    pub fn answer(&mut self, request: RequestId) {
        self.answers.push_back(request);
    }

    pub fn is_idle(&self) -> bool {
        self.requests == 0 && !self.has_left_requests()
    }

    /// Whether it has sent `NBD_CMD_DISC` and all before that has been served.
    pub fn is_done(&self) -> bool {
        self.has_disconnected && self.is_idle()
    }

    /// Since when it has held buffers that only its own next move can free.
    pub fn stalled_since(&self) -> Option<Instant> {
        (self.arriving.is_some() || !self.answers.is_empty()).then_some(self.last_moved)
    }

    /// Sends as many answers as the socket takes in one call. Returns whether it took anything.
    pub fn send(&mut self, worker: &mut Worker) -> io::Result<bool> {
        if self.has_hung_up {
            let moved = !self.answers.is_empty();
            while !self.answers.is_empty() {
                self.retire_first_answer(worker);
            }
            return Ok(moved);
        }
        if self.answers.is_empty() || !self.can_write {
            return Ok(false);
        }
        let answers =
            self.answers.iter().take(BATCH).flat_map(|&request| worker.request(request).answer());
        let mut slices: SmallVec<[_; 2 * BATCH]> = answers.map(IoSlice::new).collect();
        let mut unsent = &mut slices[..];
        IoSlice::advance_slices(&mut unsent, self.sent_of_first);
        let written = self.socket.write_vectored(unsent);
        drop(slices);
        match written.as_ref().map_err(io::Error::kind) {
            Err(ErrorKind::WouldBlock) => self.can_write = false,
            Err(ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => self.on_hang_up()?,
            _ => self.sent_of_first += written?,
        }
        while let Some(&id) = self.answers.front()
            && let bytes = worker.request(id).answer().map(<[u8]>::len).sum()
            && let Some(rest) = self.sent_of_first.checked_sub(bytes)
        {
            self.sent_of_first = rest;
            self.retire_first_answer(worker);
        }
        Ok(self.can_write)
    }

    fn retire_first_answer(&mut self, worker: &mut Worker) {
        if let Some(id) = self.answers.pop_front() {
            self.requests -= 1;
            self.bytes -= self.weight(&worker.request(id).header);
            worker.release(id);
        }
    }

    /// About how much memory a request takes: a large buffer, unless its blocks fit a small
    /// one. Long reads count fourfold, so that their data is still in the cache when it is sent.
    fn weight(&self, header: &Header) -> usize {
        let lead = (header.offset % self.geometry.io_alignment as u64) as usize;
        match (header.command, lead + header.length as usize) {
            (Command::Read, span) if span > 4096 => (4 * span).max(128 << 10),
            (Command::Write, span) if span > 4096 => span.max(128 << 10),
            _ => 4096,
        }
    }
}
