//! When a client may not have a volume, and what it is told.

use std::fmt::Display;

use zcstore_protocol::control::{Admission, Cause, Client, Epoch, Fault, Intent, Role, VolumeId};
use zcstore_volume::{ClaimRecord, Holder, StoredClaim};

use super::request::{ClaimRequest, Writer};

/// Checks a request against its own past. `newest_own` is the highest epoch among its other
/// connections, and `conflict` is a present writer that it conflicts with.
pub fn check(
    request: &ClaimRequest,
    volume: VolumeId,
    record: StoredClaim,
    newest_own: Option<Epoch>,
    conflict: Option<&ClaimRequest>,
) -> Result<(), Fault> {
    let holder = record.record().map(|it| it.holder);
    if let Some(id) = record.record().and_then(|it| it.replaced)
        && request.writer == Some(Writer::Exclusive(id))
    {
        return Err(taken_over(conflict));
    }
    let Some(Client { id, epoch, intent }) = request.client else { return Ok(()) };
    if matches!(request.writer, Some(Writer::Exclusive(claim)) if claim != id) {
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
    match (request.writer, record) {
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
            check_resume(writer, admission, record, stored_own, conflict)
        }
    }
}

fn check_resume(
    writer: Writer,
    admission: Admission,
    record: ClaimRecord,
    stored_own: Option<Epoch>,
    conflict: Option<&ClaimRequest>,
) -> Result<(), Fault> {
    match (writer, stored_own) {
        (Writer::Exclusive(_), Some(epoch)) if epoch >= admission.epoch => Ok(()),
        (Writer::Exclusive(_), Some(_)) => Err(refusal(
            Cause::OtherVolume,
            "has an older claim than this client was given: another volume, or an older copy, has been put in place",
        )),
        _ if record.take_overs > admission.generation.0 => Err(taken_over(conflict)),
        // Whoever shares a volume expects other writers.
        (Writer::Shared, _) => Ok(()),
        (Writer::Exclusive(_), None) => Err(refusal(
            Cause::OtherWriter,
            format_args!(
                "has given the volume to another writer since this client had it{}",
                naming(conflict)
            ),
        )),
    }
}

pub fn evicted() -> Fault {
    refusal(Cause::Evicted, "has evicted this client from the volume")
}

pub fn superseded() -> Fault {
    refusal(Cause::Superseded, "has a newer connection of the same client")
}

pub fn taken_over(by: Option<&ClaimRequest>) -> Fault {
    refusal(
        Cause::TakenOver,
        format_args!("has let another writer take the volume over{}", naming(by)),
    )
}

pub fn claimed(holder: &ClaimRequest) -> Fault {
    let who = &holder.description;
    let reason = match holder.writer {
        Some(Writer::Exclusive(_)) => format!(
            "refuses a second writer: the volume is claimed by {who}; stop that, start both \
             exports with --shared, only read, or fence it with --take-over"
        ),
        _ => format!(
            "cannot let the volume be claimed while another writer has it open: {who}; stop that, \
             use --shared, or fence it with --take-over"
        ),
    };
    refusal(Cause::Claimed, reason)
}

pub fn too_many_connections(most: usize) -> Fault {
    refusal(Cause::Shortage, format_args!("allows a claim {most} connections; close one of them"))
}

fn naming(writer: Option<&ClaimRequest>) -> String {
    writer.map(|it| format!(": {}", it.description)).unwrap_or_default()
}

fn refusal(cause: Cause, reason: impl Display) -> Fault {
    Fault::new(Role::Target, cause, reason)
}
