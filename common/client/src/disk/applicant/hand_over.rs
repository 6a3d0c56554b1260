//! How a client goes between having the claim and standing by.
//!
//! Each change takes a new connection, whose `Open` says what is wanted. So a change that is cut off
//! anywhere is simply asked for again, by this process or by its successor.

use zcstore_protocol::control::Intent;

use super::Applicant;
use crate::disk::command::HandOver;
use crate::disk::identity::Standby;

impl Applicant {
    pub fn hand_over(&mut self, step: HandOver) {
        let before = self.identity.standby;
        match (step, before) {
            (HandOver::Offer(ticket), None) => {
                self.identity.standby = Some(Standby { ticket: Some(ticket), is_vacant: false })
            }
            (HandOver::Vacate, _) => {
                self.identity.standby =
                    Some(Standby { is_vacant: true, ..before.unwrap_or_default() });
                // The next guest must not start before the last one's claim has ended.
                self.has_stood_by &= self.wanted.take().is_none();
                self.is_adopting = false;
            }
            (HandOver::Accept(ticket), Some(_)) => self.wanted = Some(ticket),
            (HandOver::Adopt(ticket), _) if self.is_settled() => {
                self.identity.standby = Some(Standby { ticket: Some(ticket), is_vacant: false });
                (self.is_adopting, self.has_stood_by) = (true, false);
            }
            (HandOver::Offer(_) | HandOver::Accept(_) | HandOver::Adopt(_), _) => {}
        }
        self.has_stood_by &= self.identity.standby == before;
        self.state.save(&self.identity);
    }

    pub fn stands_by(&self) -> bool {
        self.identity.standby.is_some()
    }

    /// Whether it stands by, and the target has recorded all that it had to say.
    pub fn is_settled(&self) -> bool {
        self.has_stood_by && self.wanted.is_none()
    }

    pub fn has_guest(&self) -> bool {
        self.identity.standby.is_some_and(|standby| !standby.is_vacant)
    }

    /// What it asks for beyond what its identity says. It asks for the claim only once the target has
    /// recorded the rest.
    pub(super) fn request(&self) -> Option<Intent> {
        let own = self.identity.standby?;
        if self.is_adopting {
            return Some(Intent::StandBy { offer: None, is_vacant: false, adopts: own.ticket });
        }
        let wanted = self.wanted.filter(|_| self.has_stood_by)?;
        let ticket = wanted.or(own.ticket.filter(|_| !own.is_vacant));
        Some(Intent::Accept { ticket, is_booting: wanted.is_none() })
    }

    /// From now on the target may have given it the claim, which a successor has to keep.
    pub(super) fn before_acceptance(&mut self) {
        if let Some(own) = self.identity.standby.as_mut().filter(|own| own.is_vacant) {
            *own = Standby::default();
        }
    }

    pub(super) fn on_standing_by(&mut self) {
        (self.identity.volume, self.identity.has_rebooted) = (None, false);
        self.state.save(&self.identity);
        self.state.forget_volume();
        (self.has_stood_by, self.is_adopting) = (true, false);
    }
}
