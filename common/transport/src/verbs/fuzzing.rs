//! The fuzz targets' way to what this fabric decodes, as far as that needs no device.

use std::net::{Ipv4Addr, SocketAddr};

use serde::Serialize;
use serde::de::DeserializeOwned;
use zcstore_protocol::control::{decode, encode};
use zcstore_protocol::limits::MAX_TRANSFER;
use zcstore_protocol::{Reply, Request};
use zcstore_verbs::Mtu;
use zerocopy::IntoBytes;

use super::nic::PortOffer;
use super::path::{QueueAddress, RelayAddress};
use super::{pairing, parts};
use crate::{Backlog, Message, Route};

/// The bytes of the requests that an empty inbox takes from one SEND, unless it refuses it.
pub fn unpack_requests(send: &[u8], credits: usize, per_send: usize) -> Option<Vec<u8>> {
    unpack::<Request>(send, credits, per_send)
}

/// The same for replies.
pub fn unpack_replies(send: &[u8], credits: usize, per_send: usize) -> Option<Vec<u8>> {
    unpack::<Reply>(send, credits, per_send)
}

fn unpack<M: Message>(send: &[u8], credits: usize, per_send: usize) -> Option<Vec<u8>> {
    let (mut inbox, mut received) = (Backlog::new(credits), send.to_vec());
    inbox.unpack(received.as_mut_slice().into(), &mut vec![M::new_zeroed(); per_send]).ok()?;
    Some(inbox.as_bytes().into())
}

/// Decodes `blob` as each kind, and asserts that what is computed from an offer is sound.
pub fn check_blobs(blob: &[u8]) {
    round_trip::<QueueAddress>(blob);
    round_trip::<RelayAddress>(blob);
    let Some(PortOffer { mtu, max_message, candidates, .. }) = round_trip(blob) else { return };
    assert!(Mtu::from_bytes(mtu).is_none_or(|it| it.bytes() == mtu));
    if let Ok(count) = parts::longest_chain(max_message) {
        assert!(count as u64 * u64::from(max_message) >= MAX_TRANSFER.into());
    }

    let (ours, theirs) = candidates.split_at(candidates.len() / 2);
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    let choose = |a, b| pairing::choose(a, b, &Route::new(address, address));
    let pair = choose(ours, theirs);
    assert_eq!(pair.is_some(), choose(theirs, ours).is_some());
    assert!(pair.is_none_or(|[a, b]| ours.contains(&a) && theirs.contains(&b) && a.kind == b.kind));
    assert!(!pairing::list(theirs).contains(char::is_control));
}

fn round_trip<T: Serialize + DeserializeOwned>(blob: &[u8]) -> Option<T> {
    let value = decode(blob).ok()?;
    let again = encode(&value).expect("it is no longer than it was");
    assert_eq!(decode::<T>(&again).and_then(|it| encode(&it)), Ok(again));
    Some(value)
}
