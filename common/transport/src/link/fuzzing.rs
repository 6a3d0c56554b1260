//! The fuzz targets' way to a link's handshake and its sealed frames.

use zcstore_protocol::control::link::ToRelay;
use zcstore_protocol::control::{Deframer, Preamble, decode};

use super::Key;
use super::cipher::Cipher;
use crate::Result;

/// How far a link got.
#[derive(Debug, Default, PartialEq)]
pub struct Conversation {
    /// The messages that the target took.
    pub at_target: Vec<Vec<u8>>,
    /// Those that the relay took, but for refusals, which need no key.
    pub at_relay: Vec<Vec<u8>>,
}

/// Has a relay send `message` and its target send it back. `meddle` may change each of the four
/// flights on the way: two of the handshake, and two with the message.
pub fn converse(key: &Key, message: &[u8], mut meddle: impl FnMut(&mut Vec<u8>)) -> Conversation {
    let mut conversation = Conversation::default();
    let Conversation { at_target, at_relay } = &mut conversation;
    let mut run = || -> Result<()> {
        let mut wire = Vec::new();
        let mut relay = Cipher::dial(Some(key), &mut wire)?;
        relay.send(message, &mut wire)?;
        meddle(&mut wire);
        // A link without a key is for the target's own rules to admit.
        let Some(name) = Preamble::decode(&wire)?.and_then(|it| it.key) else { return Ok(()) };
        let (preamble, half) = wire.split_at(Preamble::BYTES);
        let mut target = Cipher::accept(name, std::slice::from_ref(key), preamble)?;

        let mut wire = deliver(half, &mut target, at_target)?;
        meddle(&mut wire);
        wire = deliver(&wire, &mut relay, at_relay)?;
        meddle(&mut wire);
        wire = deliver(&wire, &mut target, at_target)?;
        at_target.iter().try_for_each(|message| target.send(message, &mut wire))?;
        meddle(&mut wire);
        deliver(&wire, &mut relay, at_relay).map(drop)
    };
    // An error only ends it.
    let _ = run();
    conversation
}

/// Returns what `end` sends back.
fn deliver(wire: &[u8], end: &mut Cipher, taken: &mut Vec<Vec<u8>>) -> Result<Vec<u8>> {
    let (mut deframer, mut back) = (Deframer::default(), Vec::new());
    deframer.push(wire);
    while let Some(frame) = deframer.pop()? {
        let is_refusal = matches!(decode(&frame), Ok(ToRelay::Refused(_) | ToRelay::Dropped(_)));
        match end.receive(frame, &mut back)? {
            Some(_) if is_refusal && end.key().is_none() => {}
            message => taken.extend(message),
        }
    }
    Ok(back)
}
