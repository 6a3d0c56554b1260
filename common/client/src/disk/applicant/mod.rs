//! Whom a disk connects as: the client in its state, or that client starting afresh.
//!
//! Only its own id can come back for a lasting claim. So the id is durable before it is sent, and it
//! is given up only once the target has refused the id itself.

mod hand_over;

use std::fmt::Display;

use zcstore_protocol::control::channel::Call;
use zcstore_protocol::control::{
    Cause, ClientId, Fault, Features, Host, Intent, Role, Text, Ticket, shown_name,
};

use super::identity::{Identity, Standby};
use super::options::{DiskOptions, Purpose};
use super::retry;
use super::session::Negotiated;
use super::state::State;
use crate::{Access, Error};

const VACANT: Standby = Standby { ticket: None, is_vacant: true };

pub struct Applicant {
    state: State,
    options: DiskOptions,
    host: Host,
    identity: Identity,
    /// For when the saved id turns out to be another's. `None` if the state was new.
    spare_id: Option<ClientId>,
    is_state_new: bool,
    may_start_afresh: bool,
    /// It connects only to release the claim that it had under other options.
    is_releasing: bool,
    /// It had no claim at the start, and no attempt since can have been given one.
    is_claim_ruled_out: bool,
    /// Its latest admission gave it a lasting claim that it did not resume.
    has_new_claim: bool,
    /// Whether a power cut would leave all that the next attempt relies on.
    is_synced: bool,
    /// The target has recorded the identity's `standby`.
    has_stood_by: bool,
    is_adopting: bool,
    /// A guest wants the claim, and has this ticket.
    wanted: Option<Option<Ticket>>,
}

impl Applicant {
    /// `new_id` is used if the state has none, or has one that turns out to be another's.
    pub fn new(
        state: State,
        options: &DiskOptions,
        new_id: ClientId,
        host: Host,
    ) -> Result<Self, Error> {
        if options.stands_by
            && options.connection.access == Access::Exclusive
            && !state.is_persistent()
        {
            let reason = format!(
                "{} is in memory, where no claim can last; choose a path on a disk",
                state.name()
            );
            return Err(Error::State { reason, cause: Cause::System });
        }
        let saved = state.identity().ok().flatten();
        let access = options.connection.access;
        let mut identity = saved.unwrap_or_else(|| Identity::new(new_id, access, host.boot));
        identity.note_boot(host.boot);
        let mut applicant = Self {
            options: options.clone(),
            host: Host { keeps_id: state.is_persistent(), ..host },
            identity,
            spare_id: saved.map(|_| new_id),
            is_state_new: saved.is_none(),
            may_start_afresh: options.start_afresh,
            is_releasing: false,
            is_claim_ruled_out: !identity.may_hold_claim,
            has_new_claim: false,
            // A predecessor may have been killed between saving and syncing.
            is_synced: false,
            has_stood_by: false,
            is_adopting: false,
            wanted: None,
            state,
        };
        match identity.fault {
            Some(Cause::Evicted) => applicant.abandon("it has been evicted", Cause::Evicted)?,
            // Whatever used the disk has gone with the last boot.
            _ if identity.has_rebooted => applicant.start_afresh(),
            Some(cause) => {
                applicant.abandon(format_args!("it had given its volume up ({cause:?})"), cause)?
            }
            None if identity.standby.is_some() && !options.stands_by => applicant
                .abandon("it served a guest that may migrate, with --migratable", Cause::Invalid)?,
            None if identity.standby.is_some()
                && identity.access == access
                && applicant.state.volume_name() == applicant.volume_name() => {}
            None if identity.volume.is_none() => applicant.start_afresh(),
            None if identity.access != access => applicant.abandon(
                format_args!(
                    "its access was {}, not {}",
                    name_of(identity.access),
                    name_of(access)
                ),
                Cause::Invalid,
            )?,
            None if options.start_afresh && applicant.state.durability().has_failed() => {
                applicant.abandon("a flush had failed, so data may have been lost", Cause::Io)?
            }
            // The volume may have become writable.
            None if options.start_afresh && identity.present_access() != access => {
                applicant.start_afresh()
            }
            None => {}
        }
        Ok(applicant)
    }

    pub fn is_releasing(&self) -> bool {
        self.is_releasing
    }

    pub fn has_new_claim(&self) -> bool {
        self.has_new_claim
    }

    pub fn intent(&self) -> Intent {
        self.request()
            .unwrap_or_else(|| self.identity.intent(self.options.take_over && !self.is_releasing))
    }

    /// Starts an attempt to connect, and returns its `Open`.
    pub fn next_attempt(&mut self) -> Result<Call, Error> {
        let access = self.identity.present_access();
        if self.host.keeps_id && access == Access::Exclusive && !self.identity.may_hold_claim {
            self.state.set_volume_name(&self.volume_name());
            (self.identity.may_hold_claim, self.is_synced) = (true, false);
        }
        let intent = self.intent();
        if matches!(intent, Intent::Accept { .. }) {
            self.before_acceptance();
        }
        let client = self.identity.next_attempt(intent);
        self.state.save(&self.identity);
        if !self.is_synced {
            self.state.sync(&self.identity)?;
            self.is_synced = true;
        }
        Ok(Call::Open {
            features: Features::OURS,
            volume: if self.is_releasing { self.state.volume_name() } else { self.volume_name() },
            io_timeout: self.options.connection.io_timeout,
            access: match self.options.purpose {
                Purpose::Monitor(access) => access,
                _ => access.on_wire(client.id),
            },
            client,
            host: self.host.clone(),
            allows_scratch: self.options.connection.allow_scratch,
        })
    }

    /// The target has admitted an attempt. It fails if the disk must not use that connection.
    pub fn on_admission(&mut self, negotiated: &Negotiated) -> Result<(), Error> {
        self.is_claim_ruled_out &= !negotiated.has_lasting_claim;
        if self.identity.has_rebooted {
            // Only such peers tell a machine that has rebooted from a clone of one that is running.
            let Negotiated { relay_features, features, .. } = *negotiated;
            (relay_features.require(Features::LASTING_CLAIMS, Role::Relay))
                .and_then(|()| features.require(Features::LASTING_CLAIMS, Role::Target))
                .map_err(|fault| Error::ended(&fault))?;
        }
        if self.is_releasing {
            return Ok(());
        } else if matches!(self.intent(), Intent::StandBy { .. }) {
            self.on_standing_by();
            return Ok(());
        }
        if self.intent() == Intent::TakeOver && negotiated.geometry.read_only {
            let reason = "lets this client only read the volume, so it has taken nothing over";
            return Err(Error::ended(&Fault::new(Role::Target, Cause::ReadOnly, reason)));
        }
        let (was_resuming, name) = (matches!(self.intent(), Intent::Resume(_)), self.volume_name());
        self.identity.admit(
            negotiated,
            self.state.capacity(),
            self.state.durability().is_clean(),
        )?;
        // Starting afresh now could take the volume over a second time.
        self.may_start_afresh &= was_resuming;
        self.has_new_claim = negotiated.has_lasting_claim && !was_resuming;
        (self.is_claim_ruled_out, self.has_stood_by, self.wanted) = (false, false, None);
        self.state.save(&self.identity);
        // The old name may no longer lead to the claim.
        if self.identity.may_hold_claim && self.state.volume_name() != name {
            self.state.set_volume_name(&name);
            self.sync_or_report("its claim may have to be released by hand");
        }
        Ok(())
    }

    /// An attempt has failed after its `Open` may have been sent.
    pub fn on_failed_attempt(&mut self, error: &Error) {
        self.is_claim_ruled_out &= retry::admits_nobody(error);
    }

    /// The claim that it had under other options is no longer its own.
    pub fn on_released(&mut self) {
        self.identity.may_hold_claim = false;
        self.forget_volume();
    }

    /// The disk has been closed, and has released its claim if it had one.
    pub fn on_closed(&mut self) {
        self.identity.may_hold_claim = false;
        self.state.save(&self.identity);
    }

    /// Waiting will not cure `error`, and the disk has had no connection yet. It fails unless there
    /// is another way to apply.
    pub fn on_refusal(&mut self, error: Error) -> Result<(), Error> {
        let cause = error.cause();
        let has_lost_volume = retry::has_lost_volume(&error, self.intent());
        match cause {
            // Any other refusal may come from a mistake in the options, which must not spoil the file.
            Cause::Evicted | Cause::Superseded => self.save_fault(cause),
            Cause::TakenOver if self.identity.volume.is_none() => self.save_fault(cause),
            _ => {}
        }
        match cause {
            Cause::Evicted if !self.is_state_new => return self.abandon(&error, cause),
            Cause::Superseded | Cause::TakenOver
                if (self.is_releasing || self.identity.volume.is_none()) && self.change_id() => {}
            Cause::TakenOver | Cause::OtherWriter | Cause::Claimed if self.is_releasing => {}
            Cause::OtherVolume | Cause::NoSuchVolume | Cause::Denied if self.is_releasing => {
                self.check_claim_may_be_left(&error)?;
                log::warn!(
                    "cannot release the claim on this client's last volume: {error}. If that volume \
                     still exists, its next writer has to take it over"
                );
            }
            _ if has_lost_volume && self.identity.volume.is_some() && !self.is_releasing => {
                let (was, is) = (self.state.volume_name(), self.volume_name());
                if cause == Cause::OtherVolume && self.identity.may_hold_claim && was != is {
                    let [was, is] = [&was, &is].map(|name| shown_name(name.as_str()));
                    return self.abandon(
                        format_args!("its volume was '{was}', not '{is}'"),
                        Cause::Invalid,
                    );
                }
                return self.abandon(&error, cause);
            }
            _ => {
                self.withdraw();
                return Err(self.with_doubt(error));
            }
        }
        self.on_released();
        Ok(())
    }

    /// Call if the disk is closed while it has no connection.
    pub fn check_claim_is_gone(&self) -> Result<(), Error> {
        if !self.identity.may_hold_claim {
            return Ok(());
        }
        let name = self.state.name();
        let reason = format!(
            "the disk had no connection to release its claim, which stays with the client in {name}"
        );
        Err(Error::State { reason, cause: Cause::Unreachable })
    }

    /// The disk has ended for good.
    pub fn save_fault(&mut self, cause: Cause) {
        self.identity.fault = Some(cause);
        self.state.save(&self.identity);
        // An eviction, and an id that is another's, still count after a power cut.
        self.sync_or_report("it may ask for the volume again");
    }

    /// Adds that a take-over which got no clear answer may have happened all the same.
    fn with_doubt(&self, mut error: Error) -> Error {
        let is_in_doubt = self.intent() == Intent::TakeOver && !retry::admits_nobody(&error);
        if is_in_doubt
            && let Error::Ended { reason, cause: Cause::TimedOut | Cause::Unreachable, .. } =
                &mut error
        {
            reason.push_str(
                "; the old writer may have been ended all the same, so take the volume over again",
            );
        }
        error
    }

    /// The disk cannot be opened. A client that no target knows need not be remembered.
    fn withdraw(&mut self) {
        if self.is_claim_ruled_out && self.identity.fault.is_none() {
            self.identity.may_hold_claim = false;
            self.state.save(&self.identity);
            if self.is_state_new {
                self.state.remove_file();
            }
        }
    }

    /// The saved client cannot be resumed because of `why`. It starts afresh if it may.
    fn abandon(&mut self, why: impl Display, cause: Cause) -> Result<(), Error> {
        if !std::mem::take(&mut self.may_start_afresh) || cause == Cause::Evicted {
            let name = self.state.name();
            let reason = match cause {
                Cause::Evicted => format!(
                    "cannot resume the client in {name}: {why}; to start as a new client, remove {name}"
                ),
                _ => format!("cannot resume the client in {name}, and may not start afresh: {why}"),
            };
            return Err(Error::State { reason, cause });
        }
        if cause == Cause::OtherVolume {
            self.check_claim_may_be_left(&why)?;
        }
        log::warn!("starting as a new client, since the last one cannot be resumed: {why}");
        self.start_afresh();
        Ok(())
    }

    /// Its last volume is out of reach because of `why`, which may be a mere mistake in the options.
    fn check_claim_may_be_left(&self, why: impl Display) -> Result<(), Error> {
        let is_durable = self.identity.volume.is_some_and(|volume| volume.is_durable());
        if !(self.options.guard_claim && self.identity.may_hold_claim && is_durable) {
            return Ok(());
        }
        let name = self.state.name();
        let reason =
            format!("the client in {name} cannot release its claim on its last volume: {why}");
        Err(Error::State { reason, cause: Cause::OtherVolume })
    }

    fn start_afresh(&mut self) {
        if self.identity.fault == Some(Cause::Superseded) {
            self.change_id();
        }
        // The id that has a claim is admitted to it again, and needs no release.
        let keeps_claim = self.options.connection.access == Access::Exclusive
            && self.state.volume_name() == self.volume_name();
        self.is_releasing = self.identity.may_hold_claim && !keeps_claim;
        // A release by standing by leaves a saved guest's offer as it is.
        let has_stood_by = self.is_releasing && self.identity.standby.is_some();
        self.identity.standby = has_stood_by.then_some(VACANT);
        if self.is_releasing {
            let name = self.state.volume_name();
            log::warn!(
                "releasing this client's claim on volume '{}', which it no longer asks for",
                shown_name(name.as_str())
            );
        } else {
            self.forget_volume();
        }
    }

    /// Returns whether it had another id to take.
    fn change_id(&mut self) -> bool {
        let Some(id) = self.spare_id.take() else { return false };
        let Identity { access, boot, epoch, .. } = self.identity;
        self.identity = Identity { epoch, ..Identity::new(id, access, boot) };
        true
    }

    fn forget_volume(&mut self) {
        self.identity.access = self.options.connection.access;
        (self.identity.volume, self.identity.fault) = (None, None);
        self.identity.standby = self.options.stands_by.then_some(VACANT);
        self.state.save(&self.identity);
        self.state.forget_volume();
        self.is_claim_ruled_out = !self.identity.may_hold_claim;
        (self.is_releasing, self.is_synced) = (false, false);
    }

    /// For what the target enforces or records too, so that a failure here puts no data at risk.
    fn sync_or_report(&self, after_power_cut: &str) {
        if let Err(error) = self.state.sync(&self.identity) {
            log::error!("{error}; if this client's machine loses power, {after_power_cut}");
        }
    }

    fn volume_name(&self) -> Text {
        Text::of(self.options.connection.volume.as_deref().unwrap_or_default())
    }
}

fn name_of(access: Access) -> &'static str {
    match access {
        Access::ReadWrite => "shared",
        Access::ReadOnly => "read-only",
        Access::Exclusive => "exclusive",
    }
}

#[cfg(test)]
mod tests;
