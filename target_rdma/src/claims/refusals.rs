//! When a client may not have a volume, and what it is told.

use std::fmt::Display;

use zcstore_protocol::control::{Admission, Cause, Client, Epoch, Fault, Intent, Role, VolumeId};
use zcstore_volume::{ClaimRecord, Holder, StoredClaim};

use super::applicant::{Applicant, Writer};

/// Checks an applicant against its own past. `newest_own` is the highest epoch among its other
/// connections, and `rival` is a present writer that it conflicts with.
pub fn check(
    applicant: &Applicant,
    volume: VolumeId,
    record: StoredClaim,
    newest_own: Option<Epoch>,
    rival: Option<&Applicant>,
) -> Result<(), Fault> {
    let holder = if let StoredClaim::Some(record) = record { Some(record.holder) } else { None };
    if let Some(Holder::Evicted(id, _)) = holder
        && applicant.writer == Some(Writer::Exclusive(id))
    {
        return Err(refusal(Cause::Evicted, "has evicted this client from the volume"));
    }
    let Some(Client { id, epoch, intent }) = applicant.client else { return Ok(()) };
    if matches!(applicant.writer, Some(Writer::Exclusive(claim)) if claim != id) {
        return Err(refusal(Cause::Invalid, "lets a client claim a volume only by its own id"));
    }
    let stored_own = match holder {
        Some(Holder::Client(holder, epoch)) if holder == id => Some(epoch),
        _ => None,
    };
    if newest_own.max(stored_own) >= Some(epoch) {
        return Err(superseded());
    }
    let Intent::Resume(admission) = intent else { return Ok(()) };
    match (applicant.writer, record) {
        _ if admission.volume != volume => Err(refusal(
            Cause::OtherVolume,
            "now serves another volume under this name, or one that has started empty",
        )),
        (None, _) | (_, StoredClaim::None) => Ok(()),
        (_, StoredClaim::Unreadable) => Err(refusal(
            Cause::OtherWriter,
            "cannot read the volume's last claim, so another writer may have had it",
        )),
        (Some(writer), StoredClaim::Some(record)) => {
            check_resume(writer, admission, record, stored_own, rival)
        }
    }
}

fn check_resume(
    writer: Writer,
    admission: Admission,
    record: ClaimRecord,
    stored_own: Option<Epoch>,
    rival: Option<&Applicant>,
) -> Result<(), Fault> {
    match (writer, stored_own) {
        (Writer::Exclusive(_), Some(epoch)) if epoch >= admission.epoch => Ok(()),
        (Writer::Exclusive(_), Some(_)) => Err(refusal(
            Cause::OtherVolume,
            "has an older claim than this client was given: another volume, or an older copy, has been put in place",
        )),
        _ if record.take_overs > admission.take_overs => Err(taken_over(rival)),
        // Whoever shares a volume expects other writers.
        (Writer::Shared, _) => Ok(()),
        (Writer::Exclusive(_), None) => Err(refusal(
            Cause::OtherWriter,
            format_args!(
                "has given the volume to another writer since this client had it{}",
                naming(rival)
            ),
        )),
    }
}

pub fn superseded() -> Fault {
    refusal(Cause::Superseded, "has a newer connection of the same client")
}

pub fn taken_over(by: Option<&Applicant>) -> Fault {
    refusal(
        Cause::TakenOver,
        format_args!("has let another writer take the volume over{}", naming(by)),
    )
}

pub fn claimed(holder: &Applicant) -> Fault {
    let who = &holder.description;
    let reason = match holder.writer {
        Some(Writer::Exclusive(_)) => format!(
            "refuses a second writer: the volume is claimed by {who}; stop that, start both with \
             --shared, only read, or fence it with --take-over"
        ),
        _ => format!(
            "cannot let the volume be claimed while another writer has it open: {who}; stop that, \
             use --shared, or fence it with --take-over"
        ),
    };
    refusal(Cause::Claimed, reason)
}

fn naming(writer: Option<&Applicant>) -> String {
    writer.map(|it| format!(": {}", it.description)).unwrap_or_default()
}

fn refusal(cause: Cause, reason: impl Display) -> Fault {
    Fault::new(Role::Target, cause, reason)
}
