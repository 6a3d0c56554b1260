//! The states of a connection's life, and which event means what in each.

use std::time::Duration;

use log::Level;
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{Cause, Fault, Role, link};
use zcstore_worker::{TaskEvent, TaskId};

use super::clients::superseded;
use super::closing::Closing;
use super::context::{Context, Outcome, on_fabric};
use super::open::Open;
use super::opening::{Opening, Step};
use crate::queue::{Order, Report};
use crate::upstream::{Path, UplinkId};

/// How long requests in flight get to finish when relay or target shuts down.
const DRAIN_TIME: Duration = Duration::from_millis(700);

pub enum State {
    /// The initiator has yet to send its preamble.
    Accepted,
    /// It has yet to send its `Open`.
    Greeted,
    Opening(Opening),
    Open(Open),
    /// It has given up its call, finishes its requests in flight, and then ends for this reason.
    Draining(Open, Fault),
    Closing(Closing),
}

/// Most are named for where they come from.
pub enum Event {
    Initiator(Call),
    Target(UplinkId, link::Answer),
    Worker(TaskId, TaskEvent<Report>),
    Background(Outcome),
    /// A fabric's device has failed, though perhaps not its own.
    DeviceFailed,
    Timeout,
    /// What it waits for may have come about.
    Poll,
    End(Ending),
}

/// The ways for a connection to end.
pub enum Ending {
    /// The initiator has asked for it.
    Close,
    /// Once its requests in flight have completed.
    Drain(Fault),
    Fail(Fault),
    /// Its client has connected again.
    Supersede,
    /// Without waiting for the target to acknowledge it.
    Abandon(Fault),
}

impl From<Fault> for Ending {
    fn from(fault: Fault) -> Self {
        Self::Fail(fault)
    }
}

impl State {
    pub fn apply(&mut self, event: Event, cx: &mut Context<'_>) -> Result<(), Ending> {
        use Event::*;

        let uplink = self.path().map(|path| path.via);
        match (event, &mut *self) {
            (End(ending), _) => return Err(ending),
            (Poll, _) => {}

            (Initiator(Call::Close), _) => return Err(Ending::Close),
            (Initiator(call), Self::Greeted) => *self = Self::Opening(Opening::new(call, cx)?),
            (Initiator(call), Self::Open(open)) => open.on_call(call, cx)?,
            // It has crossed our shutdown, which is about to answer it.
            (Initiator(_), Self::Draining(..)) => {}
            (Initiator(_), _) => return Err(Fault::out_of_turn(Role::Initiator).into()),

            (Target(via, link::Answer::Located(answer)), Self::Opening(opening)) => {
                opening.search.on_located(via, answer)
            }
            // The search is over, or the connection has left that target.
            (Target(_, link::Answer::Located(_)), _) => {}
            (Target(via, _), _) if uplink != Some(via) => {}
            (Target(_, answer), Self::Opening(opening)) => opening.on_answer(answer, cx)?,
            (Target(_, link::Answer::Closed), Self::Closing(closing)) => closing.release(cx),
            (Target(_, link::Answer::Failed(reason, cause)), _) => {
                return Err(Fault::new(Role::Target, cause, reason.as_str()).into());
            }
            (Target(_, answer), Self::Open(open)) => open.on_answer(answer, cx)?,
            // It has crossed our shutdown or our close.
            (Target(..), _) => {}

            (Worker(task, event), Self::Open(open)) => open.on_task(task, event, cx)?,
            (
                Worker(task, event),
                Self::Draining(Open { resources, .. }, _)
                | Self::Closing(Closing { resources: Some(resources), .. }),
            ) => resources.on_task(task, event)?,
            // No other state has queues.
            (Worker(..), _) => {}

            (
                Background(Outcome::Attached(attachment)),
                Self::Opening(Opening { step: Step::Attaching { path, grant, .. }, .. }),
            ) => *self = Self::Open(Open::new(path.clone(), grant.clone(), attachment?, cx)),
            (Background(outcome), Self::Open(open)) => open.on_job_done(outcome, cx)?,
            (Background(Outcome::Released), _) => {}
            (Background(unwanted), _) => cx.release(unwanted),

            (DeviceFailed, Self::Open(open) | Self::Draining(open, _)) => {
                open.resources.attachment.check().map_err(on_fabric)?
            }
            (DeviceFailed, _) => {}

            (Timeout, Self::Accepted | Self::Greeted) => {
                return Err(cx.late(Role::Initiator, "did not open a connection").into());
            }
            (Timeout, Self::Opening(opening)) => return Err(opening.lateness(cx).into()),
            (Timeout, Self::Open(open)) => return Err(open.lateness(cx).into()),
            (Timeout, Self::Draining(_, why)) => return Err(why.clone().into()),
            (Timeout, Self::Closing(closing)) => closing.on_timeout(cx),
        }
        Ok(())
    }

    /// Takes the steps that the last event has made possible.
    pub fn advance(&mut self, cx: &mut Context<'_>) -> Result<(), Ending> {
        match self {
            Self::Accepted | Self::Greeted => {}
            Self::Opening(opening) => opening.advance(cx)?,
            Self::Open(open) => open.advance(cx)?,
            Self::Draining(open, _) if open.resources.is_forwarding() => {}
            Self::Draining(_, why) => return Err(why.clone().into()),
            Self::Closing(closing) => closing.advance(cx),
        }
        Ok(())
    }

    pub fn end(self, ending: Ending, cx: &mut Context<'_>) -> Self {
        let mut closing = match (ending, self) {
            (Ending::Close, state) => {
                cx.core.log(Level::Info, "closed");
                state.close(cx)
            }
            (Ending::Drain(why), Self::Open(open)) if open.resources.is_forwarding() => {
                open.resources.order_all(|| Order::Drain, cx);
                cx.set_timeout(DRAIN_TIME);
                return Self::Draining(open, why);
            }
            (Ending::Drain(_), draining @ Self::Draining(..)) => return draining,
            (Ending::Drain(fault) | Ending::Fail(fault), state) => state.fail(fault, cx),
            (Ending::Supersede, state) => {
                let mut closing = state.fail(superseded(), cx);
                closing.note_successor(cx);
                closing
            }
            (Ending::Abandon(why), Self::Closing(mut closing)) => {
                closing.abandon(why, cx);
                closing
            }
            (Ending::Abandon(why), state) => {
                let mut closing = state.fail(why, cx);
                closing.release(cx);
                closing
            }
        };
        closing.advance(cx);
        Self::Closing(closing)
    }

    /// Only a connection's first fault is logged and told.
    fn fail(self, fault: Fault, cx: &mut Context<'_>) -> Closing {
        match self {
            Self::Closing(closing) => return closing,
            Self::Accepted | Self::Greeted => {
                cx.shared.warn(format_args!("{}: refused: {fault}", cx.core.peer()))
            }
            _ => cx.core.log(Level::Warn, format_args!("ended: {fault}")),
        }
        match (&self, fault.cause()) {
            (Self::Open(_) | Self::Draining(..), _) | (_, Cause::Disconnected) => {}
            _ => cx.shared.count_refusal(&fault),
        }
        if let (Role::Target, Cause::TimedOut | Cause::Unreachable, Some(path)) =
            (fault.role, fault.cause(), self.path())
        {
            cx.shared.uplinks.suspect(path.via, cx.shared.now);
        }
        // An initiator that has gone needs no explanation.
        let _ = cx.tell(&Answer::Ended(fault));
        self.close(cx)
    }

    fn close(self, cx: &mut Context<'_>) -> Closing {
        match (self.path().cloned(), self) {
            (_, Self::Closing(closing)) => closing,
            (None, _) => Closing::default(),
            (Some(path), Self::Open(open) | Self::Draining(open, _)) => {
                Closing::fence(path, Some(open.resources), cx)
            }
            (Some(path), _) => Closing::fence(path, None, cx),
        }
    }

    /// The way to its target, for as long as a target has it.
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Accepted | Self::Greeted => None,
            Self::Opening(opening) => opening.path(),
            Self::Open(open) | Self::Draining(open, _) => Some(&open.path),
            Self::Closing(closing) => closing.fencing.as_ref(),
        }
    }
}
