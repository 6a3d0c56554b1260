//! One client's socket in the transmission phase. No call here waits.
//!
//! The kernel copies data straight between the socket and the lent buffers. So a write's data is
//! never read along with the headers before it: those are looked at first, without taking them.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, recv, sockopt};
use smallvec::SmallVec;
use zcstore_client::Geometry;
use zcstore_os::Event;

use super::engine::{Engine, JobId};
use super::job::{ClientId, Job, Part};
use super::wire::{Command, Errno, HEADER_BYTES, Header};

/// Headers taken at a time, and slices in one call.
const BATCH: usize = 64;

/// Reads of the socket before what they brought is passed on.
const READS_PER_TURN: usize = 16;

/// What one client may have under way, unless it is a single request.
const MAX_JOBS: usize = 256;
const MAX_BYTES: usize = 8 << 20;

/// Room for a long reply in one call, but not for more than stays in the cache.
const SEND_BUFFER_BYTES: usize = 256 << 10;

pub struct Client {
    id: ClientId,
    socket: UnixStream,
    geometry: Geometry,
    /// Headers that have been taken off the socket, the last perhaps in part.
    headers: VecDeque<u8>,
    /// The write whose data is arriving, and how much of that has.
    arriving: Option<(JobId, usize)>,
    /// Writes come in runs, and looking ahead for more headers then finds none.
    expects_write: bool,
    answers: VecDeque<JobId>,
    sent_of_first: usize,
    jobs: usize,
    bytes: usize,
    can_read: bool,
    can_write: bool,
    /// There has been an event since we last asked whether it has hung up.
    may_have_gone: bool,
    is_leaving: bool,
    /// When its socket last took or gave anything.
    pub last_moved: Instant,
}

impl Client {
    pub fn new(id: ClientId, socket: UnixStream, geometry: Geometry) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER_BYTES)?;
        let (headers, arriving, expects_write, answers, sent_of_first, jobs, bytes, is_leaving) =
            Default::default();
        let (can_read, can_write) = (true, true);
        Ok(Self {
            id,
            socket,
            geometry,
            headers,
            arriving,
            expects_write,
            answers,
            sent_of_first,
            jobs,
            bytes,
            can_read,
            can_write,
            may_have_gone: false,
            is_leaving,
            last_moved: Instant::now(),
        })
    }

    pub fn event(&self) -> Event<'_> {
        Event::input_or_space(&self.socket)
    }

    pub fn on_event(&mut self) {
        (self.can_read, self.can_write, self.may_have_gone) = (true, true, true);
    }

    pub fn answer(&mut self, job: JobId) {
        self.answers.push_back(job);
    }

    pub fn is_idle(&self) -> bool {
        self.jobs == 0
    }

    /// Whether it has said goodbye and has had all its answers.
    pub fn is_done(&self) -> bool {
        self.is_leaving && self.is_idle()
    }

    /// Since when it has held buffers that only its own next move can free.
    pub fn stalled_since(&self) -> Option<Instant> {
        (self.arriving.is_some() || !self.answers.is_empty()).then_some(self.last_moved)
    }

    /// Gives up the jobs that are not in the engine's hands.
    pub fn abandon(self, engine: &mut Engine) {
        let arriving = self.arriving.map(|(job, _)| job);
        self.answers.into_iter().chain(arriving).for_each(|job| engine.release(job));
        engine.cancel(|client| client == self.id);
    }

    /// Takes requests, or refuses them all with `outage`. Returns whether anything moved.
    pub fn receive(&mut self, engine: &mut Engine, outage: Option<Errno>) -> io::Result<bool> {
        let mut moved = false;
        for _ in 0..READS_PER_TURN {
            while self.arriving.is_none() && !self.is_leaving && self.headers.len() >= HEADER_BYTES
            {
                if !self.take_request(engine, outage)? {
                    return self.check_presence().map(|()| moved);
                }
                moved = true;
            }
            if !self.can_read || self.is_leaving {
                break;
            }
            match self.read(engine) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.can_read = false,
                // It has gone without a goodbye, and its held writes must not follow a successor's.
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                count => moved |= count? > 0,
            }
        }
        Ok(moved)
    }

    /// While there is no room for its requests it is not read, and with no answer to send either,
    /// nothing else would find out that it has died.
    fn check_presence(&mut self) -> io::Result<()> {
        if self.answers.is_empty() && std::mem::take(&mut self.may_have_gone) {
            let mut socket = [PollFd::new(&self.socket, PollFlags::empty())];
            rustix::io::retry_on_intr(|| poll(&mut socket, Some(&Timespec::default())))?;
            if socket[0].revents().contains(PollFlags::HUP) {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }

    /// Returns whether there was room for it.
    fn take_request(&mut self, engine: &mut Engine, outage: Option<Errno>) -> io::Result<bool> {
        let header = Header::decode(std::array::from_fn(|index| self.headers[index]))?;
        if header.command == Command::Disconnect {
            self.is_leaving = true;
            return Ok(true);
        }
        if self.jobs >= MAX_JOBS || (self.jobs > 0 && self.bytes + self.weight(&header) > MAX_BYTES)
        {
            return Ok(false);
        }
        let job =
            match header.check(self.geometry.capacity, self.geometry.read_only).err().or(outage) {
                Some(error) => Job::refused(self.id, header, error),
                None => Job::new(self.id, header, self.geometry),
            };
        let Some(job) = engine.admit(job) else { return Ok(false) };
        self.headers.drain(..HEADER_BYTES);
        self.jobs += 1;
        self.bytes += self.weight(&header);
        self.expects_write = header.command == Command::Write;
        match header.payload_bytes() {
            0 => engine.start(job),
            _ => self.arriving = Some((job, 0)),
        }
        Ok(true)
    }

    fn read(&mut self, engine: &mut Engine) -> io::Result<usize> {
        let Some((id, arrived)) = self.arriving else { return self.read_headers() };
        let job = engine.job_mut(id);
        let left = job.header.payload_bytes() - arrived;
        let mut next_header = [0; HEADER_BYTES];
        let count = if job.parts.is_empty() {
            // The data of a write that was refused.
            self.socket.read(&mut [0; 16 << 10][..left.min(16 << 10)])?
        } else {
            let places = job.parts.iter_mut().map(Part::bytes_mut).chain([&mut next_header[..]]);
            let mut places: SmallVec<[_; 8]> = places.map(IoSliceMut::new).collect();
            let mut unfilled = &mut places[..];
            IoSliceMut::advance_slices(&mut unfilled, arrived);
            self.socket.read_vectored(unfilled)?
        };
        self.arriving = (count < left).then_some((id, arrived + count));
        if count >= left {
            self.headers.extend(&next_header[..count - left]);
            engine.start(id);
        }
        Ok(count)
    }

    /// Takes all the headers that have come, up to and including the first write's.
    fn read_headers(&mut self) -> io::Result<usize> {
        let mut bytes = [0; BATCH * HEADER_BYTES];
        let mut wanted = HEADER_BYTES - self.headers.len();
        if self.headers.is_empty() && !self.expects_write {
            let (count, _) = recv(&self.socket, &mut bytes, RecvFlags::PEEK)?;
            let is_bare = |it: &&[u8; HEADER_BYTES]| {
                Header::decode(**it).is_ok_and(|it| it.payload_bytes() == 0)
            };
            let bare = bytes[..count].as_chunks().0.iter().take_while(is_bare).count();
            wanted = (HEADER_BYTES * (bare + 1)).min(bytes.len());
        }
        let count = self.socket.read(&mut bytes[..wanted])?;
        self.headers.extend(&bytes[..count]);
        Ok(count)
    }

    /// Sends as many answers as the socket takes in one call. Returns whether it took anything.
    pub fn send(&mut self, engine: &mut Engine) -> io::Result<bool> {
        if self.answers.is_empty() || !self.can_write {
            return Ok(false);
        }
        let answers = self.answers.iter().take(BATCH).flat_map(|&job| engine.job(job).answer());
        let mut slices: SmallVec<[_; 2 * BATCH]> = answers.map(IoSlice::new).collect();
        let mut unsent = &mut slices[..];
        IoSlice::advance_slices(&mut unsent, self.sent_of_first);
        match self.socket.write_vectored(unsent) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.can_write = false,
            count => self.sent_of_first += count?,
        }
        drop(slices);
        while let Some(&id) = self.answers.front()
            && let job = engine.job(id)
            && let Some(rest) = self.sent_of_first.checked_sub(job.answer().map(<[u8]>::len).sum())
        {
            self.sent_of_first = rest;
            self.jobs -= 1;
            self.bytes -= self.weight(&job.header);
            self.answers.pop_front();
            engine.release(id);
        }
        Ok(self.can_write)
    }

    /// About how much of the pool a request takes: a large buffer, unless its blocks fit a small
    /// one. Long ones count fourfold, so that their data is still in the cache when it is sent.
    fn weight(&self, header: &Header) -> usize {
        let lead = (header.offset % self.geometry.io_alignment as u64) as usize;
        match (header.command, lead + header.length as usize) {
            (Command::Read | Command::Write, span) if span > 4096 => (4 * span).max(128 << 10),
            _ => 4096,
        }
    }
}

/// A client that simply goes is no news.
pub fn log_parting(error: &io::Error) {
    match error.kind() {
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof => {}
        ErrorKind::WouldBlock | ErrorKind::TimedOut => {
            log::warn!("a client was dropped: it did not negotiate in time")
        }
        _ => log::warn!("a client was dropped: {error}"),
    }
}
