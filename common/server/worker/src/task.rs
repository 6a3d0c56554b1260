//! What a worker runs.

use std::time::Instant;

use zcstore_os::Event;

/// One queue of one connection, as a role serves it. It is built on its worker and stays there.
pub trait Task: Sized + 'static {
    /// What the control thread sends to have it built.
    type Plan: Send;
    /// What the control thread can tell it.
    type Order: Send;
    /// What it can tell the control thread.
    type Report: Send;

    /// Builds it, or says why not.
    fn build(plan: Self::Plan, now: Instant) -> Result<Self, Self::Report>;

    /// Takes an order. It is polled next.
    fn handle_order(&mut self, order: Self::Order);

    /// Does a bounded amount of whatever work is ready.
    fn poll(&mut self, now: Instant, report: impl FnMut(Self::Report)) -> Polled;

    /// How many requests it has under way.
    fn in_flight(&self) -> usize;

    /// Whether payload is on its way, which a wake-up would hold up however slow the requests are.
    fn is_streaming(&self) -> bool {
        false
    }

    /// Whether it is polled between any two turns of the others. Only an order changes that.
    fn is_urgent(&self) -> bool {
        false
    }

    /// Prepares to leave the poll list.
    fn park(&mut self, report: impl FnMut(Self::Report)) -> Park;

    /// What wakes it from [`Park::OnEvent`]. They stay the same from then on.
    fn events(&self) -> impl Iterator<Item = Event<'_>>;
}

/// What came of a poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polled {
    /// There was nothing to do.
    Idle,
    /// Something moved.
    Worked {
        /// How many requests were completed.
        completed: usize,
    },
    /// The task is over and can be dropped.
    Closed,
}

impl Polled {
    /// `Worked` if anything `moved`, else `Idle`.
    #[inline]
    pub fn new(moved: bool, completed: usize) -> Self {
        if moved { Self::Worked { completed } } else { Self::Idle }
    }

    /// Adds the news of whether something else `moved`.
    #[inline]
    pub fn or_worked(self, moved: bool) -> Self {
        if self == Self::Idle { Self::new(moved, 0) } else { self }
    }
}

/// When a task that has had no work for a while is to be polled again. An order always wakes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Park {
    /// At once: work came in meanwhile.
    NotNow,
    /// Ever less often, for want of an event.
    OnTimer,
    /// The same, and when one of its events signals.
    OnEventOrTimer,
    /// When one of its events signals, or at this deadline.
    OnEvent(Option<Instant>),
    /// Only after an order.
    UntilOrder,
}
