//! What the connector does for a client that stands by, or goes between that and writing.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Instant;

use super::channel::Channel;
use super::{Closure, Connector, Outage, Step};
use crate::disk::command::{Command, HandOver, Parting};
use crate::disk::core::Phase;

impl Connector {
    pub(super) fn hand_over(&mut self, step: HandOver) {
        let before = self.applicant.intent();
        self.applicant.hand_over(step);
        if self.applicant.intent() != before && !matches!(self.step, Step::Stopped) {
            self.is_outdated = true;
            self.begin_change();
        }
    }

    fn begin_change(&mut self) {
        (self.outage, self.failing_since) = (Some(Outage::Holding(self.core.clock.now())), None);
        self.core.set_phase(Phase::Connecting(self.obstacle.clone()));
    }

    pub(super) fn stand_by(
        &mut self,
        mut channel: Channel,
        now: Instant,
    ) -> ControlFlow<Step, Step> {
        let is_close = |command: &mut Command| matches!(command, Command::Close { .. });
        Continue(if let Err(error) = channel.receive(now) {
            self.on_loss(error)
        } else if !self.applicant.is_settled() {
            self.begin_change();
            self.leave(channel)
        } else if let Some(Command::Close { parting, reply }) = self.backlog.pop_front_if(is_close)
        {
            let parting = if self.applicant.has_guest() { Parting::ClaimAndState } else { parting };
            self.close(channel, false, Closure::Asked { parting, reply })
        } else {
            return Break(Step::StandingBy(channel));
        })
    }

    /// It waits for the answer, which on Ceph comes once the lock is free. Otherwise the next
    /// connection could break the lock of a healthy target.
    pub(super) fn leave(&mut self, mut channel: Channel) -> Step {
        match channel.leave() {
            Ok(()) => Step::Closing(channel, Closure::HandOver),
            Err(error) => self.on_closed(channel, Closure::HandOver, Err(error)),
        }
    }
}
