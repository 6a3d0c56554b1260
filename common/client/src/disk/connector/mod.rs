//! Keeps a disk connected. It owns the client's identity and the channel, and one thread steps it.

mod attachment;
mod channel;
mod failures;
mod hand_over;

use std::collections::VecDeque;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use zcstore_os::Event;
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{Cause, Fault, Features, Role};

use self::attachment::{Attachment, Progress};
use self::channel::Channel;
use super::applicant::Applicant;
use super::command::{Command, Parting, Reply};
use super::core::{Core, Phase};
use super::health::Health;
use super::session::Negotiated;
use crate::Error;
use crate::dial::Dialer;
use crate::request::Serial;
use crate::sync::CHECK_INTERVAL;

/// How often to ask whether a lost connection's peers have let go of the lent files, and for how
/// long before saying that they have not.
const RELEASE_POLL: Duration = Duration::from_millis(2);
const USUAL_RELEASE_TIME: Duration = Duration::from_secs(2);

/// How often a channel that has no event is polled while a call is under way.
const CALL_INTERVAL: Duration = Duration::from_millis(1);

enum Step {
    /// The next attempt starts at this time.
    Waiting(Instant),
    /// `Open` has been sent.
    Opening(Channel),
    /// The volume has been accepted. The queues get the connection once the memory has been lent.
    Attached(Box<Attachment>),
    /// The client has been admitted without the claim. The queues do not get this connection.
    StandingBy(Channel),
    /// `Close` has been sent, or the `Release` that comes before it.
    Closing(Channel, Closure),
    /// The disk has been closed or given up.
    Stopped,
}

/// Why a connection is being closed.
enum Closure {
    /// The disk is being closed, or else dropped.
    Asked { parting: Parting, reply: Reply<()> },
    /// It was opened only to release its claim.
    OldClaim,
    /// The client has something else to ask for.
    HandOver,
    /// The disk must not use it.
    Unfit(Error),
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
    commands: mpsc::Receiver<Command>,
    /// Commands that wait for a connection, or for their turn on it.
    backlog: VecDeque<Command>,
    /// Channels that have ended, and whose queues have yet to notice.
    ended: Vec<Channel>,
    outage: Option<Outage>,
    /// Since when the next attempt has been waiting for the lent files' release.
    reachable_since: Option<Instant>,
    /// What was last in the way, which is logged only when it changes.
    obstacle: Option<Error>,
    /// Since when attempts have failed for the same cause.
    failing_since: Option<(Cause, Instant)>,
    /// A hand-over has changed what the client asks for, since it last asked.
    is_outdated: bool,
}

impl Connector {
    pub fn new(
        core: Arc<Core>,
        dialer: Dialer,
        applicant: Applicant,
        commands: mpsc::Receiver<Command>,
    ) -> Self {
        let now = core.clock.now();
        Self {
            dialer,
            applicant,
            step: Step::Waiting(now),
            commands,
            backlog: VecDeque::new(),
            ended: Vec::new(),
            outage: Some(Outage::Opening(now)),
            reachable_since: None,
            obstacle: None,
            failing_since: None,
            is_outdated: false,
            core,
        }
    }

    /// Does all that can be done now.
    pub fn step(&mut self) {
        while let Ok(command) = self.commands.try_recv() {
            match command {
                Command::HandOver(step, reply) => {
                    self.hand_over(step);
                    reply.send(Ok(()))
                }
                Command::Close { .. } => self.backlog.push_front(command),
                _ => self.backlog.push_back(command),
            }
        }
        let mut step = std::mem::replace(&mut self.step, Step::Stopped);
        self.step = loop {
            match self.advance(step, self.core.clock.now()) {
                Continue(next) => step = next,
                Break(same) => break same,
            }
        };
        self.check_timeout(self.core.clock.now());
        match &self.step {
            // This remembers a growth.
            Step::Attached(attachment) if attachment.is_published => drop(self.core.geometry()),
            Step::Closing(_, Closure::Asked { .. }) => {}
            _ => self.answer_without_connection(),
        }
        self.ended.retain_mut(Channel::linger);
    }

    /// Whether the disk has yet to get its first connection, or to fail.
    pub fn is_opening(&self) -> bool {
        matches!(self.outage, Some(Outage::Opening(_)))
    }

    fn channel(&self) -> Option<&Channel> {
        match &self.step {
            Step::Opening(channel) | Step::StandingBy(channel) | Step::Closing(channel, _) => {
                Some(channel)
            }
            Step::Attached(attachment) => Some(&attachment.channel),
            Step::Waiting(_) | Step::Stopped => None,
        }
    }

    /// What signals when the present connection's relay has sent something.
    pub fn event(&self) -> Option<(Serial, Event<'_>)> {
        self.channel().and_then(|channel| Some((channel.health.serial, channel.event()?)))
    }

    /// How long it can be left alone, unless it is woken or, if that `is_watched`, its event signals.
    pub fn sleep_time(&self, is_watched: bool) -> Option<Duration> {
        let look = self.channel().and_then(|channel| match (channel.is_awaiting(), is_watched) {
            (true, false) => Some(CALL_INTERVAL),
            (false, true) => None,
            _ => Some(CHECK_INTERVAL),
        });
        let attempt = if let Step::Waiting(until) = self.step { Some(until) } else { None };
        let now = self.core.clock.now();
        let due = attempt.into_iter().chain(self.deadline());
        due.map(|due| due.saturating_duration_since(now)).chain(look).min()
    }

    fn advance(&mut self, step: Step, now: Instant) -> ControlFlow<Step, Step> {
        Continue(match step {
            Step::Waiting(until) if now >= until || self.is_outdated => {
                self.is_outdated = false;
                self.open(now).unwrap_or_else(|error| self.on_failure(error))
            }
            Step::Waiting(_) | Step::Stopped => return Break(step),
            Step::Opening(_) if self.is_outdated => Step::Waiting(now),
            Step::Opening(mut channel) => match channel.receive(now).and_then(Option::transpose) {
                Ok(None) => return Break(Step::Opening(channel)),
                Ok(Some(answer)) => self.admit(channel, answer),
                Err(error) => {
                    drop(channel);
                    self.applicant.on_failed_attempt(&error);
                    self.on_failure(error)
                }
            },
            Step::StandingBy(channel) => return self.stand_by(channel, now),
            Step::Attached(attachment) if self.is_outdated && !attachment.channel.is_awaiting() => {
                self.leave(attachment.channel)
            }
            Step::Attached(mut attachment) => match attachment.poll(&mut self.backlog, now) {
                Ok(Progress::Waiting | Progress::Ready)
                    if self.is_outdated && !attachment.channel.is_awaiting() =>
                {
                    Step::Attached(attachment)
                }
                Ok(Progress::Waiting) => return Break(Step::Attached(attachment)),
                Ok(Progress::Ready) => self.publish(attachment),
                Ok(Progress::Close { parting, reply }) => {
                    let releases = parting != Parting::ClaimAndState
                        && attachment.session.negotiated.has_lasting_claim;
                    self.close(attachment.channel, releases, Closure::Asked { parting, reply })
                }
                // Nobody would come back for the claim of a disk that could not be opened.
                Err(error @ (Error::Resources(_) | Error::Refused { .. }))
                    if self.is_opening() && self.applicant.has_new_claim() =>
                {
                    self.close(attachment.channel, true, Closure::Unfit(error))
                }
                Err(error) => {
                    let was_published = attachment.is_published;
                    self.ended.push(attachment.end(&error, &mut self.backlog));
                    if was_published { self.on_loss(error) } else { self.on_failure(error) }
                }
            },
            Step::Closing(mut channel, closure) => {
                match channel.receive(now).and_then(Option::transpose) {
                    Ok(None) => return Break(Step::Closing(channel, closure)),
                    Ok(Some(Answer::Released)) => self.close(channel, false, closure),
                    outcome => self.on_closed(channel, closure, outcome.map(drop)),
                }
            }
        })
    }

    fn open(&mut self, now: Instant) -> Result<Step, Error> {
        if self.core.state.is_memory_reachable(None) {
            return self.wait_for_release(now);
        }
        self.reachable_since = None;
        let timeout = self.core.options.connection.control_timeout;
        let waited = match self.outage {
            Some(Outage::Opening(since)) => now.saturating_duration_since(since),
            _ => Duration::ZERO,
        };
        let pipe = self.dialer.dial(waited, timeout)?;
        let is_direct = self.core.options.connection.direct.is_some();
        let health = Health::new(self.core.connector_waker.clone()).direct(is_direct);
        let mut channel = Channel::new(pipe, health, timeout);
        channel.call(self.applicant.next_attempt()?)?;
        Ok(Step::Opening(channel))
    }

    /// A request that was sent again could complete while its first transfer can still land.
    fn wait_for_release(&mut self, now: Instant) -> Result<Step, Error> {
        if now < *self.reachable_since.get_or_insert(now) + USUAL_RELEASE_TIME {
            return Ok(Step::Waiting(now + RELEASE_POLL));
        }
        let reason = "the relay or target of an earlier connection can still reach the lent memory; if that process is frozen, continue it or kill it";
        Err(Error::State { reason: reason.into(), cause: Cause::TimedOut })
    }

    fn admit(&mut self, channel: Channel, answer: Answer) -> Step {
        let Answer::Opened {
            features,
            geometry,
            transport,
            lineage,
            relay_features,
            admission,
            has_lasting_claim,
            is_scratch,
        } = answer
        else {
            return self.on_failure(Error::ended(&Fault::out_of_turn(Role::Relay)));
        };
        if let Err(fault) = relay_features.require(Features::REQUIRED, Role::Relay) {
            return self.on_failure(Error::ended(&fault));
        }
        let negotiated = Negotiated {
            geometry,
            transport,
            lineage,
            admission,
            features,
            relay_features,
            has_lasting_claim,
            is_scratch,
        };
        match self.applicant.on_admission(&negotiated) {
            Err(error) => self.close(channel, has_lasting_claim, Closure::Unfit(error)),
            Ok(()) if self.applicant.is_releasing() => {
                self.close(channel, has_lasting_claim, Closure::OldClaim)
            }
            Ok(()) if self.applicant.stands_by() => {
                self.note_connection(Phase::StandingBy(negotiated, channel.capacity.clone()));
                Step::StandingBy(channel)
            }
            Ok(()) => {
                Step::Attached(Box::new(Attachment::new(self.core.clone(), channel, negotiated)))
            }
        }
    }

    fn publish(&mut self, mut attachment: Box<Attachment>) -> Step {
        attachment.is_published = true;
        self.note_connection(Phase::Connected(attachment.session.clone()));
        Step::Attached(attachment)
    }

    fn note_connection(&mut self, phase: Phase) {
        if !self.is_opening() && self.obstacle.is_some() {
            log::info!("reconnected");
        }
        (self.outage, self.failing_since, self.obstacle) = (None, None, None);
        self.core.set_phase(phase);
    }

    fn close(&mut self, mut channel: Channel, releases_claim: bool, closure: Closure) -> Step {
        match channel.call(if releases_claim { Call::Release } else { Call::Close }) {
            Ok(()) => Step::Closing(channel, closure),
            Err(error) => self.on_closed(channel, closure, Err(error)),
        }
    }

    fn on_closed(
        &mut self,
        mut channel: Channel,
        closure: Closure,
        outcome: Result<(), Error>,
    ) -> Step {
        channel.end();
        self.ended.push(channel);
        match (closure, outcome) {
            (Closure::Asked { parting, reply }, outcome) => {
                if parting != Parting::ClaimAndState && outcome.is_ok() {
                    self.applicant.on_closed();
                    if parting == Parting::Nothing && self.core.state.durability().is_clean() {
                        self.core.state.remove_file();
                    }
                }
                let step = self.stop(outcome.clone().err().unwrap_or_else(|| self.core.closed()));
                reply.send(outcome);
                step
            }
            (Closure::HandOver, _) => Step::Waiting(self.core.clock.now()),
            (Closure::Unfit(error), _) | (Closure::OldClaim, Err(error)) => self.on_failure(error),
            (Closure::OldClaim, Ok(())) => {
                self.applicant.on_released();
                self.start_again()
            }
        }
    }

    fn answer_without_connection(&mut self) {
        for command in std::mem::take(&mut self.backlog) {
            match (command, self.core.phase()) {
                (Command::Close { reply, .. }, Phase::Ended(error)) => reply.send(Err(error)),
                (Command::Close { reply, .. }, _) => {
                    self.step = self.stop(self.core.closed());
                    reply.send(self.applicant.check_claim_is_gone());
                }
                (Command::Reclaim { reply, .. }, Phase::Ended(error))
                    if !self.core.options.reconnects() =>
                {
                    reply.send(Err(error))
                }
                (Command::Reclaim { pool, held, reply }, _) => {
                    reply.send(self.core.remove_pool(pool, held))
                }
                (Command::AwaitFile(file, reply), _) => reply.send(file.promise()),
                (command, Phase::Connecting(_) | Phase::Connected(_) | Phase::StandingBy(..)) => {
                    self.backlog.push_back(command)
                }
                (command, Phase::Unavailable(error) | Phase::Ended(error)) => command.refuse(error),
            }
        }
    }
}
