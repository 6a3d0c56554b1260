//! The life of one queue on a relay's worker.

use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use zcstore_control::RegionChange;
use zcstore_metrics::Recorder;
use zcstore_os::{Event, Headroom};
use zcstore_protocol::control::{Blob, Fault, Role};
use zcstore_protocol::{Bounds, Checked, Depth};
use zcstore_transport::{Armed, Error, Probe, Requester, Responder};
use zcstore_worker::{Park, Polled};

use super::forward::{Forwarder, HopError};

/// What a task is given besides its two ends.
pub struct QueueSettings {
    pub depth: Depth,
    pub bounds: Bounds,
    pub regions: Vec<RegionChange>,
    pub headroom: Headroom,
    pub io_timeout: Duration,
    /// It can change while the queue is being planned, so it is set afterwards.
    pub is_urgent: bool,
    pub recorder: Option<Recorder>,
}

pub enum Order {
    /// Here is the target's address: open, and probe the data path.
    Connect(Blob),
    ChangeRegion(RegionChange),
    SetUrgent(bool),
    /// Take no more requests, and finish those in flight.
    Drain,
    /// Do nothing more, but hold on to everything.
    Halt,
    Close,
}

pub enum Report {
    Addresses { channel: Blob, fabric: Blob },
    Open,
    RegionChanged,
    Drained,
    Failed(Fault),
}

enum State {
    Addressing,
    AwaitingPeer,
    Connecting(Blob),
    Opening(Probe),
    Forwarding,
    Draining,
    /// It still answers probes, since the connection's other queues may take longer.
    Drained,
    /// The initiator has dropped it. The target may yet recall what the fabric holds.
    Abandoned,
    Halted,
    Closing,
}

/// `C` is its end of the channel, and `F` its end of the fabric.
pub struct RelayTask<C: ?Sized, F: ?Sized> {
    state: State,
    pub forwarder: Forwarder<C, F>,
    region_change: Option<RegionChange>,
    is_urgent: bool,
}

impl<C: Responder + ?Sized, F: Requester<Checked> + ?Sized> RelayTask<C, F> {
    pub fn new(
        channel: Box<C>,
        fabric: Box<F>,
        settings: QueueSettings,
        now: Instant,
    ) -> Result<Self, HopError> {
        let QueueSettings { depth, bounds, regions, headroom, io_timeout, is_urgent, recorder } =
            settings;
        let mut forwarder =
            Forwarder::new(channel, fabric, depth, bounds, io_timeout, recorder, now);
        regions.iter().try_for_each(|region| forwarder.change_region(region).map(drop))?;
        drop(headroom);
        Ok(Self { state: State::Addressing, forwarder, region_change: None, is_urgent })
    }

    /// Whether it has been opened, and is not ending.
    pub fn is_forwarding(&self) -> bool {
        matches!(self.state, State::Forwarding)
    }

    /// Whether it has nothing of its own to finish.
    pub fn is_resting(&self) -> bool {
        matches!(self.state, State::AwaitingPeer | State::Abandoned | State::Halted)
    }

    /// The first half of a poll: it sends the initiator's new requests on, and looks for no reply.
    #[inline]
    pub fn forward(&mut self, now: Instant, report: &mut impl FnMut(Report)) {
        if self.is_forwarding()
            && let Err(error) = (self.forwarder.take_requests(now, false))
                .and_then(|_| self.forwarder.target.send().map_err(HopError::fabric))
        {
            self.fail(error, report);
        }
    }

    /// Makes the change to the regions that is due, if that is possible now.
    pub fn change_region(&mut self, report: &mut impl FnMut(Report)) -> Result<(), HopError> {
        if self.region_change.is_some()
            && let Some(change) = self.region_change.take()
        {
            match self.forwarder.change_region(&change)? {
                true => report(Report::RegionChanged),
                false => self.region_change = Some(change),
            }
        }
        Ok(())
    }

    fn advance(
        &mut self,
        now: Instant,
        report: &mut impl FnMut(Report),
    ) -> Result<Polled, HopError> {
        self.change_region(report)?;
        let forwarder = &mut self.forwarder;
        match self.state {
            State::Forwarding => {
                let took = forwarder.take_requests(now, false)?;
                Ok(forwarder.exchange(now)?.or_worked(took))
            }
            State::Draining | State::Drained => {
                forwarder.take_requests(now, true)?;
                let polled = forwarder.exchange(now)?;
                let is_clear = forwarder.in_flight() == 0 && forwarder.initiator.is_clear();
                if is_clear && matches!(self.state, State::Draining) {
                    self.state = State::Drained;
                    report(Report::Drained);
                }
                Ok(polled)
            }
            State::Abandoned => {
                forwarder.target.receive(|_| Ok(())).map_err(HopError::fabric)?;
                forwarder.target.send().map(|_| Polled::Idle).map_err(HopError::fabric)
            }
            State::Closing => {
                let fabric = forwarder.target.end_mut().poll_close();
                let channel = forwarder.initiator.end_mut().poll_close();
                let closed = fabric.is_ready() && channel.is_ready();
                Ok(if closed { Polled::Closed } else { Polled::Idle })
            }
            _ => {
                if let Poll::Ready(step) = self.open()? {
                    report(step);
                }
                Ok(Polled::Idle)
            }
        }
    }

    /// Takes set-up as far as it goes without the control thread.
    fn open(&mut self) -> Poll<Result<Report, HopError>> {
        let channel = self.forwarder.initiator.end_mut();
        let fabric = self.forwarder.target.end_mut();
        loop {
            match &mut self.state {
                State::Addressing => {
                    let fabric = fabric.poll_address().map_err(HopError::fabric)?;
                    let channel = channel.poll_address().map_err(HopError::channel)?;
                    let (fabric, channel) = (ready!(fabric), ready!(channel));
                    self.state = State::AwaitingPeer;
                    return Poll::Ready(Ok(Report::Addresses { channel, fabric }));
                }
                State::Connecting(peer) => {
                    fabric.connect(peer).map_err(HopError::fabric)?;
                    self.state = State::Opening(Probe::default());
                }
                State::Opening(probe) => {
                    let channel = channel.poll_open().map_err(HopError::channel)?;
                    ready!(fabric.poll_open().map_err(HopError::fabric)?);
                    ready!(channel);
                    ready!(probe.poll(fabric).map_err(HopError::fabric)?);
                    self.state = State::Forwarding;
                    return Poll::Ready(Ok(Report::Open));
                }
                _ => return Poll::Pending,
            }
        }
    }

    fn arm(&mut self) -> Result<Armed, HopError> {
        let in_flight = self.forwarder.in_flight();
        let channel = match self.state {
            State::Abandoned => Armed::Yes,
            _ => self.forwarder.initiator.arm(in_flight).map_err(HopError::channel)?,
        };
        Ok(channel.min(self.forwarder.target.arm().map_err(HopError::fabric)?))
    }

    pub fn fail(&mut self, error: HopError, report: &mut impl FnMut(Report)) {
        match (std::mem::replace(&mut self.state, State::Halted), error) {
            (State::Abandoned, _) => {}
            // An initiator may drop a queue that it no longer needs.
            (was, HopError(Role::Initiator, Error::Closed)) if self.forwarder.in_flight() == 0 => {
                if let State::Forwarding = was {
                    self.state = State::Abandoned;
                }
                report(Report::Drained);
            }
            (_, error) => report(Report::Failed(error.fault())),
        }
    }

    pub fn handle_order(&mut self, order: Order) {
        self.state = match (order, &self.state) {
            (Order::ChangeRegion(change), _) => return self.region_change = Some(change),
            (Order::SetUrgent(is_urgent), _) => return self.is_urgent = is_urgent,
            (Order::Close, _) | (_, State::Closing) => State::Closing,
            (Order::Connect(peer), State::AwaitingPeer) => State::Connecting(peer),
            (Order::Drain, State::Forwarding | State::Draining) => State::Draining,
            _ => State::Halted,
        };
    }

    pub fn poll(&mut self, now: Instant, mut report: impl FnMut(Report)) -> Polled {
        self.advance(now, &mut report).unwrap_or_else(|error| {
            self.fail(error, &mut report);
            Polled::Idle
        })
    }

    pub fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    pub fn park(&mut self, mut report: impl FnMut(Report)) -> Park {
        match self.state {
            State::Forwarding | State::Abandoned => match self.arm() {
                Ok(Armed::Busy) => Park::NotNow,
                Ok(Armed::NoEvent) => Park::OnEventOrTimer,
                Ok(Armed::Yes) => {
                    let waiting = self.forwarder.in_flight() > 0;
                    Park::OnEvent(waiting.then(|| self.forwarder.target.deadline()))
                }
                Err(error) => {
                    self.fail(error, &mut report);
                    Park::NotNow
                }
            },
            State::AwaitingPeer | State::Halted => Park::UntilOrder,
            _ => Park::OnTimer,
        }
    }

    pub fn events(&self) -> impl Iterator<Item = Event<'_>> {
        let Forwarder { initiator, target, .. } = &self.forwarder;
        initiator.end().event().into_iter().chain(target.end().event())
    }
}
