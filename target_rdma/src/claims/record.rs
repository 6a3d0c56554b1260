//! How a volume's claim changes when a writer is admitted.

use zcstore_protocol::control::{Client, Epoch, Intent};
use zcstore_volume::{ClaimRecord, Holder, StoredClaim};

use super::request::Writer;

pub fn take_overs(record: StoredClaim) -> u64 {
    record.record().map_or(0, |it| it.take_overs)
}

/// The writer that a claim names.
pub fn writer_of(record: ClaimRecord) -> Writer {
    match record.holder {
        Holder::Shared => Writer::Shared,
        Holder::Client(id, _) => Writer::Exclusive(id),
    }
}

/// The claim once this writer has been admitted.
pub fn next_record(last: StoredClaim, writer: Writer, client: Option<Client>) -> ClaimRecord {
    let take_overs = match (client.map(|it| it.intent), writer) {
        (Some(Intent::TakeOver), Writer::Exclusive(_)) => take_overs(last).saturating_add(1),
        // A client remembers the count where a volume has lost it.
        (Some(Intent::Resume(admission)), _) if last == StoredClaim::None => admission.generation.0,
        _ => take_overs(last),
    };
    let holder = match (writer, client, last) {
        (Writer::Shared, ..) => Holder::Shared,
        (Writer::Exclusive(id), Some(client), _) => Holder::Client(id, client.epoch),
        (
            Writer::Exclusive(id),
            None,
            StoredClaim::Some(ClaimRecord { holder: Holder::Client(same, epoch), .. }),
        ) if same == id => Holder::Client(id, epoch),
        (Writer::Exclusive(id), None, _) => Holder::Client(id, Epoch::default()),
    };
    let replaced = last.record().and_then(|last| match writer_of(last) {
        was @ Writer::Exclusive(id) if take_overs > last.take_overs && was != writer => Some(id),
        _ => last.replaced,
    });
    ClaimRecord { holder, take_overs, replaced }
}
