//! The life of one queue on a target's worker.

use std::task::Poll;
use std::time::{Duration, Instant};

use zcstore_metrics::Recorder;
use zcstore_os::Event;
use zcstore_protocol::control::Blob;
use zcstore_protocol::{Bounds, Depth};
use zcstore_transport::{Armed, Error, Plan, TargetQueue};
use zcstore_worker::{Polled, Rest, Task};

use crate::qos::Gate;
use crate::serve::Server;
use crate::volume::VolumePlan;

pub struct QueuePlan {
    pub fabric: Plan<dyn TargetQueue>,
    pub volume: VolumePlan,
    pub depth: Depth,
    pub bounds: Bounds,
    pub recorder: Recorder,
    pub gate: Option<Gate>,
    /// How long the relay may take to open its end.
    pub patience: Duration,
}

/// The only order: stop, and be gone once nothing more can land.
pub struct Fence;

pub enum Report {
    Address(Blob),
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
    open_by: Instant,
    is_urgent: bool,
}

impl TargetTask {
    fn advance(&mut self, now: Instant, report: &mut impl FnMut(Report)) -> Result<Polled, Error> {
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
                    return Err(Error::peer("did not open its end of a queue in time"));
                }
            }
            State::Fencing if self.server.fence() => return Ok(Polled::Closed),
            State::Fencing | State::Failed => {}
        }
        Ok(Polled::Idle)
    }

    /// Stops serving, and so stops counting in the scheduler.
    fn leave(&mut self, state: State) {
        (self.state, self.server.gate) = (state, None);
    }

    fn fail(&mut self, error: Error, report: &mut impl FnMut(Report)) {
        self.leave(State::Failed);
        report(Report::Failed(error));
    }
}

impl Task for TargetTask {
    type Plan = QueuePlan;
    type Order = Fence;
    type Report = Report;

    fn build(
        QueuePlan { fabric, volume, depth, bounds, recorder, gate, patience }: QueuePlan,
        now: Instant,
    ) -> Result<Self, Report> {
        let queue = (volume.build)().map_err(|error| Report::Failed(Error::Local(error)))?;
        let is_urgent = gate.as_ref().is_some_and(Gate::is_reserved);
        let server = Server::new(
            fabric().map_err(Report::Failed)?,
            queue,
            &volume.pages,
            depth,
            bounds,
            recorder,
            gate,
        );
        Ok(Self { state: State::Addressing, server, open_by: now + patience, is_urgent })
    }

    fn obey(&mut self, _: Fence) {
        self.leave(State::Fencing);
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

    fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    fn park(&mut self, mut report: impl FnMut(Report)) -> Rest {
        match self.state {
            State::Serving => match self.server.arm() {
                Ok((Armed::Busy, _)) => Rest::NotNow,
                Ok((Armed::NoEvent, _)) => Rest::OnEventOrTimer,
                Ok((Armed::Yes, deadline)) => Rest::OnEvent(deadline),
                Err(error) => {
                    self.fail(error, &mut report);
                    Rest::UntilOrder
                }
            },
            State::Failed => Rest::UntilOrder,
            State::Addressing | State::Opening | State::Fencing => Rest::OnTimer,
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
