//! DH-HMAC-CHAP, with which each queue's host proves its key, and may have the target prove one.
//!
//! The target picks the group `null`. A Diffie-Hellman exchange would only keep an eavesdropper from
//! guessing at a weak key, and `nvme gen-dhchap-key` makes none.

use zcstore_os::host;
use zcstore_transport::{Error, Result};

use super::Host;
use super::key::{Hash, Key, SEED};
use crate::capsule::{Capsule, Response};
use crate::command::{AUTHENTICATION_RECEIVE, AUTHENTICATION_SEND, Page};
use crate::connect::Connect;
use crate::exchange::Exchange;
use crate::nqn::Nqn;
use crate::status::Status;
use crate::wire::SCRATCH_BYTES;

/// The upper three bytes of dword 10 in both commands.
const PROTOCOL: u32 = 0xE9_01_01;

/// The first two bytes of each message.
const NEGOTIATE: [u8; 2] = [0, 0];
const CHALLENGE: [u8; 2] = [1, 1];
const REPLY: [u8; 2] = [1, 2];
const SUCCESS_1: [u8; 2] = [1, 3];
const SUCCESS_2: [u8; 2] = [1, 4];
const FAILURE_2: [u8; 2] = [0, 0xF0];
const FAILURE_1: [u8; 2] = [0, 0xF1];

const HEADER_BYTES: usize = 16;
const DHCHAP: u8 = 1;
const NULL_GROUP: u8 = 0;

/// Why a host has failed, as it is told and as the log says.
#[derive(Clone, Copy)]
struct Failure(u8, &'static str);

const WRONG_KEY: Failure = Failure(1, "has another DH-HMAC-CHAP key than its [[nvme_host]]");
const NO_CONTROLLER_KEY: Failure =
    Failure(1, "wants the target to prove a key; give its [[nvme_host]] a dhchap_ctrl_key_file");
const UNUSABLE: Failure = Failure(
    5,
    "does not offer DH-HMAC-CHAP with SHA-2 and the group `null`, or asks for secure concatenation",
);
const MALFORMED: Failure = Failure(6, "sent a malformed DH-HMAC-CHAP message");
const OUT_OF_TURN: Failure = Failure(7, "sent a DH-HMAC-CHAP message out of turn");

enum State {
    Idle,
    /// The host has yet to fetch this message, and the other state follows.
    Holding(Vec<u8>, Box<State>),
    Challenged {
        hash: Hash,
        challenge: Vec<u8>,
        sequence: [u8; 4],
    },
    /// The host has yet to accept the target's proof.
    Proving,
    Passed,
    Failed(Failure),
}

/// One queue's authentication.
pub struct Chap {
    host: Nqn,
    subsystem: Nqn,
    key: Key,
    controller_key: Option<Key>,
    transaction: [u8; 2],
    state: State,
}

impl Chap {
    /// Unless the host needs none.
    pub fn new(connect: &Connect, host: &Host) -> Option<Self> {
        Some(Self {
            key: host.dhchap_key.clone()?,
            controller_key: host.dhchap_controller_key.clone(),
            host: connect.host.clone(),
            subsystem: connect.subsystem.clone(),
            transaction: [0; 2],
            state: State::Idle,
        })
    }

    /// Whether the host has proved its key.
    pub fn has_passed(&self) -> bool {
        matches!(self.state, State::Passed)
    }

    /// Answers any command. It fails once the host has, and has been given the answer that says so.
    pub fn answer(&mut self, capsule: Capsule, exchange: &mut Exchange) -> Result<()> {
        let command = capsule.command;
        let (bytes, is_ours) = (command.dword(11), command.dword(10) >> 8 == PROTOCOL);
        let response =
            match (command.fabrics_type(), std::mem::replace(&mut self.state, State::Idle)) {
                (Some(AUTHENTICATION_SEND), state) if is_ours => {
                    self.state = self.take(state, &capsule.data)?.unwrap_or_else(|failure| {
                        let mut message = self.message(FAILURE_1, 8);
                        message.set(6, [1, failure.0]);
                        State::Holding(message.0, State::Failed(failure).into())
                    });
                    Response::result(0)
                }
                (Some(AUTHENTICATION_RECEIVE), State::Holding(mut message, next))
                    if is_ours
                        && (message.len()..=SCRATCH_BYTES as usize).contains(&(bytes as usize)) =>
                {
                    message.resize(bytes as usize, 0);
                    self.state = *next;
                    Response::data(message)
                }
                _ => {
                    self.state = State::Failed(Failure(
                        1,
                        "did not authenticate; give it its DH-HMAC-CHAP key",
                    ));
                    Status::AUTHENTICATION_REQUIRED.into()
                }
            };
        exchange.respond(capsule, response);
        match self.state {
            State::Failed(Failure(_, why)) => Err(Error::Denied(why.into())),
            _ => Ok(()),
        }
    }

    /// The state after one of the host's messages.
    fn take(
        &mut self,
        state: State,
        message: &[u8],
    ) -> Result<std::result::Result<State, Failure>> {
        let Some((&[a, b, _, _, c, d], _)) = message.split_first_chunk() else {
            return Ok(Err(MALFORMED));
        };
        Ok(match ([a, b], state) {
            (NEGOTIATE, State::Idle | State::Passed) => {
                self.transaction = [c, d];
                let (random, sequence) = (host::random::<64>()?, host::random::<4>()?);
                self.choose_hash(message).map(|hash| self.challenge(hash, &random, sequence))
            }
            _ if [c, d] != self.transaction => Err(MALFORMED),
            (REPLY, State::Challenged { hash, challenge, sequence }) => {
                self.check_reply(message, hash, &challenge, sequence)
            }
            (SUCCESS_2, State::Proving) => Ok(State::Passed),
            (FAILURE_2, _) => {
                Ok(State::Failed(Failure(1, "does not accept the target's DH-HMAC-CHAP key")))
            }
            _ => Err(OUT_OF_TURN),
        })
    }

    fn choose_hash(&self, message: &[u8]) -> std::result::Result<Hash, Failure> {
        let (header, rest) = message.split_first_chunk::<8>().ok_or(MALFORMED)?;
        let mut protocols = rest.as_chunks::<64>().0.iter().take(header[7].into());
        let offer = protocols.find(|protocol| protocol[0] == DHCHAP).ok_or(UNUSABLE)?;
        let list =
            |start: usize, count: u8| offer[start..][..30].iter().copied().take(count.into());
        let hashes = Vec::from_iter(list(4, offer[2]).filter_map(Hash::from_number));
        let hash = self.key.hash.filter(|hash| hashes.contains(hash)).or(hashes.first().copied());
        hash.filter(|_| header[6] == 0 && list(34, offer[3]).any(|group| group == NULL_GROUP))
            .ok_or(UNUSABLE)
    }

    fn challenge(&self, hash: Hash, random: &[u8; 64], mut sequence: [u8; 4]) -> State {
        // A sequence number is never zero.
        sequence[0] |= 1;
        let challenge = random[..hash.bytes()].to_vec();
        let mut message = self.message(CHALLENGE, HEADER_BYTES + hash.bytes());
        message.set(6, [hash.bytes() as u8, 0, hash as u8, NULL_GROUP]).set(12, sequence);
        message.set(HEADER_BYTES, &challenge);
        State::Holding(message.0, State::Challenged { hash, challenge, sequence }.into())
    }

    fn check_reply(
        &self,
        message: &[u8],
        hash: Hash,
        challenge: &[u8],
        sequence: [u8; 4],
    ) -> std::result::Result<State, Failure> {
        let (header, values) = message.split_first_chunk::<HEADER_BYTES>().ok_or(MALFORMED)?;
        let values =
            values.get(..2 * hash.bytes()).filter(|_| usize::from(header[6]) == hash.bytes());
        let (response, own_challenge) = values.ok_or(MALFORMED)?.split_at(hash.bytes());
        let (host, subsystem) = (&self.host, &self.subsystem);
        let signed = self.transcript(challenge, &sequence, "HostHost", [host, subsystem]);
        if !hash.verify(&bound(&self.key, host), &[&signed], response) {
            return Err(WRONG_KEY);
        }
        let mut success = self.message(SUCCESS_1, HEADER_BYTES + hash.bytes());
        success.set(6, [hash.bytes() as u8]);
        if header[8] == 0 {
            success.0.truncate(HEADER_BYTES);
            return Ok(State::Holding(success.0, State::Passed.into()));
        }
        let key = bound(self.controller_key.as_ref().ok_or(NO_CONTROLLER_KEY)?, subsystem);
        let signed = self.transcript(own_challenge, &header[12..], "Controller", [subsystem, host]);
        success.set(8, [1]).set(HEADER_BYTES, hash.sign(&key, &[&signed]));
        Ok(State::Holding(success.0, State::Proving.into()))
    }

    fn transcript(
        &self,
        challenge: &[u8],
        sequence: &[u8],
        role: &str,
        [own, other]: [&Nqn; 2],
    ) -> Vec<u8> {
        let names = format!("\0{role}{own}\0{other}");
        [challenge, sequence, &self.transaction, names.as_bytes()].concat()
    }

    fn message(&self, kind: [u8; 2], bytes: usize) -> Page {
        let mut message = Page::new(bytes);
        message.set(0, kind).set(4, self.transaction);
        message
    }
}

/// A key as it is used by whoever has this name.
fn bound(key: &Key, name: &Nqn) -> Vec<u8> {
    let bind = |hash: Hash| hash.sign(&key.secret, &[name.as_str().as_bytes(), SEED.as_bytes()]);
    key.hash.map_or_else(|| key.secret.clone(), bind)
}
