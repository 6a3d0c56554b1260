//! Keeps a disk connected. It owns the client's identity, and is stepped by one thread.

mod failures;
mod files;
mod thread;

use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use zcstore_protocol::control::Cause;

pub use self::thread::ConnectorThread;
use super::applicant::Applicant;
use super::core::{Core, Phase};
use super::session::Session;
use crate::control::Control;
use crate::dial::Dialer;
use crate::polling::poll_once;
use crate::{Connection, Error};

/// How often to ask whether a lost connection's peers have let go of the lent files, and for how
/// long before saying that they have not.
const RELEASE_POLL: Duration = Duration::from_millis(2);
const USUAL_RELEASE_TIME: Duration = Duration::from_secs(2);

type Pending<T> = Pin<Box<dyn Future<Output = Result<T, Error>> + Send>>;

enum Step {
    /// The next attempt starts at this time.
    Waiting(Instant),
    /// `Open` has been sent.
    Opening(Pending<Connection>),
    /// The connection is not used, and its claim is being released. The error says why it is not,
    /// unless it was opened only for this.
    Releasing(Pending<()>, Option<Error>),
    /// The volume has been accepted, and the disk's memory is being lent.
    Lending(Pending<Session>),
    /// The queues have the connection, until it ends. Files may be being lent or taken back.
    Connected(Arc<Session>, Option<Pending<()>>),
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
    applicant: Applicant,
    step: Step,
    /// That of the present attempt or connection.
    control: Option<Arc<Control>>,
    outage: Option<Outage>,
    /// Since when the next attempt has been waiting for that release.
    reachable_since: Option<Instant>,
    /// What was last in the way, which is logged only when it changes.
    obstacle: Option<Error>,
    /// Since when attempts have failed for the same cause.
    failing_since: Option<(Cause, Instant)>,
    /// Whether dropping a connection's queue may wait.
    may_wait: bool,
}

impl Connector {
    pub fn new(core: Arc<Core>, dialer: Dialer, applicant: Applicant, may_wait: bool) -> Self {
        let now = core.clock.now();
        Self {
            dialer,
            applicant,
            step: Step::Waiting(now),
            control: None,
            outage: Some(Outage::Opening(now)),
            reachable_since: None,
            obstacle: None,
            failing_since: None,
            may_wait,
            core,
        }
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
            Step::Releasing(release, refusal) => poll_once(release.as_mut())
                .map(|released| refusal.take().map_or(released, Err))?
                .map(|()| {
                    self.applicant.on_released();
                    Ok(self.start_again(now))
                }),
            Step::Lending(lend) => poll_once(lend.as_mut())?.map(|it| Ok(self.publish(it))),
            Step::Connected(session, update) => {
                // This takes in notices too.
                session.connection.control.with_channel(|_| Ok(()))?;
                self.core.geometry();
                if update.is_none() && files::are_outdated(&self.core, session) {
                    let (core, session) = (self.core.clone(), session.clone());
                    *update = Some(Box::pin(async move { files::update(&core, &session).await }));
                }
                let Some(update) = update else { return Poll::Pending };
                poll_once(update.as_mut())?.map(|()| Ok(Step::Connected(session.clone(), None)))
            }
            Step::Waiting(_) | Step::Stopped => Poll::Pending,
        }
    }

    fn open(&mut self, now: Instant) -> Result<Step, Error> {
        if self.core.state.is_memory_reachable(None) {
            return self.wait_for_release(now);
        }
        self.reachable_since = None;
        let options = self.core.options.connection.clone();
        let waited = self.opening_for(now).unwrap_or_default();
        let channel = self.dialer.dial(waited, options.control_timeout)?;
        let mut control = Control::new(channel, self.core.clock.clone(), options.control_timeout);
        control.may_wait = self.may_wait;
        let control = self.control.insert(Arc::new(control)).clone();

        let open = self.applicant.next_attempt()?;
        Ok(Step::Opening(Box::pin(
            async move { Connection::negotiate(control, &options, open).await },
        )))
    }

    /// A request that was sent again could complete while its first transfer can still land.
    fn wait_for_release(&mut self, now: Instant) -> Result<Step, Error> {
        if now < *self.reachable_since.get_or_insert(now) + USUAL_RELEASE_TIME {
            return Ok(Step::Waiting(now + RELEASE_POLL));
        }
        let reason = "the relay or target of an earlier connection can still reach the lent memory; if that process is frozen, continue it or kill it";
        Err(Error::State { reason: reason.into(), cause: Cause::TimedOut })
    }

    fn admit(&mut self, connection: Connection) -> Result<Step, Error> {
        let verdict = self.applicant.on_admission(&connection.negotiated);
        if verdict.is_err() || self.applicant.is_releasing() {
            let release = async move {
                connection.release_claim().await?;
                connection.control.close().await
            };
            return Ok(Step::Releasing(Box::pin(release), verdict.err()));
        }
        let (core, pools) = (self.core.clone(), self.core.pools());
        Ok(Step::Lending(Box::pin(async move {
            let session = Session::new(connection, pools).await?;
            files::update(&core, &session).await.map(|()| session)
        })))
    }

    fn publish(&mut self, session: Session) -> Step {
        if !matches!(self.outage.take(), Some(Outage::Opening(_))) {
            log::info!("reconnected");
        }
        (self.failing_since, self.obstacle) = (None, None);
        let session = Arc::new(session);
        self.core.set_phase(Phase::Connected(session.clone()));
        Step::Connected(session, None)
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
        if !matches!(self.step, Step::Connected(..)) {
            self.control.iter().for_each(|control| control.abandon());
        }
    }
}
