//! One running queue: it takes each request once, and answers it once.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::num::Wrapping;
use std::sync::Arc;

use zcstore_os::Event;

use super::bookmark;
use super::chain::{Chain, GuestAddress, GuestRange, Head, QueueFault, ReadGuest};
use super::dirty_log::DirtyLog;
use super::inflight::Inflight;
use super::memory::GuestMemory;
use super::request::{Failure, status_byte, take_status};
use super::vring::{RingIndex, UsedEntry, Vring};

/// A queue's number in its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueIndex(pub u16);

/// The eventfds that the export signals.
#[derive(Clone, Default)]
pub struct Signals {
    /// Interrupts the guest.
    pub call: Option<Arc<File>>,
    /// Tells the front end that the queue has stopped over a fault.
    pub error: Option<Arc<File>>,
}

pub struct Virtqueue {
    pub index: QueueIndex,
    pub vring: Vring,
    /// Whether the front end lets it take requests.
    pub is_enabled: bool,
    is_broken: bool,
    /// It takes only the requests that it knows of.
    is_finishing: bool,
    has_arrived: bool,
    log: Option<DirtyLog>,
    kick: Arc<File>,
    signals: Signals,
    inflight: Option<Inflight>,
    /// What an earlier run has taken and not answered.
    recovered: VecDeque<Head>,
    /// What this run has taken, and neither answered nor left with the disk.
    set_aside: Vec<Head>,
    next_available: RingIndex,
    /// The available index as it was last read.
    known_available: RingIndex,
    next_used: RingIndex,
    published_used: RingIndex,
    /// By head: where the status goes, for each request that has been taken in this run.
    taken: Box<[Option<GuestAddress>]>,
    in_flight: usize,
}

impl Virtqueue {
    /// It goes on from `base`, unless `inflight` knows better.
    pub fn new(
        index: QueueIndex,
        vring: Vring,
        base: RingIndex,
        mut inflight: Option<Inflight>,
        kick: Arc<File>,
    ) -> Self {
        let used = vring.used_index();
        let mut recovered = inflight.as_mut().and_then(|inflight| inflight.recover(used));
        let is_first_run = inflight.is_some() && recovered.is_none();
        if recovered.is_none() {
            recovered = bookmark::unanswered(&vring, base);
            if let Some(inflight) = &mut inflight {
                recovered.iter().flatten().for_each(|&head| inflight.note_taken(head));
            }
        }
        // Requests are taken in order, and each has either been answered or is in flight.
        let next = recovered.as_ref().map_or(base, |it| used + Wrapping(it.len() as u16));
        let mut virtqueue = Self {
            index,
            is_finishing: false,
            has_arrived: false,
            log: None,
            set_aside: Vec::new(),
            taken: vec![None; vring.size().into()].into(),
            vring,
            is_enabled: true,
            is_broken: false,
            kick,
            signals: Signals::default(),
            inflight,
            recovered: recovered.unwrap_or_default().into(),
            next_available: next,
            known_available: next,
            next_used: used,
            published_used: used,
            in_flight: 0,
        };
        virtqueue.has_arrived = is_first_run && !virtqueue.is_new();
        virtqueue
    }

    /// Whether its driver has only just set it up, and so cleared it. The indices alone wrap around.
    pub fn is_new(&self) -> bool {
        let UsedEntry { id, length } = self.vring.used_entry(Wrapping(0));
        (self.next_available.0, self.next_used.0, id, length) == (0, 0, 0, 0)
    }

    /// Whether it has run before, and not with this front end: its guest has been moved or restored.
    pub fn has_arrived(&self) -> bool {
        self.has_arrived
    }

    pub fn digest(&self) -> u64 {
        bookmark::digest(self.index.0, &self.vring, self.next_available)
    }

    /// For a queue that has stopped.
    pub fn leave_bookmark(&self) -> std::io::Result<()> {
        let unanswered = Vec::from_iter(self.recovered.iter().chain(&self.set_aside).copied());
        bookmark::leave(&self.vring, &unanswered)
    }

    pub fn set_log(&mut self, log: Option<DirtyLog>) {
        self.log = log;
        // A predecessor may have died between a store and its mark.
        self.log_used_ring();
    }

    pub fn log_used_ring(&self) {
        if let Some(log) = &self.log {
            log.mark(self.vring.used_range());
        }
    }

    /// Marks what a request that has ended may have written. It follows the chain again, so that a
    /// request costs nothing while there is no log, even one that ends after a log has come.
    #[inline]
    pub fn log_buffers(&self, head: Head, chain: &mut Chain, memory: &GuestMemory) {
        if let Some(log) = &self.log {
            // A guest that has changed the chain meanwhile harms only itself.
            let _ = chain.follow(head, |index| self.vring.descriptor(index), memory);
            chain.writable.iter().for_each(|&range| log.mark(range));
        }
    }

    /// Takes the requests that are in the ring now, and no later ones.
    pub fn finish(&mut self) {
        (self.is_enabled, self.is_finishing) = (true, true);
        self.known_available = self.vring.available_index();
    }

    pub fn has_request(&self) -> bool {
        let available =
            if self.is_finishing { self.known_available } else { self.vring.available_index() };
        self.is_running() && !(self.recovered.is_empty() && available == self.next_available)
    }

    pub fn kick(&self) -> Event<'_> {
        Event::input(&*self.kick)
    }

    pub fn set_signals(&mut self, signals: Signals) {
        self.signals = signals;
        // A predecessor may have died just before its interrupt, or ours have gone to the old eventfd.
        signal(&self.signals.call);
    }

    /// Where a later run goes on.
    pub fn base(&self) -> RingIndex {
        self.next_available
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Whether a later run would find the requests that this one leaves unanswered.
    pub fn is_tracked(&self) -> bool {
        self.inflight.is_some()
    }

    /// Takes the next request, and leaves its buffers, less the status byte, in `chain`.
    #[inline]
    pub fn take(&mut self, chain: &mut Chain, memory: &GuestMemory) -> Option<Head> {
        if !self.is_running() {
            return None;
        }
        self.try_take(chain, memory).unwrap_or_else(|fault| {
            self.stop_over(fault);
            None
        })
    }

    #[inline]
    fn try_take(
        &mut self,
        chain: &mut Chain,
        memory: &GuestMemory,
    ) -> Result<Option<Head>, QueueFault> {
        let head = match self.recovered.front().copied() {
            Some(head) => head,
            None if self.has_available()? => self.vring.available_head(self.next_available),
            None => return Ok(None),
        };
        chain.follow(head, |index| self.vring.descriptor(index), memory)?;
        let status = take_status(chain)?;
        memory.read(status, &mut [0]).ok_or(QueueFault::NoStatus)?;
        let place = &mut self.taken[usize::from(head.0)];
        match (self.vring.has_faulted(), &place) {
            (true, _) => return Err(QueueFault::MemoryFault),
            (_, Some(_)) => return Err(QueueFault::HeadInUse),
            _ => *place = Some(status),
        }
        if self.recovered.pop_front().is_none() {
            if let Some(inflight) = &mut self.inflight {
                inflight.note_taken(head);
            }
            self.next_available += 1;
        }
        self.in_flight += 1;
        Ok(Some(head))
    }

    #[inline]
    fn has_available(&mut self) -> Result<bool, QueueFault> {
        if self.known_available == self.next_available && !self.is_finishing {
            self.known_available = self.vring.available_index();
        }
        match (self.known_available - self.next_available).0 {
            count if count > self.vring.size() => Err(QueueFault::Overrun),
            count => Ok(count > 0),
        }
    }

    #[cold]
    fn stop_over(&mut self, fault: QueueFault) {
        let fault = if self.vring.has_faulted() { QueueFault::MemoryFault } else { fault };
        if !std::mem::replace(&mut self.is_broken, true) {
            log::error!("queue {} has stopped until the device is reset: {fault}", self.index.0);
            signal(&self.signals.error);
        }
    }

    /// Answers a request that has put this many bytes into its buffers, or has failed. The guest sees
    /// that after [`Self::publish`].
    #[inline]
    pub fn answer(&mut self, head: Head, outcome: &Result<u32, Failure>, memory: &GuestMemory) {
        // The guest would take an old status for this request's.
        let address = self.end(head);
        if memory.write_status(address, status_byte(outcome)).is_none() {
            return self.stop_over(QueueFault::NoStatus);
        }
        if let Some(log) = &self.log {
            log.mark(GuestRange { address, length: 1 });
        }
        let length = outcome.as_ref().map_or(0, |&bytes| bytes) + 1;
        self.vring.put_used(self.next_used, UsedEntry { id: head.0.into(), length });
        if let Some(inflight) = &self.inflight {
            inflight.note_used(head);
        }
        self.next_used += 1;
    }

    /// Leaves a request marked as in flight, for [`Self::retry`] or for a later run.
    pub fn set_aside(&mut self, head: Head) {
        self.end(head);
        self.set_aside.push(head);
    }

    /// Has those requests taken again. Returns whether there were any.
    pub fn retry(&mut self) -> bool {
        self.recovered.extend(&self.set_aside);
        self.set_aside.drain(..).count() > 0
    }

    /// Returns where the request's status goes.
    #[inline]
    fn end(&mut self, head: Head) -> GuestAddress {
        self.in_flight -= 1;
        self.taken[usize::from(head.0)].take().expect("each request that was taken ends once")
    }

    #[inline]
    pub fn publish(&mut self) {
        let old = std::mem::replace(&mut self.published_used, self.next_used);
        if old != self.next_used {
            let wants_interrupt = self.vring.publish_used(old, self.next_used);
            self.log_used_ring();
            if let Some(inflight) = &self.inflight {
                inflight.note_published(self.next_used);
            }
            if wants_interrupt {
                signal(&self.signals.call);
            }
        }
    }

    /// Asks to be kicked for the next request. Returns whether there is none yet.
    pub fn arm(&self) -> bool {
        self.vring.ask_for_kick(self.next_available);
        !self.has_request()
    }

    #[inline]
    fn is_running(&self) -> bool {
        self.is_enabled && !self.is_broken
    }
}

fn signal(eventfd: &Option<Arc<File>>) {
    // A counter that is full has signalled already.
    let _ = eventfd.as_deref().map(|mut it| it.write(&1u64.to_ne_bytes()));
}
