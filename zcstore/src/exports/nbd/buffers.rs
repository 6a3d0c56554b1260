//! The lent buffers, in two sizes. There are only as many as the clients have needed.

use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use zcstore_client::{Buffer, Disk, Error};
use zcstore_os::{Waker, spawn_thread};

use super::header::MAX_PAYLOAD;

const SMALL_BYTES: usize = 4096;
pub const LARGE_BYTES: usize = 256 << 10;

/// How many of each size there are at first, and at most. The large ones hold two longest requests and
/// their ragged ends, so that a client which leaves one such reply unread still holds up no other.
const FIRST: [usize; 2] = [64, 0];
const MOST: [usize; 2] = [1024, 2 * (MAX_PAYLOAD as usize / LARGE_BYTES + 4)];

/// For how long it does without more, once they have been refused.
const RETRY: Duration = Duration::from_secs(1);

/// Whether a request can have its buffers.
pub enum Supply {
    Now,
    Later,
    /// Even all that there are would be too few, and no more can be had.
    Never,
}

pub struct Buffers {
    disk: Disk,
    bytes: [usize; 2],
    lent: [usize; 2],
    /// The last to come back goes out first, while it is still in the cache.
    idle: [Vec<Buffer>; 2],
    /// Lending waits for the peers, so it has a thread, which signals `waker`.
    lending: Option<Receiver<Result<Vec<Buffer>, Error>>>,
    waker: Waker,
    refused_at: Option<Instant>,
}

impl Buffers {
    pub fn new(disk: &Disk, waker: Waker) -> Result<Self, Error> {
        let bytes = [disk.geometry().io_alignment.clamp(SMALL_BYTES, LARGE_BYTES), LARGE_BYTES];
        let (lent, idle, lending, refused_at) = Default::default();
        let mut this = Self { disk: disk.clone(), bytes, lent, idle, lending, waker, refused_at };
        // A memlock limit is easily too low, and that must not first show in a guest's long write.
        let counts = if disk.pins_lent_files() { MOST } else { FIRST };
        for (count, bytes) in counts.into_iter().zip(bytes).filter(|&(count, _)| count > 0) {
            this.add(disk.lend(count, bytes)?);
        }
        Ok(this)
    }

    /// Lets the disk free the memory of a lost connection, which idle buffers would keep.
    pub fn on_new_connection(&mut self) {
        self.idle.iter_mut().flatten().for_each(|buffer| self.disk.refresh(buffer));
        self.refused_at = None;
    }

    pub fn are_more_coming(&self) -> bool {
        self.lending.is_some()
    }

    /// Takes those that have come, and returns whether the wait for them has just ended.
    pub fn poll(&mut self) -> bool {
        let Some(Ok(outcome)) = self.lending.as_ref().map(Receiver::try_recv) else { return false };
        self.lending = None;
        match outcome {
            Ok(buffers) => self.add(buffers),
            Err(error) => self.note_refusal(&error),
        }
        true
    }

    /// Says whether there is a buffer for each of `lengths`, and asks for more if not.
    pub fn supply(&mut self, lengths: impl Iterator<Item = usize>) -> Supply {
        let mut needed = [0; 2];
        lengths.for_each(|length| needed[self.class(length)] += 1);
        let Some(class) = (0..2).find(|&class| needed[class] > self.idle[class].len()) else {
            return Supply::Now;
        };
        let (lent, needed) = (self.lent[class], needed[class]);
        let count = lent.max(needed).min(MOST[class] - lent);
        let may_ask = self.refused_at.is_none_or(|time| time.elapsed() > RETRY);
        if count > 0 && may_ask && self.lending.is_none() {
            self.ask_for(count, self.bytes[class]);
        }
        if needed <= lent || self.lending.is_some() { Supply::Later } else { Supply::Never }
    }

    /// A buffer that [`Self::supply`] has promised.
    pub fn take(&mut self, length: usize) -> Buffer {
        self.idle[self.class(length)]
            .pop()
            .expect("a request is admitted only with all its buffers")
    }

    pub fn give_back(&mut self, buffer: Buffer) {
        self.idle[self.class(buffer.len())].push(buffer);
    }

    fn class(&self, length: usize) -> usize {
        usize::from(length > self.bytes[0])
    }

    fn add(&mut self, buffers: Vec<Buffer>) {
        for buffer in buffers {
            self.lent[self.class(buffer.len())] += 1;
            self.give_back(buffer);
        }
    }

    fn ask_for(&mut self, count: usize, bytes: usize) {
        let ((tell, told), disk, waker) = (mpsc::channel(), self.disk.clone(), self.waker.clone());
        let lend = move || tell.send(disk.lend(count, bytes)).map(|()| waker.wake());
        match spawn_thread("lender", lend) {
            Ok(_) => self.lending = Some(told),
            Err(error) => self.note_refusal(&error),
        }
    }

    fn note_refusal(&mut self, error: &dyn std::error::Error) {
        if self.refused_at.replace(Instant::now()).is_none() {
            log::warn!("there are no more buffers, so a long request may fail: {error}");
        }
    }
}
