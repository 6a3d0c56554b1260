//! The messages that `verbs` and `doca` pack into one SEND, and the blobs of `verbs`.

#![no_main]

use zcstore_protocol::{Reply, Request};
use zcstore_transport::verbs::fuzzing::{check_blobs, unpack_replies, unpack_requests};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check_blobs(bytes);

    let [credits, per_send, send @ ..] = bytes else { return };
    let (credits, per_send) = (usize::from(*credits), usize::from(*per_send));
    let expected = |message_bytes: usize| {
        let is_allowed = (1..=credits.min(per_send)).contains(&(send.len() / message_bytes));
        (is_allowed && send.len().is_multiple_of(message_bytes)).then(|| send.to_vec())
    };
    assert_eq!(unpack_requests(send, credits, per_send), expected(size_of::<Request>()));
    assert_eq!(unpack_replies(send, credits, per_send), expected(size_of::<Reply>()));
});
