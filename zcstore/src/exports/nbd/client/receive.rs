//! Takes a client's requests off its socket.
//!
//! A write's data goes straight into lent buffers, so it is never read along with the headers
//! before it: those are looked at first, without taking them.

use std::io::{self, ErrorKind, IoSliceMut, Read};

use rustix::net::{RecvFlags, recv};
use smallvec::SmallVec;
use zcstore_client::Geometry;

use super::{Arriving, BATCH, Client};
use crate::exports::nbd::header::{Command, Errno, HEADER_BYTES, Header};
use crate::exports::nbd::request::{NbdRequest, Segment};
use crate::exports::nbd::worker::Worker;

/// Reads of the socket before what they brought is passed on.
const READS_PER_TURN: usize = 16;

/// What one client may have under way, unless it is a single request.
const MAX_REQUESTS: usize = 256;
const MAX_BYTES: usize = 8 << 20;

/// What becomes of a client's new requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intake {
    Serve,
    /// They stay in the socket, until an earlier client's have been taken.
    Wait,
    Refuse(Errno),
}

impl Client {
    /// Returns whether anything moved.
    pub fn receive(&mut self, worker: &mut Worker, intake: Intake) -> io::Result<bool> {
        let refusal = if let Intake::Refuse(error) = intake { Some(error) } else { None };
        let mut moved = false;
        for _ in 0..READS_PER_TURN {
            if intake == Intake::Wait && self.arriving.is_none() {
                worker.stop_waiting(self.id);
                break;
            }
            while self.arriving.is_none()
                && !self.has_disconnected
                && self.headers.len() >= HEADER_BYTES
            {
                if !self.take_request(worker, refusal)? {
                    return self.check_presence().map(|has_left| moved || has_left);
                }
                moved = true;
            }
            if !self.can_read || self.has_disconnected {
                break;
            }
            match self.read(worker) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.can_read = false,
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                count => moved |= count? > 0,
            }
        }
        Ok(moved)
    }

    /// While there is no room for its requests it is not read, and with no answer to send either,
    /// nothing else would find out that it has died.
    fn check_presence(&mut self) -> io::Result<bool> {
        let may_have_gone = self.answers.is_empty() && std::mem::take(&mut self.may_have_gone);
        if may_have_gone { self.check_hang_up() } else { Ok(false) }
    }

    /// Returns whether there was room for it.
    fn take_request(&mut self, worker: &mut Worker, refusal: Option<Errno>) -> io::Result<bool> {
        let header =
            Header::decode(std::array::from_fn(|index| self.headers[index]), self.extensions)?;
        if header.command == Command::Disconnect {
            self.has_disconnected = true;
            worker.order_before_later(self.id);
            return Ok(true);
        }
        if self.requests >= MAX_REQUESTS
            || (self.requests > 0 && self.bytes + self.weight(&header) > MAX_BYTES)
        {
            return Ok(false);
        }
        let Geometry { capacity, read_only, .. } = self.geometry;
        let request = match header.check(capacity, read_only, self.minimum_size).err().or(refusal) {
            Some(error) => NbdRequest::refused(self.id, header, error),
            None => NbdRequest::new(self.id, header, self.geometry),
        };
        let Some(request) = worker.admit(request) else { return Ok(false) };
        self.headers.drain(..HEADER_BYTES);
        self.requests += 1;
        self.bytes += self.weight(&header);
        self.expects_write = header.command == Command::Write;
        match header.payload_bytes() {
            0 => worker.start(request),
            bytes => self.arriving = Some(Arriving { request, bytes, arrived: 0 }),
        }
        Ok(true)
    }

    fn read(&mut self, worker: &mut Worker) -> io::Result<usize> {
        let Some(Arriving { request: id, bytes, arrived }) = self.arriving else {
            return self.read_headers();
        };
        let request = worker.request_mut(id);
        let left = bytes - arrived;
        let mut next_header = [0; HEADER_BYTES];
        let count = if request.segments.is_empty() {
            // The data of a write that was refused.
            self.socket.read(&mut [0; 16 << 10][..left.min(16 << 10)])?
        } else {
            let places =
                request.segments.iter_mut().map(Segment::bytes_mut).chain([&mut next_header[..]]);
            let mut places: SmallVec<[_; 8]> = places.map(IoSliceMut::new).collect();
            let mut unfilled = &mut places[..];
            IoSliceMut::advance_slices(&mut unfilled, arrived);
            self.socket.read_vectored(unfilled)?
        };
        self.arriving =
            (count < left).then_some(Arriving { request: id, bytes, arrived: arrived + count });
        if count >= left {
            self.headers.extend(&next_header[..count - left]);
            worker.start(id);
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
                Header::decode(**it, self.extensions).is_ok_and(|it| it.payload_bytes() == 0)
            };
            let bare = bytes[..count].as_chunks().0.iter().take_while(is_bare).count();
            wanted = (HEADER_BYTES * (bare + 1)).min(bytes.len());
        }
        let count = self.socket.read(&mut bytes[..wanted])?;
        self.headers.extend(&bytes[..count]);
        Ok(count)
    }
}
