//! The key file, and a link with a key whose bytes are changed on their way.

#![no_main]

use std::sync::LazyLock;

use zcstore_cli::read_key;
use zcstore_fuzz::file_of;
use zcstore_protocol::limits::MAX_CONTROL_BYTES;
use zcstore_transport::link::Key;
use zcstore_transport::link::fuzzing::converse;

static KEY: LazyLock<Key> =
    LazyLock::new(|| format!("{}{}", Key::PREFIX, "5a".repeat(32)).parse().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match bytes {
        [b'!', flight, at, removed, inserted @ ..] => link(*flight, *at, *removed, inserted),
        text => key_file(text),
    }
});

fn key_file(bytes: &[u8]) {
    let Ok(key) = read_key(file_of(bytes).path()) else { return };
    let text = key.file_text();
    assert_eq!(text.parse::<Key>().unwrap().file_text(), text);
    // Its digits are in the file, in whichever encoding that has.
    let ascii = bytes.iter().filter(|&&byte| byte != 0).map(|&byte| char::from(byte));
    assert!(ascii.collect::<String>().to_lowercase().contains(text.lines().last().unwrap()));
}

/// Splices `inserted` into one flight, or into none. Either end takes the message as it was sent
/// and once, or takes nothing.
fn link(flight: u8, at: u8, removed: u8, inserted: &[u8]) {
    let message = &inserted[..inserted.len().min(MAX_CONTROL_BYTES)];
    let (mut flights, mut is_intact) = (0.., true);
    let conversation = converse(&KEY, message, |wire| {
        if flights.next() == Some(flight % 5) {
            let start = usize::from(at).min(wire.len());
            let end = (start + usize::from(removed)).min(wire.len());
            is_intact = wire[start..end] == *inserted;
            wire.splice(start..end, inserted.iter().copied());
        }
    });
    for taken in [conversation.at_target, conversation.at_relay] {
        assert!(taken == [message] || (taken.is_empty() && !is_intact));
    }
}
