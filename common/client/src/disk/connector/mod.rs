//! Keeps a disk connected. It owns the client's identity, and is stepped by one thread.

mod failures;
mod thread;

use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use zcstore_protocol::control::{Features, Intent};

pub use self::thread::ConnectorThread;
use super::core::{Core, Phase};
use super::identity::Identity;
use super::resume;
use super::session::Session;
use crate::control::Control;
use crate::dial::Dialer;
use crate::polling::poll_once;
use crate::{Connection, Error};

type Pending<T> = Pin<Box<dyn Future<Output = Result<T, Error>> + Send>>;

enum Step {
    /// The next attempt starts at this time.
    Waiting(Instant),
    /// `Open` has been sent.
    Opening(Pending<Connection>),
    /// The volume has been accepted, and the disk's memory is being lent.
    Lending(Pending<Session>),
    /// The queues have the connection, until it ends.
    Connected,
    /// The disk has been given up.
    Stopped,
}

/// Since when the disk has had no connection.
#[derive(Clone, Copy)]
enum Outage {
    /// It has never had one.
    Opening(Instant),
    /// Requests are held.
    Holding(Instant),
    /// The reconnect timeout has passed.
    Overdue,
}

pub struct Connector {
    core: Arc<Core>,
    dialer: Dialer,
    identity: Identity,
    /// Who the disk becomes if its first connection shows that `identity` cannot be resumed.
    replacement: Option<Identity>,
    step: Step,
    /// That of the present attempt or connection.
    control: Option<Arc<Control>>,
    outage: Option<Outage>,
    /// What was last in the way, which is logged only when it changes.
    obstacle: Option<Error>,
    /// Whether dropping a connection's queue may wait.
    may_wait: bool,
}

impl Connector {
    /// It connects as the client in the core's state if it can, and else as `fresh`.
    pub fn new(
        core: Arc<Core>,
        dialer: Dialer,
        fresh: Identity,
        may_wait: bool,
    ) -> Result<Self, Error> {
        let identity = resume::choose(&core.state, fresh, core.options.start_afresh)?;
        let now = core.clock.now();
        Ok(Self {
            dialer,
            identity,
            replacement: core.options.start_afresh.then_some(fresh),
            step: Step::Waiting(now),
            control: None,
            outage: Some(Outage::Opening(now)),
            obstacle: None,
            may_wait,
            core,
        })
    }

    /// Does all that can be done now.
    pub fn step(&mut self) {
        let now = self.core.clock.now();
        loop {
            match self.advance(now) {
                Poll::Ready(Ok(step)) => self.step = step,
                Poll::Ready(Err(error)) => {
                    self.step = self.on_failure(error, self.core.clock.now())
                }
                Poll::Pending => return self.check_timeout(now),
            }
        }
    }

    fn advance(&mut self, now: Instant) -> Poll<Result<Step, Error>> {
        match &mut self.step {
            Step::Waiting(until) if now >= *until => Poll::Ready(self.open(now)),
            Step::Opening(open) => poll_once(open.as_mut())?.map(|it| self.admit(it)),
            Step::Lending(lend) => poll_once(lend.as_mut())?.map(|it| Ok(self.publish(it))),
            Step::Connected => {
                // This takes in notices too.
                self.control.iter().try_for_each(|it| it.with_channel(|_| Ok(())))?;
                self.core.geometry();
                Poll::Pending
            }
            Step::Waiting(_) | Step::Stopped => Poll::Pending,
        }
    }

    fn open(&mut self, now: Instant) -> Result<Step, Error> {
        let options = self.core.options.connection.clone();
        let waited = self.opening_for(now).unwrap_or_default();
        let channel = self.dialer.dial(waited, options.control_timeout)?;
        let mut control = Control::new(channel, self.core.clock.clone(), options.control_timeout);
        control.may_wait = self.may_wait;
        let control = self.control.insert(Arc::new(control)).clone();

        let client = self.identity.next_attempt(self.core.options.take_over);
        self.core.state.save(&self.identity);
        let access = options.access.on_wire(client.id);
        Ok(Step::Opening(Box::pin(async move {
            Connection::negotiate(control, &options, access, Some(client)).await
        })))
    }

    fn admit(&mut self, connection: Connection) -> Result<Step, Error> {
        let (state, negotiated) = (&self.core.state, &connection.negotiated);
        if self.intent() == Intent::TakeOver {
            negotiated.require(Features::FENCING, "take a volume over")?;
            // A replacement would take the volume over a second time.
            self.replacement = None;
        }
        self.identity.admit(negotiated, state.capacity(), state.durability().is_clean())?;
        state.save(&self.identity);
        Ok(Step::Lending(Box::pin(Session::new(connection, self.core.pools()))))
    }

    fn publish(&mut self, session: Session) -> Step {
        if !matches!(self.outage.take(), Some(Outage::Opening(_))) {
            log::info!("reconnected");
        }
        (self.replacement, self.obstacle) = (None, None);
        self.core.set_phase(Phase::Connected(Arc::new(session)));
        Step::Connected
    }

    fn intent(&self) -> Intent {
        self.identity.intent(self.core.options.take_over)
    }

    fn opening_for(&self, now: Instant) -> Option<Duration> {
        match self.outage {
            Some(Outage::Opening(since)) => Some(now.saturating_duration_since(since)),
            _ => None,
        }
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        // An attempt is not worth waiting for. A connection is closed by the disk.
        if !matches!(self.step, Step::Connected) {
            self.control.iter().for_each(|control| control.abandon());
        }
    }
}
