//! The lent buffers, in two sizes. There are only as many as the clients have needed.

use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use zcstore_client::{Buffer, Disk, DiskStatus, Error};
use zcstore_os::{Waker, spawn_thread};

use super::header::MAX_PAYLOAD;

const SMALL_BYTES: usize = 4096;
pub const LARGE_BYTES: usize = 256 << 10;

/// How many of each size there are at first, and at most. The large ones hold two longest requests and
/// their ragged ends, so that a client which leaves one such reply unread still holds up no other.
const FIRST: [usize; 2] = [64, 0];
const MOST: [usize; 2] = [1024, 2 * (MAX_PAYLOAD as usize / LARGE_BYTES + 4)];

/// For how long it asks only for fewer, once some have been refused.
const RETRY: Duration = Duration::from_secs(1);

/// Whether a request can have its buffers.
pub enum Supply {
    Now,
    Later,
    /// Even all that can be had would be too few, or the disk would fail the request anyway.
    Never,
}

pub struct Buffers {
    disk: Disk,
    bytes: [usize; 2],
    lent: [usize; 2],
    /// The last to come back goes out first, while it is still in the cache.
    idle: [Vec<Buffer>; 2],
    /// Lending waits for the peers, so it has a thread, which signals `waker`.
    lending: Option<Lending>,
    waker: Waker,
    /// When a number of bytes was last refused.
    refused: Option<(Instant, usize)>,
}

struct Lending {
    bytes: usize,
    outcome: Receiver<Result<Vec<Buffer>, Error>>,
}

impl Buffers {
    pub fn new(disk: &Disk, waker: Waker) -> Result<Self, Error> {
        let bytes = [disk.geometry().io_alignment.clamp(SMALL_BYTES, LARGE_BYTES), LARGE_BYTES];
        let (lent, idle, lending, refused) = Default::default();
        let mut this = Self { disk: disk.clone(), bytes, lent, idle, lending, waker, refused };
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
        self.refused = None;
    }

    pub fn are_more_coming(&self) -> bool {
        self.lending.is_some()
    }

    /// Takes those that have come, and returns whether the wait for them has just ended.
    pub fn poll(&mut self) -> bool {
        let Some(Lending { bytes, outcome }) = &self.lending else { return false };
        let (bytes, Ok(outcome)) = (*bytes, outcome.try_recv()) else { return false };
        self.lending = None;
        match outcome {
            Ok(buffers) => self.add(buffers),
            Err(_) if self.is_disk_down() => {}
            Err(error) => self.note_refusal(bytes, &error),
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
        if self.is_disk_down() {
            return Supply::Never;
        }
        let (lent, needed, bytes) = (self.lent[class], needed[class], self.bytes[class]);
        let refused = self.refused.filter(|(time, _)| time.elapsed() < RETRY);
        let may_ask =
            |&count: &usize| count > 0 && refused.is_none_or(|(_, most)| count * bytes < most);
        // Twice as many, or enough for this request at once, or enough for it at all.
        let counts =
            [lent.max(needed), needed - self.idle[class].len(), needed.saturating_sub(lent)];
        if self.lending.is_none()
            && let Some(count) =
                counts.map(|count| count.min(MOST[class] - lent)).into_iter().find(may_ask)
        {
            self.ask_for(count, bytes);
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

    fn is_disk_down(&self) -> bool {
        matches!(self.disk.status(), DiskStatus::Unavailable(_) | DiskStatus::Ended(_))
    }

    fn ask_for(&mut self, count: usize, bytes: usize) {
        let ((tell, outcome), disk, waker) =
            (mpsc::channel(), self.disk.clone(), self.waker.clone());
        let lend = move || tell.send(disk.lend(count, bytes)).map(|()| waker.wake());
        match spawn_thread("lender", lend) {
            Ok(_) => self.lending = Some(Lending { bytes: count * bytes, outcome }),
            Err(error) => self.note_refusal(0, &error),
        }
    }

    fn note_refusal(&mut self, bytes: usize, error: &dyn std::error::Error) {
        if self.refused.replace((Instant::now(), bytes)).is_none() {
            log::warn!("there are no more buffers, so a long request may fail: {error}");
        }
    }
}
