//! What the connector does when a connection ends, or an attempt fails.

use std::time::{Duration, Instant};

use zcstore_protocol::control::{Cause, Features, Intent, Role};

use super::{Connector, Outage, Step};
use crate::disk::core::Phase;
use crate::disk::retry;
use crate::{Error, Peer};

const NEW_KEY: &str = ". A direct client reads its key only when it starts, so if the key has \
     changed, restart it with the new one";

impl Connector {
    /// An attempt has failed.
    pub(super) fn on_failure(&mut self, mut error: Error) -> Step {
        // A relay that lacks an intent cannot even read the `Open`.
        if let Error::Ended { peer: Peer::Initiator, cause: Cause::Protocol, .. } = error
            && let Err(outdated) =
                Features::default().require(self.applicant.intent().needs(), Role::Relay)
        {
            error = Error::ended(&outdated);
        }
        let (cause, now) = (error.cause(), self.core.clock.now());
        if cause == Cause::MemoryFault {
            self.core.note_memory_fault();
        }
        let since = self.failing_since.filter(|(last, _)| *last == cause).unwrap_or((cause, now));
        let waited = now.saturating_duration_since(self.failing_since.insert(since).1);
        let (intent, is_opening) = (self.applicant.intent(), self.is_opening());
        match retry::pause_after(&error, intent, waited, is_opening, &self.core.options) {
            Some(pause) => {
                self.note_obstacle(error);
                Step::Waiting(now + pause)
            }
            None if !is_opening => self.give_up(error),
            None => match self.applicant.on_refusal(error) {
                Ok(()) => self.start_again(),
                Err(error) => self.stop(error),
            },
        }
    }

    /// The applicant has changed what it asks for.
    pub(super) fn start_again(&mut self) -> Step {
        let now = self.core.clock.now();
        (self.outage, self.failing_since) = (Some(Outage::Opening(now)), None);
        Step::Waiting(now)
    }

    /// A connection that the queues had has ended.
    pub(super) fn on_loss(&mut self, error: Error) -> Step {
        let now = self.core.clock.now();
        if error.cause() == Cause::MemoryFault {
            self.core.note_memory_fault();
        }
        if !self.core.options.reconnects() {
            return self.stop(error);
        } else if retry::is_final(&error) {
            return self.give_up(error);
        }
        match self.core.options.reconnect_timeout {
            Duration::MAX => log::warn!("{error}; holding requests while reconnecting"),
            // Nothing is held, and each request that fails says why.
            Duration::ZERO => log::info!("{error}; reconnecting"),
            timeout => {
                log::warn!("{error}; holding requests for up to {timeout:?} while reconnecting")
            }
        }
        self.outage = Some(Outage::Holding(now));
        self.core.set_phase(Phase::Connecting(Some(self.obstacle.insert(error).clone())));
        Step::Waiting(now)
    }

    fn note_obstacle(&mut self, error: Error) {
        // Each attempt is one look for the relay, which says nothing new.
        let is_news =
            !matches!(error, Error::NoRelay { .. }) && self.obstacle.as_ref() != Some(&error);
        if is_news && self.is_opening() {
            if matches!(error.cause(), Cause::Outdated | Cause::OtherBoot) {
                log::warn!("cannot connect yet: {error}");
                self.obstacle = Some(error);
            }
        } else if is_news {
            let is_direct = self.core.options.connection.direct.is_some();
            let advice = if is_direct && error.cause() == Cause::Denied { NEW_KEY } else { "" };
            let is_for_guest = matches!(self.applicant.intent(), Intent::Accept { .. });
            let what =
                if is_for_guest { "the guest's requests wait" } else { "cannot reconnect yet" };
            log::warn!("{what}: {error}{advice}");
            self.core.set_phase(match self.outage {
                Some(Outage::Overdue) => Phase::Unavailable(self.core.unavailable(&error)),
                _ => Phase::Connecting(Some(error.clone())),
            });
            self.obstacle = Some(error);
        }
    }

    /// When requests stop being held, if they are.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let Some(Outage::Holding(since)) = self.outage else { return None };
        since
            .checked_add(self.core.options.reconnect_timeout)
            .filter(|_| !self.applicant.stands_by())
    }

    pub(super) fn check_timeout(&mut self, now: Instant) {
        if self.deadline().is_some_and(|deadline| now >= deadline)
            && let Some(obstacle) = &self.obstacle
        {
            let timeout = self.core.options.reconnect_timeout;
            if !timeout.is_zero() {
                log::error!("no connection after {timeout:?}; requests fail until there is one");
            }
            self.outage = Some(Outage::Overdue);
            self.core.set_phase(Phase::Unavailable(self.core.unavailable(obstacle)));
        }
    }

    fn give_up(&mut self, error: Error) -> Step {
        log::error!("not resuming: {error}. Every request will fail");
        self.applicant.save_fault(error.cause());
        self.stop(error)
    }

    pub(super) fn stop(&mut self, error: Error) -> Step {
        self.outage = None;
        self.core.set_phase(Phase::Ended(error));
        Step::Stopped
    }
}
