//! What a control link's messages go through on their way to and from frames. It does no I/O.
//!
//! With a key, that is a Noise handshake and then its encryption. Each end learns that the other
//! holds the key, and a key that is stolen later opens no recorded link.

use snow::{Builder, HandshakeState, TransportState};
use zcstore_protocol::KeyName;
use zcstore_protocol::control::link::ToRelay;
use zcstore_protocol::control::{Preamble, Purpose, decode, frame};
use zcstore_protocol::limits::MAX_FRAME_BYTES;

use super::Key;
use crate::{Error, Result};

const PATTERN: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";

/// Starts a handshake's frames, and tells the target's from a refusal.
const HANDSHAKE: u8 = 0;

#[derive(Default)]
pub struct Cipher {
    state: State,
    key: Option<KeyName>,
}

#[derive(Default)]
enum State {
    #[default]
    Clear,
    /// Waiting for the peer's half of the handshake, with the messages that must wait too.
    Shaking(Box<HandshakeState>, Vec<Vec<u8>>),
    Sealed(Box<TransportState>),
}

impl Cipher {
    /// The relay's end, which puts its first bytes on `wire`.
    pub fn dial(key: Option<&Key>, wire: &mut Vec<u8>) -> Result<Self> {
        let preamble = Preamble { purpose: Purpose::Link, key: key.map(Key::name) }.encode();
        wire.extend(preamble);
        let Some(key) = key else { return Ok(Self::default()) };
        let mut noise =
            builder(key, &preamble).and_then(Builder::build_initiator).map_err(broken)?;
        send_handshake(&mut noise, wire)?;
        Ok(Self { state: State::Shaking(Box::new(noise), Vec::new()), key: Some(key.name()) })
    }

    /// The target's end, after a `preamble` that asks for the key `name`.
    pub fn accept(name: KeyName, keys: &[Key], preamble: &[u8]) -> Result<Self> {
        let Some(key) = keys.iter().find(|key| key.name() == name) else {
            return Err(Error::Denied(match keys {
                [] => format!(
                    "has {name}, and the target has none; give the target that key too, as a tenant's psk_file or as --psk-file"
                ),
                _ => format!(
                    "has {name}, and the target another; give it its tenant's own key if there is one, or else the target's --psk-file"
                ),
            }));
        };
        let noise = builder(key, preamble).and_then(Builder::build_responder).map_err(broken)?;
        Ok(Self { state: State::Shaking(Box::new(noise), Vec::new()), key: Some(name) })
    }

    /// The key that the handshake is for.
    pub fn named_key(&self) -> Option<KeyName> {
        self.key
    }

    /// The key that every message from the peer proves it to hold.
    pub fn key(&self) -> Option<KeyName> {
        self.key.filter(|_| matches!(self.state, State::Sealed(_)))
    }

    /// Puts a message on `wire`, or keeps it until the handshake is done.
    pub fn send(&mut self, message: &[u8], wire: &mut Vec<u8>) -> Result<()> {
        match &mut self.state {
            State::Shaking(noise, held) if noise.is_initiator() => {
                held.push(message.into());
                Ok(())
            }
            // Before its handshake, all that a target has to say is a refusal.
            State::Clear | State::Shaking(..) => frame(message, wire).map_err(Error::local),
            State::Sealed(noise) => {
                let mut sealed = [0; MAX_FRAME_BYTES];
                let length = noise.write_message(message, &mut sealed).map_err(broken)?;
                frame(&sealed[..length], wire).map_err(Error::local)
            }
        }
    }

    /// The message in a frame; `None` if it belonged to the handshake.
    pub fn receive(&mut self, frame: Vec<u8>, wire: &mut Vec<u8>) -> Result<Option<Vec<u8>>> {
        let mut opened = [0; MAX_FRAME_BYTES];
        match &mut self.state {
            State::Clear => Ok(Some(frame)),
            State::Sealed(noise) => match noise.read_message(&frame, &mut opened) {
                Ok(length) => Ok(Some(opened[..length].into())),
                Err(_) => Err(Error::peer("sent a message that was changed on its way")),
            },
            State::Shaking(noise, _) => match frame.split_first() {
                Some((&HANDSHAKE, half)) if noise.read_message(half, &mut opened).is_ok() => {
                    if !noise.is_initiator() {
                        send_handshake(noise, wire)?;
                    }
                    self.seal(wire).map(|()| None)
                }
                // Nothing vouches for it, but whoever could forge it could also cut the link.
                _ if noise.is_initiator()
                    && matches!(decode(&frame), Ok(ToRelay::Refused(_) | ToRelay::Dropped(_))) =>
                {
                    Ok(Some(frame))
                }
                _ => Err(Error::Denied(
                    "did not prove that it holds the key; give both ends the same key, as a tenant's own or as --psk-file"
                        .into(),
                )),
            },
        }
    }

    fn seal(&mut self, wire: &mut Vec<u8>) -> Result<()> {
        let State::Shaking(noise, held) = std::mem::take(&mut self.state) else {
            unreachable!("only a handshake ends in sealing");
        };
        let noise = noise.into_transport_mode().expect("both halves have been through it");
        self.state = State::Sealed(Box::new(noise));
        held.iter().try_for_each(|message| self.send(message, wire))
    }
}

fn builder<'a>(key: &'a Key, preamble: &'a [u8]) -> std::result::Result<Builder<'a>, snow::Error> {
    Builder::new(PATTERN.parse()?).prologue(preamble)?.psk(0, &key.secret)
}

/// Sends our half of the handshake.
fn send_handshake(noise: &mut HandshakeState, wire: &mut Vec<u8>) -> Result<()> {
    let mut half = [HANDSHAKE; 128];
    let length = noise.write_message(&[], &mut half[1..]).map_err(broken)?;
    frame(&half[..=length], wire).map_err(Error::local)
}

fn broken(error: snow::Error) -> Error {
    Error::local(format_args!("cannot encrypt its link: {error}"))
}

#[cfg(test)]
mod tests {
    use zcstore_protocol::control::{Deframer, Text, encode};
    use zcstore_protocol::limits::MAX_CONTROL_BYTES;

    use super::*;

    /// What `end` makes of `wire`, and what it sends back.
    fn deliver(wire: &[u8], end: &mut Cipher) -> Result<(Vec<Vec<u8>>, Vec<u8>)> {
        let (mut deframer, mut messages, mut back) = (Deframer::default(), Vec::new(), Vec::new());
        deframer.push(wire);
        while let Some(frame) = deframer.pop()? {
            messages.extend(end.receive(frame, &mut back)?);
        }
        Ok((messages, back))
    }

    /// A relay that has `message` to send, and its first bytes.
    fn dial(key: &Key, message: &[u8]) -> (Cipher, Vec<u8>) {
        let mut wire = Vec::new();
        let mut relay = Cipher::dial(Some(key), &mut wire).unwrap();
        relay.send(message, &mut wire).unwrap();
        (relay, wire)
    }

    fn accept(key: &Key, opening: &[u8]) -> Result<(Cipher, Vec<u8>)> {
        let (preamble, half) = opening.split_at(Preamble::BYTES);
        let mut target = Cipher::accept(key.name(), std::slice::from_ref(key), preamble)?;
        let (_, answer) = deliver(half, &mut target)?;
        Ok((target, answer))
    }

    #[test]
    fn the_longest_message_arrives_once_and_unread() {
        let (key, message) = (Key::generate().unwrap(), vec![7; MAX_CONTROL_BYTES]);
        let (mut relay, opening) = dial(&key, &message);
        let (mut target, answer) = accept(&key, &opening).unwrap();
        let (_, sealed) = deliver(&answer, &mut relay).unwrap();
        assert!(![opening, sealed.clone()].concat().windows(8).any(|bytes| bytes == [7; 8]));
        assert_eq!(deliver(&sealed, &mut target).unwrap().0, [message]);
        assert_eq!([relay.key(), target.key()], [Some(key.name()); 2]);
        assert!(deliver(&sealed, &mut target).is_err());
    }

    #[test]
    fn a_recorded_link_cannot_be_played_again() {
        let key = Key::generate().unwrap();
        let (mut relay, opening) = dial(&key, b"hello");
        let (_, answer) = accept(&key, &opening).unwrap();
        let (_, sealed) = deliver(&answer, &mut relay).unwrap();
        assert!(deliver(&sealed, &mut accept(&key, &opening).unwrap().0).is_err());
        assert!(deliver(&answer, &mut dial(&key, b"hello").0).is_err());
    }

    #[test]
    fn no_byte_of_the_opening_can_be_changed_and_a_name_is_no_key() {
        let key = Key::generate().unwrap();
        let (_, opening) = dial(&key, b"hello");
        for index in 0..opening.len() {
            let mut changed = opening.clone();
            changed[index] ^= 1;
            assert!(!accept(&key, &changed).is_ok_and(|(it, _)| it.key().is_some()), "{index}");
        }
        let mut impostor = key.clone();
        impostor.secret[0] ^= 1;
        assert!(accept(&key, &dial(&impostor, b"hello").1).is_err());
    }

    #[test]
    fn a_relay_with_a_key_takes_nothing_in_clear_but_a_refusal() {
        let key = Key::generate().unwrap();
        for (message, is_taken) in
            [(ToRelay::Refused(Text::of("no")), true), (ToRelay::Leaving, false)]
        {
            let mut wire = Vec::new();
            frame(&encode(&message).unwrap(), &mut wire).unwrap();
            assert_eq!(deliver(&wire, &mut dial(&key, b"hello").0).is_ok(), is_taken);
        }
    }
}
