//! What a stopped queue leaves in the guest's memory, which is all that migrates.
//!
//! The used ring's next entries mean nothing to the guest until they are published. Each of them takes
//! one unanswered request and a random number. So two guests that merely stopped at the same
//! addresses and positions, such as two boots of one machine, never have the same ticket.

use std::num::Wrapping;

use zcstore_os::host;

use super::chain::Head;
use super::vring::{RingIndex, UsedEntry, Vring};

/// The upper half of such an entry's id, which no head reaches. Its low byte is the format's version.
const MARK: u32 = 0x7A01_0000;

/// Stands in the only entry of a queue whose requests have all been answered.
const NO_HEAD: Head = Head(u16::MAX);

fn head_in(UsedEntry { id, .. }: UsedEntry) -> Option<Head> {
    (id & !u32::from(u16::MAX) == MARK).then_some(Head(id as u16))
}

fn entries(vring: &Vring) -> impl Iterator<Item = UsedEntry> {
    let next = vring.used_index();
    (0..vring.size()).map(move |ahead| vring.used_entry(next + Wrapping(ahead)))
}

pub fn exists(vring: &Vring) -> bool {
    entries(vring).next().and_then(head_in).is_some()
}

/// One that already says the same stays, since an offer may rest on it.
pub fn leave(vring: &Vring, unanswered: &[Head]) -> std::io::Result<()> {
    let heads = match unanswered {
        [] if !exists(vring) && !is_next_entry_free(vring) => return Ok(()),
        [] => &[NO_HEAD],
        // The ring has room for the answer to each.
        heads => heads,
    };
    if entries(vring).zip(heads).any(|(entry, &head)| head_in(entry) != Some(head)) {
        let (next, length) = (vring.used_index(), u32::from_ne_bytes(host::random()?));
        for (ahead, head) in (0..).zip(heads) {
            vring.put_used(
                next + Wrapping(ahead),
                UsedEntry { id: MARK | u32::from(head.0), length },
            );
        }
    }
    Ok(())
}

/// It holds the oldest answer. The guest has read that if it has used any head twice since.
fn is_next_entry_free(vring: &Vring) -> bool {
    let mut ids = Vec::from_iter(entries(vring).map(|entry| entry.id));
    ids.sort_unstable();
    ids.windows(2).any(|pair| pair[0] == pair[1])
}

/// The requests before `base` that were left unanswered, unless the bookmark lacks some.
pub fn unanswered(vring: &Vring, base: RingIndex) -> Option<Vec<Head>> {
    let count = usize::from((base - vring.used_index()).0);
    let heads = entries(vring).take(count).map_while(head_in);
    let heads = Vec::from_iter(heads.filter(|head| head.0 < vring.size()));
    (heads.len() == count).then_some(heads)
}

/// A queue's share of the ticket. Saved guests have to give the same in every later release.
pub fn digest(queue: u16, vring: &Vring, base: RingIndex) -> u64 {
    let [descriptors, available, used] = vring.guest_addresses().map(|address| address.0);
    let mut text =
        format!("{queue} {descriptors} {available} {used} {base} {}", vring.used_index());
    text.extend(entries(vring).map(|UsedEntry { id, length }| format!(" {id}:{length}")));
    u128::from_le_bytes(host::digest(&text)) as u64
}
