//! The control messages of a channel and of a link, in both directions.

#![no_main]

use zcstore_fuzz::round_trip;
use zcstore_protocol::Depth;
use zcstore_protocol::control::link::{self, ToRelay, ToTarget};
use zcstore_protocol::control::{Fault, Text, channel};
use zcstore_protocol::limits::{MAX_DEPTH, MAX_TEXT_BYTES};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match round_trip(bytes) {
        Some(channel::Call::Open { volume, .. }) => is_harmless(&volume),
        Some(channel::Call::OpenQueue { depth, .. }) => is_in_range(depth),
        _ => {}
    }
    if let Some(channel::Answer::Ended(fault)) = round_trip(bytes) {
        is_harmless(&fault.reason);
    }
    match round_trip(bytes) {
        Some(ToTarget::Call(_, link::Call::Open { tenant, volume, .. })) => {
            [tenant, volume].iter().for_each(is_harmless);
        }
        Some(ToTarget::Call(_, link::Call::OpenQueue { depth, .. })) => is_in_range(depth),
        _ => {}
    }
    if let Some(
        ToRelay::Refused(reason)
        | ToRelay::Dropped(Fault { reason, .. })
        | ToRelay::Answer(_, link::Answer::Failed(reason, _)),
    ) = round_trip(bytes)
    {
        is_harmless(&reason);
    }
});

fn is_harmless(text: &Text) {
    assert!(text.as_str().len() <= MAX_TEXT_BYTES);
    assert!(!text.to_string().contains(char::is_control));
}

fn is_in_range(depth: Depth) {
    assert!((1..=MAX_DEPTH.into()).contains(&depth.get()));
}
