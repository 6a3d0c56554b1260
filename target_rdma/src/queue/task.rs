//! The life of one queue on a target's worker.

use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use zcstore_control::RegionChange;
use zcstore_os::Event;
use zcstore_protocol::control::Blob;
use zcstore_transport::{Armed, Error};
use zcstore_worker::{Park, Polled, Task};

use super::plan::QueuePlan;
use super::serve::Server;
use crate::qos::{Gate, Limiter, Share, VolumeRates};

/// Tells one hold of a volume's writes from the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HoldId(pub u64);

pub enum Order {
    ChangeRegion(RegionChange),
    /// The tenant has this share from this time on.
    ChangeShare(Option<Share>, Instant),
    /// Give the volume nothing more, and report when it has finished the rest.
    Hold(HoldId),
    Resume,
    /// The volume has these limits from now on.
    ChangeRates(Option<Arc<VolumeRates>>),
    /// Report, if that has changed, how many of these orders its oldest request has waited through.
    Age,
    /// Stop, and be gone once nothing more can land.
    Fence,
}

pub enum Report {
    Address(Blob),
    RegionChanged,
    Held(HoldId),
    Aged(u16),
    Failed(Error),
}

enum State {
    Addressing,
    Opening,
    Serving,
    Failed,
    Fencing,
}

pub struct TargetTask {
    state: State,
    server: Server,
    region_change: Option<RegionChange>,
    unreported_hold: Option<HoldId>,
    age: u16,
    has_unreported_age: bool,
    open_by: Instant,
    is_urgent: bool,
}

impl TargetTask {
    fn advance(&mut self, now: Instant, report: &mut impl FnMut(Report)) -> Result<Polled, Error> {
        if let Some(change) = &self.region_change
            && self.server.change_region(change)?
        {
            self.region_change = None;
            report(Report::RegionChanged);
        }
        if let Some(hold) = self.unreported_hold.take_if(|_| self.server.is_volume_idle()) {
            report(Report::Held(hold));
        }
        if std::mem::take(&mut self.has_unreported_age) {
            report(Report::Aged(self.age));
        }
        match self.state {
            State::Serving => return self.server.poll(now),
            State::Addressing => {
                if let Poll::Ready(address) = self.server.relay.end_mut().poll_address()? {
                    self.state = State::Opening;
                    report(Report::Address(address));
                }
            }
            State::Opening => {
                if self.server.relay.end_mut().poll_open()?.is_ready() {
                    self.state = State::Serving;
                    return self.server.poll(now);
                } else if now >= self.open_by {
                    return Err(Error::TimedOut("did not open its end of a queue in time".into()));
                }
            }
            State::Fencing if self.server.fence() => return Ok(Polled::Closed),
            // A hold waits for what it has left in the volume.
            State::Failed => return Ok(Polled::new(self.server.reap_volume() > 0, 0)),
            State::Fencing => {}
        }
        Ok(Polled::Idle)
    }

    /// Stops serving, and so stops counting in the scheduler.
    fn leave(&mut self, state: State) {
        (self.state, self.server.gate, self.region_change) = (state, None, None);
    }

    fn fail(&mut self, error: Error, report: &mut impl FnMut(Report)) {
        self.leave(State::Failed);
        report(Report::Failed(error));
    }
}

impl Task for TargetTask {
    type Plan = QueuePlan;
    type Order = Order;
    type Report = Report;

    fn build(plan: QueuePlan, now: Instant) -> Result<Self, Report> {
        let is_urgent = plan.spec.gate.as_ref().is_some_and(Gate::is_reserved);
        let open_by = now + plan.spec.open_timeout;
        let server = Server::new(plan).map_err(Report::Failed)?;
        Ok(Self {
            state: State::Addressing,
            server,
            region_change: None,
            unreported_hold: None,
            age: 0,
            has_unreported_age: false,
            open_by,
            is_urgent,
        })
    }

    fn handle_order(&mut self, order: Order) {
        match order {
            Order::ChangeRegion(change) => self.region_change = Some(change),
            Order::ChangeShare(..) if matches!(self.state, State::Failed | State::Fencing) => {}
            Order::ChangeShare(share, now) => {
                self.is_urgent = share.as_ref().is_some_and(Share::is_reserved);
                self.server.change_share(share, now);
            }
            Order::Hold(id) => (self.server.is_held, self.unreported_hold) = (true, Some(id)),
            Order::Resume => (self.server.is_held, self.unreported_hold) = (false, None),
            Order::ChangeRates(rates) => self.server.limiter = rates.map(Limiter::new),
            Order::Age => {
                let age = self.server.age_requests();
                self.has_unreported_age |= std::mem::replace(&mut self.age, age) != age;
            }
            Order::Fence => self.leave(State::Fencing),
        }
    }

    fn poll(&mut self, now: Instant, mut report: impl FnMut(Report)) -> Polled {
        self.advance(now, &mut report).unwrap_or_else(|error| {
            self.fail(error, &mut report);
            Polled::Idle
        })
    }

    fn in_flight(&self) -> usize {
        self.server.in_flight()
    }

    fn is_streaming(&self) -> bool {
        self.server.is_streaming()
    }

    fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    fn park(&mut self, mut report: impl FnMut(Report)) -> Park {
        match self.state {
            State::Serving => match self.server.arm() {
                Ok((Armed::Busy, _)) => Park::NotNow,
                Ok((Armed::NoEvent, _)) => Park::OnEventOrTimer,
                Ok((Armed::Yes, deadline)) => Park::OnEvent(deadline),
                Err(error) => {
                    self.fail(error, &mut report);
                    Park::UntilOrder
                }
            },
            State::Failed if self.server.is_volume_idle() => Park::UntilOrder,
            State::Addressing | State::Opening | State::Failed | State::Fencing => Park::OnTimer,
        }
    }

    fn events(&self) -> impl Iterator<Item = Event<'_>> {
        self.server
            .relay
            .end()
            .event()
            .into_iter()
            .chain(self.server.volume.events().into_iter().flatten())
    }
}
