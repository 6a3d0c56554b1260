//! An export's clients. Each queue serves one at a time, and a successor follows when it departs.

use std::collections::BTreeMap;

use zcstore_client::stepped::SteppedDisk;
use zcstore_client::{Buffer, Completion, DiskQueue, Error};
use zcstore_protocol::Operation;

use super::census::Event;
use super::contents::RequestId;
use super::model::{self, DiskId, QueueId};
use super::requests::Submitted;
use crate::census;
use crate::idle_buffer::IdleBuffer;
use crate::timeline::{note, one_in};

const MAX_QUEUES: usize = 3;
const MAX_DEPTH: usize = 6;
pub const BUFFERS: usize = MAX_QUEUES * MAX_DEPTH;

/// How a client has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Departure {
    /// It has disconnected cleanly, and its requests are still carried out.
    Disconnected,
    /// Its requests are cancelled.
    Died,
}

struct InFlight {
    request: Submitted,
    queue: usize,
    departure: Option<Departure>,
}

pub struct Clients {
    volume: usize,
    disk: DiskId,
    depth: usize,
    queues: Vec<DiskQueue>,
    in_flight: BTreeMap<RequestId, InFlight>,
    buffers: Vec<IdleBuffer>,
}

impl Clients {
    pub fn new(volume: usize, id: DiskId, disk: &SteppedDisk, buffers: Vec<Buffer>) -> Self {
        let (depth, count) = (fastrand::usize(2..=MAX_DEPTH), fastrand::usize(1..=MAX_QUEUES));
        let queues = (0..count).map(|_| disk.open_queue(depth).unwrap()).collect();
        let buffers = buffers.into_iter().map(IdleBuffer::new).collect();
        Self { volume, disk: id, depth, queues, in_flight: BTreeMap::new(), buffers }
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// Runs the threads of some of the queues. Returns the errors, other than cancellations.
    pub fn step(&mut self, may_submit: bool) -> Vec<Error> {
        let mut errors = Vec::new();
        for _ in 0..self.queues.len() {
            let (queue, mut completions) = (fastrand::usize(..self.queues.len()), Vec::new());
            if one_in(60) {
                self.depart(queue);
            }
            if may_submit && self.queues[queue].in_flight() < self.depth && one_in(3) {
                self.submit(queue);
            }
            self.queues[queue].poll(&mut completions);
            errors.extend(completions.into_iter().filter_map(|it| self.complete(it)));
        }
        errors
    }

    fn depart(&mut self, queue: usize) {
        let departure = if fastrand::bool() { Departure::Disconnected } else { Departure::Died };
        let mut ids = Vec::new();
        for (&id, request) in &mut self.in_flight {
            if request.queue == queue && request.departure.is_none() {
                request.departure = Some(departure);
                model::with(self.volume, |model| model.note_departure(id));
                ids.push(id);
            }
        }
        if !ids.is_empty() {
            note(format_args!("volume {}: the client of {ids:?}: {departure:?}", self.volume));
        }
        match departure {
            Departure::Disconnected => {
                self.queues[queue].order_before_later(|id| ids.contains(&id))
            }
            Departure::Died => self.queues[queue].cancel(|id| ids.contains(&id)),
        }
    }

    fn submit(&mut self, queue: usize) {
        let id = QueueId { disk: self.disk, index: queue };
        let (submitted, request) =
            model::with(self.volume, |model| Submitted::draw(model, id, &mut self.buffers));
        self.queues[queue].submit(request).unwrap();
        self.record_conflicts(&submitted, queue);
        self.in_flight
            .insert(submitted.id, InFlight { request: submitted, queue, departure: None });
    }

    fn record_conflicts(&self, new: &Submitted, queue: usize) {
        for InFlight { request: old, queue: its_queue, departure } in self.in_flight.values() {
            let overlaps =
                old.sectors.start < new.sectors.end && new.sectors.start < old.sectors.end;
            let conflicts = overlaps && old.operation.modifies() && new.operation.modifies();
            let shares_block = old.partial_blocks().any(|a| new.partial_blocks().any(|b| a == b));
            census::record(match (*its_queue == queue, departure) {
                (true, Some(Departure::Disconnected)) if conflicts => {
                    Event::SuccessorOfDisconnected
                }
                (true, Some(Departure::Died)) if conflicts => Event::SuccessorOfDead,
                (false, _) if shares_block => Event::PartialBlockOnTwoQueues,
                _ => continue,
            });
        }
    }

    fn complete(&mut self, completion: Completion) -> Option<Error> {
        let Completion { user_data: id, result, buffer, .. } = completion;
        let InFlight { request, queue, departure } =
            self.in_flight.remove(&id).expect("a request completed twice");
        let (volume, Submitted { operation, sectors, .. }) = (self.volume, &request);
        note(format_args!(
            "volume {volume}, queue {queue}: {operation:?} {id} of {sectors:?}: {result:?}"
        ));
        model::with(volume, |model| model.complete(id, result.is_ok()));
        if matches!(operation, Operation::Read | Operation::Write) {
            let buffer = buffer.expect("a Disk gives every buffer back");
            if *operation == Operation::Read && result.is_ok() {
                model::with(volume, |model| request.check_read(model, &buffer));
            }
            self.buffers.push(IdleBuffer::new(buffer));
        }
        result.err().filter(|it| (it, departure) != (&Error::Cancelled, Some(Departure::Died)))
    }
}
