//! Whether a client may have a volume, and what the volume's record then says.

use jiff::Timestamp;
use zcstore_admin::Claim;
use zcstore_protocol::control::{
    Admission, ClaimSummary, Client, Epoch, Fault, Generation, Intent, Ticket, VolumeId,
};
use zcstore_volume::{ClaimRecord, Claimant, HandOver, Holder, Records, StoredClaim, Tenure};

use super::events::Applicant;
use super::members::Members;
use super::refusals;

/// Everything that the rules go by.
pub struct Standing<K> {
    pub volume: VolumeId,
    pub records: Records,
    pub members: Members<K>,
    /// The latest time at which another run or another target may have had a writer.
    pub maybe_used_at: Timestamp,
}

impl<K: Copy + Ord> Standing<K> {
    pub fn record(&self) -> Option<&ClaimRecord> {
        self.records.claim.record()
    }

    pub fn claimant(&self) -> Option<&Claimant> {
        self.record()?.claimant()
    }

    fn shared_count(&self) -> Option<u64> {
        if let Holder::Shared(count) = self.record()?.holder { Some(count) } else { None }
    }

    /// The part of the record that changes whenever a writer is admitted to a volume that has none.
    pub fn last_admission(&self) -> (u64, u64) {
        let Admission { generation, epoch, .. } = self.admission();
        (generation.0, self.shared_count().unwrap_or(epoch.0))
    }

    /// The client that keeps other writers out even while it is away.
    pub fn lasting_claimant(&self) -> Option<&Claimant> {
        self.records.lasting_claimant()
    }

    fn maybe_used_at(&self) -> u64 {
        self.maybe_used_at.as_second() as u64
    }

    /// The writers of other clients that cannot write beside `applicant`.
    pub fn rivals(&self, applicant: &Applicant) -> impl Iterator<Item = (K, &Applicant)> {
        let Applicant { right, client, .. } = *applicant;
        let are_rivals = move |(_, writer): &(K, &Applicant)| {
            right == Claim::Exclusive
                || (right == Claim::Shared && writer.right == Claim::Exclusive)
        };
        // The writers all have the same right.
        let rivals = self.members.writers().take_while(are_rivals);
        rivals.filter(move |(_, writer)| writer.client.id != client.id)
    }

    pub fn check(&self, applicant: &Applicant) -> Result<(), Fault> {
        if let Some(controller) = &applicant.controller {
            return self.check_host(applicant, controller);
        }
        self.check_client(applicant)?;
        let rival = self.rivals(applicant).next().map(|(_, rival)| rival);
        match applicant.client.intent {
            Intent::Resume(admission) if admission.volume != self.volume => {
                Err(refusals::other_volume())
            }
            _ if !applicant.is_writer() => Ok(()),
            Intent::Resume(admission) => self.check_resume(applicant, admission, rival),
            Intent::TakeOver => Ok(()),
            Intent::Accept { ticket: Some(ticket), .. } if self.honours(ticket, applicant) => {
                Ok(())
            }
            Intent::Accept { is_booting: false, .. } => {
                Err(refusals::no_offer(self.lasting_claimant()))
            }
            _ => self.check_free(applicant, rival),
        }
    }

    pub fn check_free(
        &self,
        applicant: &Applicant,
        rival: Option<&Applicant>,
    ) -> Result<(), Fault> {
        let is_for_guest = matches!(applicant.client.intent, Intent::Accept { .. });
        match (rival, self.lasting_claimant()) {
            (Some(rival), _) if is_for_guest => Err(refusals::not_for_guest(rival)),
            (Some(rival), _) => Err(refusals::claimed(rival)),
            // An offer is for a guest, and not for the next one that its export serves.
            (None, Some(absent))
                if absent.offer().is_some()
                    && (is_for_guest || absent.id != applicant.client.id) =>
            {
                Err(refusals::on_offer(absent))
            }
            (None, Some(absent)) if absent.id != applicant.client.id => {
                Err(refusals::claimed_by_absent(absent, absent.away_since(self.maybe_used_at())))
            }
            _ if self.records.claim == StoredClaim::Unreadable => {
                Err(refusals::cannot_tell_holder())
            }
            _ => Ok(()),
        }
    }

    fn honours(&self, ticket: Ticket, applicant: &Applicant) -> bool {
        self.claimant().is_some_and(|claimant| {
            // After a reboot, a client no longer knows that it was admitted and has written.
            let is_repeat = (claimant.id, claimant.boot)
                == (applicant.client.id, applicant.host.boot)
                && claimant.hand_over == Some(HandOver::Accepted(ticket));
            is_repeat || claimant.offer() == Some(ticket)
        })
    }

    /// What a client that stands by makes of the claim, unless that stays as it is.
    pub fn amended_by(&self, applicant: &Applicant) -> Option<ClaimRecord> {
        let Client { id, epoch, intent: Intent::StandBy { offer, is_vacant, adopts } } =
            applicant.client
        else {
            return None;
        };
        let (record, own) = self.record().zip(self.claimant())?;
        if adopts.is_some() && adopts == own.offer() && (own.id != id || own.tenure != Tenure::Away)
        {
            let adopter = Claimant {
                tenure: Tenure::Away,
                hand_over: own.hand_over,
                ..claimant_of(applicant)
            };
            return Some(ClaimRecord {
                holder: Holder::Client(adopter),
                former: (own.id, own.epoch),
                ..record.clone()
            });
        } else if own.id != id {
            return None;
        }
        let mut amended = own.clone();
        if let Some((ticket, admission)) = offer
            && (admission.volume, admission.generation)
                == (self.volume, self.admission().generation)
            && admission.epoch <= own.epoch
            && own.offer().is_none()
        {
            (amended.hand_over, amended.tenure) = (Some(HandOver::Offered(ticket)), Tenure::Away);
        }
        if is_vacant {
            (amended.hand_over, amended.tenure) =
                (amended.offer().map(HandOver::Offered), Tenure::Transient);
        }
        let since = applicant.since.as_second() as u64;
        let holder =
            (amended != *own).then_some(Holder::Client(Claimant { epoch, since, ..amended }))?;
        Some(ClaimRecord { holder, ..record.clone() })
    }

    /// Checks an attempt against what else is known of its client.
    fn check_client(&self, applicant: &Applicant) -> Result<(), Fault> {
        let Client { id, epoch, .. } = applicant.client;
        if self.records.evictions.as_ref().map_err(refusals::unavailable)?.contains(&id) {
            return Err(refusals::evicted());
        }
        let own = || self.members.of_client(id).map(|(_, member)| member);
        // A client resumes only within one boot, so its generation tells it from a clone.
        if !applicant.is_resuming()
            && let Some(clone) = own().find(|member| {
                !member.is_fenced && member.applicant.host.boot != applicant.host.boot
            })
        {
            return Err(refusals::other_boot(Some(&clone.applicant)));
        }
        let present = self.claimant().map(|claimant| (claimant.id, claimant.epoch));
        // One that resumes is told that it has lost the volume, which is the more useful.
        let former = self.record().map(|record| record.former).filter(|_| !applicant.is_resuming());
        let recorded = present.into_iter().chain(former).filter(|known| known.0 == id);
        let mut used =
            recorded.map(|known| known.1).chain(own().map(|it| it.applicant.client.epoch));
        if used.any(|used| used >= epoch) { Err(refusals::superseded()) } else { Ok(()) }
    }

    fn check_resume(
        &self,
        applicant: &Applicant,
        admission: Admission,
        rival: Option<&Applicant>,
    ) -> Result<(), Fault> {
        let record = self.record().ok_or_else(refusals::cannot_tell_last_writer)?;
        let is_same_generation = record.generation == admission.generation;
        match (&record.holder, applicant.right) {
            _ if record.generation < admission.generation => Err(refusals::older_copy()),
            (Holder::Shared(_), Claim::Shared) if is_same_generation => Ok(()),
            (Holder::Client(own), Claim::Exclusive)
                if is_same_generation && own.id == applicant.client.id =>
            {
                if own.epoch < admission.epoch { Err(refusals::older_copy()) } else { Ok(()) }
            }
            _ if record.taken_over > admission.generation => Err(refusals::taken_over(rival)),
            _ => Err(refusals::other_writer(rival)),
        }
    }

    /// The record that admits a writer which has been checked.
    pub fn record_for(&self, applicant: &Applicant) -> ClaimRecord {
        let Applicant { right, since, .. } = applicant;
        let (shared, is_alone) = (self.shared_count(), self.members.writers().next().is_none());
        let continued = self.claimant().filter(|claimant| claimant.id == applicant.client.id);
        let holder = match right {
            // A host has no epochs, so the record counts its controllers.
            Claim::Exclusive if applicant.controller.is_some() => Holder::Client(Claimant {
                epoch: Epoch(continued.map_or(0, |own| own.epoch.0.wrapping_add(1))),
                ..claimant_of(applicant)
            }),
            Claim::Exclusive => Holder::Client(claimant_of(applicant)),
            // While one is connected, readers know of a writer, and another need not be recorded.
            _ => Holder::Shared(shared.map_or(0, |count| count.wrapping_add(is_alone.into()))),
        };
        match self.record() {
            // It resumes, or is one shared writer that joins others.
            Some(last)
                if applicant.is_resuming()
                    || (applicant.controller.is_some() && continued.is_some())
                    || (shared.is_some() && *right == Claim::Shared) =>
            {
                ClaimRecord { holder, ..last.clone() }
            }
            _ => {
                let next = self.next_generation(holder, *since);
                let taken_over =
                    if applicant.takes_over() { next.generation } else { next.taken_over };
                ClaimRecord { taken_over, ..next }
            }
        }
    }

    /// The record that passes the right to write to `holder`.
    pub fn next_generation(&self, holder: Holder, now: Timestamp) -> ClaimRecord {
        let Some(last) = self.record() else {
            // A record may have been lost, and none of its generations must ever return.
            let generation = Generation(now.as_microsecond().max(1) as u64);
            let (taken_over, former) = Default::default();
            return ClaimRecord { volume: self.volume, generation, taken_over, former, holder };
        };
        ClaimRecord {
            generation: Generation(last.generation.0.saturating_add(1)),
            former: last.claimant().map_or(last.former, |former| (former.id, former.epoch)),
            holder,
            ..*last
        }
    }

    /// What a connection is told when it is admitted.
    pub fn admission(&self) -> Admission {
        Admission {
            volume: self.volume,
            epoch: self.claimant().map_or(Epoch::default(), |claimant| claimant.epoch),
            generation: self.record().map_or(Generation::default(), |record| record.generation),
        }
    }

    /// The claim that keeps other writers out, if any does. Its client may be at another target.
    pub fn claim_summary(&self, is_used_elsewhere: bool) -> Option<ClaimSummary> {
        let is_connected = is_used_elsewhere || self.members.writers().next().is_some();
        self.records.claim_summary(is_connected, self.maybe_used_at())
    }
}

fn claimant_of(Applicant { client, tenant, host, since, controller, .. }: &Applicant) -> Claimant {
    Claimant {
        id: client.id,
        epoch: client.epoch,
        boot: host.boot,
        tenure: if host.keeps_id { Tenure::Connected } else { Tenure::Transient },
        since: since.as_second() as u64,
        tenant: tenant.clone(),
        host: host.name.as_str().into(),
        hand_over: match client.intent {
            Intent::Accept { ticket, is_booting: false } => ticket.map(HandOver::Accepted),
            _ => None,
        },
        is_nvme: controller.is_some(),
    }
}
