//! Takes a client's requests off its socket.
//!
//! One read takes many short requests, whose data is then copied out of the inbox. A long write's
//! data goes straight into its lent buffers.

use std::io::{self, ErrorKind, IoSliceMut, Read};

use smallvec::SmallVec;
use zcstore_client::Geometry;

use super::{Arriving, Client};
use crate::exports::nbd::header::{Command, Errno, HEADER_BYTES, Header};
use crate::exports::nbd::request::{NbdRequest, Segment};
use crate::exports::nbd::worker::Worker;

/// Reads of the socket before what they brought is passed on.
const READS_PER_TURN: usize = 16;

/// From this length, copying a write's data costs more than a system call of its own.
const LONG_WRITE_BYTES: usize = 32 << 10;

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
                && let Some(&header) = self.inbox.first_chunk()
            {
                if !self.take_request(Header::decode(header, self.extensions)?, worker, refusal) {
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
    fn take_request(
        &mut self,
        header: Header,
        worker: &mut Worker,
        refusal: Option<Errno>,
    ) -> bool {
        if header.command == Command::Disconnect {
            self.has_disconnected = true;
            worker.order_before_later(self.id);
            return true;
        }
        if self.requests >= MAX_REQUESTS
            || (self.requests > 0 && self.bytes + self.weight(&header) > MAX_BYTES)
        {
            return false;
        }
        let Geometry { capacity, read_only, .. } = self.geometry;
        let request = match header.check(capacity, read_only, self.minimum_size).err().or(refusal) {
            Some(error) => NbdRequest::refused(self.id, header, error),
            None => NbdRequest::new(self.id, header, self.geometry),
        };
        let Some(request) = worker.admit(request) else { return false };
        self.inbox.consume(HEADER_BYTES);
        self.requests += 1;
        self.bytes += self.weight(&header);

        let bytes = header.payload_bytes();
        let mut data = &self.inbox[..bytes.min(self.inbox.len())];
        let arrived = data.len();
        for place in worker.request_mut(request).segments.iter_mut().map(Segment::bytes_mut) {
            let (part, rest) = data.split_at(place.len().min(data.len()));
            place[..part.len()].copy_from_slice(part);
            data = rest;
        }
        self.inbox.consume(arrived);
        self.expects_long_write = bytes >= LONG_WRITE_BYTES;
        self.advance(Arriving { request, bytes, arrived }, worker);
        true
    }

    /// Starts a request once all its data is there.
    fn advance(&mut self, arriving: Arriving, worker: &mut Worker) {
        self.arriving = Some(arriving).filter(|arriving| arriving.arrived < arriving.bytes);
        if self.arriving.is_none() {
            worker.start(arriving.request);
        }
    }

    fn read(&mut self, worker: &mut Worker) -> io::Result<usize> {
        let room = self.inbox.room(if self.expects_long_write { HEADER_BYTES } else { usize::MAX });
        let Some(arriving @ Arriving { request, bytes, arrived }) = self.arriving else {
            return self.socket.read(room).inspect(|&count| self.inbox.extend(count));
        };
        let (segments, left) = (&mut worker.request_mut(request).segments, bytes - arrived);
        let count = if segments.is_empty() {
            // The data of a write that was refused.
            self.socket.read(&mut [0; 16 << 10][..left.min(16 << 10)])?
        } else {
            let places = segments.iter_mut().map(Segment::bytes_mut).chain([room]);
            let mut places: SmallVec<[_; 8]> = places.map(IoSliceMut::new).collect();
            let mut unfilled = &mut places[..];
            IoSliceMut::advance_slices(&mut unfilled, arrived);
            self.socket.read_vectored(unfilled)?
        };
        self.inbox.extend(count.saturating_sub(left));
        self.advance(Arriving { arrived: arrived + count, ..arriving }, worker);
        Ok(count)
    }
}
