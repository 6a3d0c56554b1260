//! What the relay's messages do to a channel.

use std::time::Duration;

use zcstore_os::Clock;
use zcstore_protocol::control::channel::Answer;
use zcstore_protocol::control::{Cause, Fault, Notice, Role};
use zcstore_transport::{self as transport, Messages};

use super::blame;
use super::channel::{CallState, ControlChannel, Subject};

/// A relay that floods the channel must not hold a thread for ever.
const MESSAGES_PER_LOOK: usize = 64;

impl ControlChannel {
    /// Takes in what has come. It fails if the connection is over.
    pub(super) fn listen(&mut self, clock: &dyn Clock, timeout: Duration) -> Result<(), Fault> {
        // The clock is read first, so an answer that came in time is never missed.
        let is_late = match &mut self.state {
            CallState::Taken(call) | CallState::Closing { close: call, .. } => {
                call.stopwatch.waited(clock.now()) >= timeout
            }
            _ => false,
        };
        for _ in 0..MESSAGES_PER_LOOK {
            let Some(answer) = self.pipe.receive().map_err(blame)? else { break };
            self.on_answer(answer)?;
        }
        if is_late && !self.is_free() {
            return Err(blame(no_answer(timeout)));
        }
        self.close_next_dropped_queue().map_err(blame)
    }

    fn on_answer(&mut self, answer: Answer) -> Result<(), Fault> {
        let call = match (&answer, &mut self.state) {
            (_, CallState::Ended) => return Ok(()),
            (Answer::Ended(fault), _) => return Err(fault.clone()),
            (&Answer::Notice(Notice::Grown(bytes)), _) => {
                self.capacity.grow(bytes);
                return Ok(());
            }
            (Answer::Closed, CallState::Closing { close, .. }) => {
                close.slot.get_or_init(|| answer);
                return Err(closed());
            }
            (_, CallState::Closing { interrupted, .. }) => interrupted.take(),
            (_, turn) => match std::mem::replace(turn, CallState::Free) {
                CallState::Taken(call) => Some(call),
                _ => None,
            },
        };
        let call = call.ok_or_else(|| violation("sent an answer to no call"))?;
        self.apply(call.subject, &answer)?;
        call.slot.get_or_init(|| answer);
        Ok(())
    }

    fn apply(&mut self, subject: Subject, answer: &Answer) -> Result<(), Fault> {
        match (subject, answer) {
            (Subject::Open, Answer::Opened { geometry, .. }) if geometry.is_sound() => {
                self.capacity.grow(geometry.capacity);
            }
            (Subject::Lend(id), Answer::Refused(_)) | (Subject::Reclaim(id), Answer::Reclaimed) => {
                self.pipe.withdraw_region(id);
                self.regions.set(id.index(), None);
            }
            (Subject::OpenQueue(id), Answer::QueueOpened { .. }) => {
                self.queues.set(id.index(), Some(()));
            }
            (Subject::CloseQueue(id), Answer::QueueClosed) => {
                self.queues.set(id.index(), None);
            }
            (Subject::Lend(_), Answer::Lent)
            | (Subject::Release, Answer::Released)
            | (Subject::Summarize, Answer::Summary(_))
            | (Subject::SummarizeTarget, Answer::TargetSummary(_)) => {}
            (Subject::Map(length), Answer::Allocation(it)) if it.is_sound(length) => {}
            (_, Answer::Refused(_)) => {}
            _ => return Err(violation("sent an answer that does not fit the call")),
        }
        Ok(())
    }
}

fn violation(what: &str) -> Fault {
    Fault::new(Role::Relay, Cause::Protocol, what)
}

pub fn no_answer(timeout: Duration) -> transport::Error {
    transport::Error::TimedOut(format!("did not answer within {timeout:?}"))
}

pub fn closed() -> Fault {
    Fault::new(Role::Initiator, Cause::Closed, "closed the connection")
}
