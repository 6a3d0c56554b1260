//! One queue's counts, between two batches.

use std::sync::Arc;
use std::time::{Duration, Instant};

use zcstore_protocol::{Depth, Opcode, Operation, Status};

use crate::meter::{BOUNDS_US, Count};
use crate::{Meter, OpenConnection};

#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    succeeded: u64,
    bytes: u64,
    failed: u64,
}

/// Counts without atomics, locks or allocation.
#[derive(Debug)]
pub struct Recorder {
    meter: Arc<Meter>,
    /// The requests in flight of the whole connection.
    of_connection: Arc<Count>,
    tallies: [Tally; Operation::ALL.len()],
    has_ended_any: bool,
    in_flight: u64,
    /// How many of those the meter knows of.
    published: u64,
    /// When each slot's request began; empty if latency is not recorded.
    began: Box<[Instant]>,
    /// The same of those that have ended in this batch.
    ended: Vec<(Operation, Instant)>,
}

impl Recorder {
    /// One for a queue of this connection.
    pub fn new(connection: &OpenConnection, depth: Depth, now: Instant) -> Self {
        let (meter, of_connection) = (connection.meter.clone(), connection.in_flight.clone());
        let slots = if meter.is_timed { depth.credits() } else { 0 };
        let (began, ended) = (vec![now; slots].into(), Vec::with_capacity(slots));
        let (tallies, has_ended_any, in_flight, published) = Default::default();
        Self { meter, of_connection, tallies, has_ended_any, in_flight, published, began, ended }
    }

    /// A request has taken a slot, which is below the queue's credits.
    #[inline]
    pub fn begin(&mut self, slot: u16, now: Instant) {
        self.in_flight += 1;
        if let Some(began) = self.began.get_mut(usize::from(slot)) {
            *began = now;
        }
    }

    /// It has been answered.
    #[inline]
    pub fn end(&mut self, slot: u16, operation: Operation, bytes: u32, status: Status) {
        self.in_flight -= 1;
        self.ended.extend(self.began.get(usize::from(slot)).map(|&began| (operation, began)));
        self.count(operation, bytes, status);
    }

    /// A request has been refused, and took no slot. An unknown operation has no counter.
    #[inline]
    pub fn refuse(&mut self, opcode: Opcode, status: Status) {
        if let Some(operation) = opcode.operation() {
            self.count(operation, 0, status);
        }
    }

    #[inline]
    fn count(&mut self, operation: Operation, bytes: u32, status: Status) {
        self.has_ended_any = true;
        let tally = &mut self.tallies[operation as usize];
        if status == Status::OK {
            tally.succeeded += 1;
            tally.bytes += u64::from(bytes);
        } else {
            tally.failed += 1;
        }
    }

    /// The volume has failed a request.
    #[cold]
    pub fn note_volume_error(&self) {
        self.meter.volume_errors.add(1);
    }

    /// The scheduler has held back more requests, has held the queue up for a time, and has
    /// charged it.
    pub fn note_scheduling(&self, throttled: usize, waited: Duration, cost_ns: u64) {
        self.meter.throttled.add(throttled as u64);
        self.meter.throttled_ns.add(waited.as_nanos() as u64);
        self.meter.cost_ns.add(cost_ns);
    }

    /// Adds the batch to the meter.
    #[inline]
    pub fn publish(&mut self) {
        let published = std::mem::replace(&mut self.published, self.in_flight);
        let change = self.in_flight.wrapping_sub(published);
        self.meter.in_flight.add(change);
        self.of_connection.add(change);
        if std::mem::take(&mut self.has_ended_any) {
            for (tally, counts) in self.tallies.iter_mut().zip(&self.meter.operations) {
                let Tally { succeeded, bytes, failed } = std::mem::take(tally);
                counts.succeeded.add(succeeded);
                counts.bytes.add(bytes);
                counts.failed.add(failed);
            }
            if !self.ended.is_empty() {
                self.publish_latencies(Instant::now());
            }
        }
    }

    /// Requests that came together mostly go together, so they are counted in runs.
    fn publish_latencies(&mut self, now: Instant) {
        for run in self.ended.chunk_by(|a, b| a == b) {
            let ((operation, began), count) = (run[0], run.len() as u64);
            let (counts, ns) =
                (&self.meter.operations[operation as usize], (now - began).as_nanos() as u64);
            counts.latencies[BOUNDS_US.partition_point(|bound| bound * 1000 < ns)].add(count);
            counts.latency_ns.add(ns * count);
        }
        self.ended.clear();
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.in_flight = 0;
        self.publish();
    }
}
