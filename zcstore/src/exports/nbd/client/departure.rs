//! What becomes of the requests of a client that has gone.
//!
//! All that it sent before an `NBD_CMD_DISC` is served, as the specification requires. Without one,
//! what has not started is dropped. Either way, what runs ends before an overlapping request of a
//! later client starts.

use std::io::{self, ErrorKind};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{ioctl_fionread, retry_on_intr};
use rustix::net::{RecvFlags, recv};

use super::Client;
use crate::exports::nbd::header::reaches_disconnect;
use crate::exports::nbd::worker::Worker;

impl Client {
    /// Whether it is known to have sent an `NBD_CMD_DISC`.
    pub fn is_leaving(&self) -> bool {
        self.has_hung_up || self.has_disconnected
    }

    /// Whether it has gone, and its socket still holds requests that must be served.
    pub fn has_left_requests(&self) -> bool {
        self.has_hung_up && !self.has_disconnected
    }

    /// Returns whether it has just been found to have hung up after an `NBD_CMD_DISC`, and fails if
    /// it has without one.
    pub fn check_hang_up(&mut self) -> io::Result<bool> {
        if self.has_hung_up {
            return Ok(false);
        }
        let mut socket = [PollFd::new(&self.socket, PollFlags::empty())];
        retry_on_intr(|| poll(&mut socket, Some(&Timespec::default())))?;
        match socket[0].revents().contains(PollFlags::HUP) {
            true => self.on_hang_up().map(|()| true),
            false => Ok(false),
        }
    }

    /// Fails unless the client has sent an `NBD_CMD_DISC`.
    pub(super) fn on_hang_up(&mut self) -> io::Result<()> {
        if !self.has_disconnected && !self.is_disconnect_ahead()? {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        (self.has_hung_up, self.can_read) = (true, true);
        Ok(())
    }

    fn is_disconnect_ahead(&self) -> io::Result<bool> {
        let mut stream = self.inbox.to_vec();
        let taken = stream.len();
        stream.resize(taken + ioctl_fionread(&self.socket)? as usize, 0);
        if stream.len() > taken {
            let (count, _) = recv(&self.socket, &mut stream[taken..], RecvFlags::PEEK)?;
            stream.truncate(taken + count);
        }
        let payload = self.arriving.map_or(0, |it| it.bytes - it.arrived);
        Ok(stream.get(payload..).is_some_and(reaches_disconnect))
    }

    /// Gives up the requests that are not in the worker's hands, and those too unless they are owed.
    pub fn abandon(self, worker: &mut Worker) {
        let arriving = self.arriving.map(|it| it.request);
        self.answers.into_iter().chain(arriving).for_each(|request| worker.release(request));
        if !self.has_disconnected {
            worker.cancel(self.id);
        }
    }
}

/// A client that simply goes is no news.
pub fn log_departure(error: &io::Error) {
    match error.kind() {
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof => {}
        ErrorKind::WouldBlock | ErrorKind::TimedOut => {
            log::warn!("a client was dropped: it did not negotiate in time")
        }
        _ => log::warn!("a client was dropped: {error}"),
    }
}
