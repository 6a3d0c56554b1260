//! One controller of a host: it connects, keeps alive, and gives up on any silence.

use std::collections::BTreeMap;
use std::time::Duration;

use zcstore_harness::nvme::{Command, Digests, Outcome, Pdu};

use super::network::{self, Bytes};
use crate::timeline::{Time, ms, now};
use crate::{CONTROL_TIMEOUT, IO_TIMEOUT};

const SUBSYSTEM: &str = "nqn.2027-01.zcstore:0:00000000000000000000000000000000";
const KEEP_ALIVE_MS: u32 = 1000;
const CLEAR: Digests = Digests(false);

/// The path is of no more use.
pub struct Broken;

struct Queue {
    socket: Bytes,
    received: Vec<u8>,
    /// By id: when each command has to have ended, and its data.
    pending: BTreeMap<u16, (Time, Vec<u8>)>,
}

impl Queue {
    fn dial(place: (usize, usize)) -> Result<Self, Broken> {
        let mut socket = network::dial(place).ok_or(Broken)?;
        socket.send(CLEAR.greeting());
        Ok(Self { socket, received: Vec::new(), pending: BTreeMap::new() })
    }

    fn submit(&mut self, command: &Command, id: u16, timeout: Duration) {
        let has_data = command.entry[0] == 0x7F || fastrand::bool();
        self.socket.send(CLEAR.capsule(command, id, has_data));
        assert!(self.pending.insert(id, (now() + timeout, command.data.clone())).is_none());
    }

    fn finish(&mut self) -> Result<Option<Outcome>, Broken> {
        loop {
            let outcome = match CLEAR.take(&mut self.received) {
                None => {
                    let Some(bytes) = self.socket.receive().map_err(|_| Broken)? else { break };
                    self.received.extend(bytes);
                    continue;
                }
                Some(Pdu::Greeting) => continue,
                Some(Pdu::ReadyToTransfer { id, tag, .. }) => {
                    self.socket.send(CLEAR.data(id, tag, 0, &self.pending[&id].1));
                    continue;
                }
                Some(Pdu::Data { id, data, is_success }) => {
                    self.pending.get_mut(&id).unwrap().1 = data;
                    if !is_success {
                        continue;
                    }
                    Outcome { id, ..Outcome::default() }
                }
                Some(Pdu::Response { id, status, may_retry, result, .. }) => {
                    Outcome { id, status, may_retry, result, data: Vec::new() }
                }
                Some(Pdu::Termination(why)) => panic!("the target has found fault {why} in a PDU"),
            };
            return Ok(Some(Outcome {
                data: self.pending.remove(&outcome.id).unwrap().1,
                ..outcome
            }));
        }
        if self.pending.values().any(|(deadline, _)| now() > *deadline) {
            Err(Broken)
        } else {
            Ok(None)
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Connecting,
    Enabling(u16),
    Joining,
    Live,
    ShuttingDown,
    Closed,
}

pub struct Path {
    pub stage: Stage,
    pub since: Time,
    nqn: String,
    place: (usize, usize),
    admin: Queue,
    io: Option<Queue>,
    next_keep_alive: Time,
}

/// What has come of a poll.
pub enum News {
    Completed(Outcome),
    /// For good, unless an operator acts.
    Refused,
}

impl Path {
    pub fn connect(nqn: &str, place: (usize, usize)) -> Result<Self, Broken> {
        let mut admin = Queue::dial(place)?;
        admin.submit(
            &Command::connect(nqn, SUBSYSTEM, u16::MAX, 0, KEEP_ALIVE_MS),
            0,
            CONTROL_TIMEOUT,
        );
        Ok(Self {
            stage: Stage::Connecting,
            since: now(),
            nqn: nqn.into(),
            place,
            admin,
            io: None,
            next_keep_alive: now(),
        })
    }

    pub fn submit(&mut self, command: &Command, id: u16) {
        self.io.as_mut().unwrap().submit(command, id, IO_TIMEOUT);
    }

    /// It has no command under way, but perhaps a keep-alive.
    pub fn shut_down(&mut self) {
        (self.stage, self.io) = (Stage::ShuttingDown, None);
        self.admin.submit(&Command::configure(1 | 1 << 14), 0, CONTROL_TIMEOUT);
    }

    pub fn poll(&mut self) -> Result<Option<News>, Broken> {
        if self.stage == Stage::Live
            && now() >= self.next_keep_alive
            && self.admin.pending.is_empty()
        {
            self.next_keep_alive = now() + ms(300);
            self.admin.submit(&Command::keep_alive(), 1, CONTROL_TIMEOUT);
        }
        let of_io = self.io.as_mut().map(Queue::finish).transpose()?.flatten();
        let outcome = match of_io {
            Some(outcome) if self.stage == Stage::Live => {
                return Ok(Some(News::Completed(outcome)));
            }
            None => self.admin.finish()?.filter(|outcome| outcome.id == 0),
            joined => joined,
        };
        let Some(Outcome { status, may_retry, result, .. }) = outcome else { return Ok(None) };
        self.stage = match self.stage {
            _ if status != 0 && may_retry => return Err(Broken),
            _ if status != 0 => return Ok(Some(News::Refused)),
            Stage::Connecting => {
                self.admin.submit(&Command::configure(1), 0, CONTROL_TIMEOUT);
                Stage::Enabling(result as u16)
            }
            Stage::Enabling(id) => {
                let connect = Command::connect(&self.nqn, SUBSYSTEM, id, 1, 0);
                self.io.insert(Queue::dial(self.place)?).submit(&connect, 0, CONTROL_TIMEOUT);
                Stage::Joining
            }
            Stage::ShuttingDown if result >> 2 & 3 == 2 => Stage::Closed,
            Stage::ShuttingDown => {
                self.admin.submit(&Command::controller_status(), 0, CONTROL_TIMEOUT);
                Stage::ShuttingDown
            }
            _ => Stage::Live,
        };
        Ok(None)
    }
}
