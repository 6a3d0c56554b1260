//! How a connection ends. Whatever ends it, the steps are the same: the target fences it, the
//! workers close its queues, and only then is the initiator's memory let go.

use std::time::Duration;

use zcstore_protocol::control::channel::Answer;
use zcstore_protocol::control::{Cause, Fault, Role, link};

use super::context::Context;
use super::resources::Resources;
use crate::queue::Order;
use crate::upstream::Path;

/// How long a target may take to fence a connection that [may be abandoned](Closing::may_be_abandoned).
const ABANDON_TIME: Duration = Duration::from_millis(250);

/// What is left of a connection. The target lets go first, and then the resources go.
#[derive(Default)]
pub struct Closing {
    /// The way to a target that has yet to answer `Closed`.
    pub fencing: Option<Path>,
    pub resources: Option<Resources>,
    /// The client is waiting to connect again.
    has_successor: bool,
}

impl Closing {
    /// Stops forwarding, and asks the target to let go.
    pub fn fence(path: Path, resources: Option<Resources>, cx: &mut Context<'_>) -> Self {
        if let Some(resources) = &resources {
            resources.order_all(|| Order::Halt, cx);
        }
        cx.call(&path, link::Call::Close);
        let closing = Self { fencing: Some(path), resources, has_successor: false };
        cx.set_timeout(if closing.may_be_abandoned() {
            ABANDON_TIME
        } else {
            cx.shared.step_timeout
        });
        closing
    }

    /// Whether it is ended without its target's word if that is late. The relay can take the memory
    /// away by itself, and somebody is waiting: that memory's owner, or a successor that can go
    /// elsewhere.
    fn may_be_abandoned(&self) -> bool {
        let has_borrowed = |resources: &Resources| resources.tables.has_borrowed_memory();
        self.fencing.as_ref().is_some_and(|path| {
            self.resources.as_ref().is_some_and(has_borrowed)
                || (self.has_successor && path.is_multi_target)
        })
    }

    pub fn note_successor(&mut self, cx: &mut Context<'_>) {
        self.has_successor = true;
        let soon = cx.shared.now + ABANDON_TIME;
        if self.may_be_abandoned() && cx.core.deadline.is_none_or(|deadline| soon < deadline) {
            cx.set_timeout(ABANDON_TIME);
        }
    }

    pub fn on_timeout(&mut self, cx: &mut Context<'_>) {
        if self.may_be_abandoned() {
            let reason = format_args!("did not fence the connection within {ABANDON_TIME:?}");
            self.abandon(Fault::new(Role::Target, Cause::TimedOut, reason), cx);
        } else if self.fencing.is_some() {
            // We go on waiting, but an initiator that is closing must hear who is late.
            let _ = cx.tell(&Answer::Ended(cx.late(Role::Target, "did not fence the connection")));
        }
    }

    /// Stops waiting for the target.
    pub fn abandon(&mut self, why: Fault, cx: &mut Context<'_>) {
        if self.fencing.is_some() {
            // An initiator that is closing must not take `Closed` to mean that it was fenced.
            let _ = cx.tell(&Answer::Ended(why));
            self.release(cx);
        }
    }

    /// The target has let go, or never will.
    pub fn release(&mut self, cx: &Context<'_>) {
        self.fencing = None;
        if let Some(resources) = &self.resources {
            resources.order_all(|| Order::Close, cx);
        }
    }

    /// Lets go of the resources once nothing uses them.
    pub fn advance(&mut self, cx: &mut Context<'_>) {
        let is_idle = self.fencing.is_none() && !cx.core.has_job;
        if let Some(unused) =
            self.resources.take_if(|resources| is_idle && !resources.tables.has_queues())
        {
            cx.release(unused);
        }
    }
}
