//! Teardown. Whatever ends a connection, the steps are the same: the target fences it, the workers
//! close its queues, and only then is the initiator's memory let go.

use std::time::Duration;

use zcstore_protocol::control::channel::Answer;
use zcstore_protocol::control::{Fault, link};
use zcstore_transport::Messages;

use super::{Connection, Phase};
use crate::shared::Shared;
use crate::task::Order;

/// How long requests in flight get to finish when relay or target shuts down.
const DRAIN_TIME: Duration = Duration::from_millis(700);

impl Connection {
    /// Ends the connection once its requests in flight have completed.
    pub fn drain(&mut self, why: Fault, shared: &mut Shared) {
        match self.phase {
            Phase::Drain(_) => {}
            Phase::Call
            | Phase::TargetLent
            | Phase::TargetSummary
            | Phase::QueueAddresses(..)
            | Phase::TargetQueueOpened { .. } => {
                self.queues.iter().for_each(|&task| shared.workers.order(task, Order::Drain));
                self.phase = Phase::Drain(why);
                self.deadline = Some(shared.now + DRAIN_TIME);
                self.end_if_drained(shared);
            }
            _ => self.fail(why, shared),
        }
    }

    pub(super) fn end_if_drained(&mut self, shared: &mut Shared) {
        if let (Phase::Drain(why), true) = (&self.phase, self.forwarding.is_empty()) {
            self.fail(why.clone(), shared);
        }
    }

    /// The link is gone, and with it any acknowledgement. The next link's greeting is the fence.
    pub fn lose_target(&mut self, fault: &Fault, shared: &mut Shared) {
        if self.is_known_to_target() {
            shared.note_link_lost(self.via);
            self.abandon(fault.clone(), shared);
        }
    }

    /// Ends the connection without the target's acknowledgement.
    pub fn abandon(&mut self, why: Fault, shared: &mut Shared) {
        if let Phase::TargetClosed(_) = self.phase {
            // An initiator that is closing must not take `Closed` to mean that it was fenced.
            let _ = self.channel.send(&Answer::Ended(why.clone()));
        }
        self.fail(why, shared);
        self.close_queues(shared);
    }

    pub(super) fn fail(&mut self, fault: Fault, shared: &mut Shared) {
        if self.is_ending() {
            return;
        }
        if self.is_newcomer() {
            shared
                .refusals
                .warn(shared.now, format_args!("{}: refused: {fault}", self.channel.peer()));
        } else {
            log::warn!("{}: ended: {fault}", self.id);
        }
        // An initiator that has gone needs no explanation.
        let _ = self.channel.send(&Answer::Ended(fault));
        self.fence(shared);
    }

    pub(super) fn fence(&mut self, shared: &mut Shared) {
        if !self.is_known_to_target() {
            return self.close_queues(shared);
        }
        self.queues.iter().for_each(|&task| shared.workers.order(task, Order::Halt));
        shared.call(self.via, self.id, link::Call::Close);
        self.phase = Phase::TargetClosed(shared.fences.raise());
        self.deadline = Some(shared.now + shared.patience);
    }

    pub(super) fn close_queues(&mut self, shared: &mut Shared) {
        if let Phase::TargetClosed(fence) = self.phase {
            shared.fences.acknowledge(fence);
        }
        self.queues.iter().for_each(|&task| shared.workers.order(task, Order::Close));
        self.phase = Phase::QueuesClosed;
        self.deadline = None;
    }

    fn is_known_to_target(&self) -> bool {
        use Phase::{Admission, Open, Preamble, QueuesClosed};
        !matches!(self.phase, Preamble | Open | Admission { .. } | QueuesClosed)
    }

    /// Lets go of the regions, and then says so.
    pub fn release(mut self) {
        self.attached = None;
        // An initiator that has gone needs no answer.
        let _ = self.channel.send(&Answer::Closed);
    }
}
