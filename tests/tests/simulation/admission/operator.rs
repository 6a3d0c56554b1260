//! An operator who evicts and releases when the script says so, and looks at the blocklist.

use std::sync::mpsc::{Receiver, TryRecvError};

use zcstore_protocol::control::{self, ClaimSummary};

use super::rights::{self, ClientNumber};
use crate::CONTROL_TIMEOUT;
use crate::cluster::User;
use crate::faults::{self, Fault, Manner, Path, Process};
use crate::storage::Storage;
use crate::timeline::{Time, ms, note, now};
use crate::world::{self, Actor};

#[derive(Clone, Copy, Debug)]
enum Command {
    Evict(ClientNumber),
    Release,
}

struct Pending {
    command: Command,
    asked: Time,
    result: Receiver<Result<Option<ClaimSummary>, control::Fault>>,
}

pub struct Operator {
    targets: usize,
    storage: Storage,
    pending: Option<Pending>,
    last_success: Time,
    last_answer: Time,
    /// Since when a release has been wanted that is not in the script.
    insists_since: Option<Time>,
}

impl Operator {
    pub fn new(targets: usize, storage: Storage) -> Self {
        let (pending, last_success, last_answer, insists_since) = Default::default();
        Self { targets, storage, pending, last_success, last_answer, insists_since }
    }

    /// Returns whether a release has succeeded since the first call.
    pub fn insist_on_release(&mut self) -> bool {
        *self.insists_since.get_or_insert(now()) < self.last_success
    }

    /// A command is repeated until it succeeds, or its incident ends.
    fn wants(&self, fault: Fault) -> bool {
        let is_insisting = self.insists_since.is_some_and(|since| self.last_success <= since);
        (is_insisting && fault == Fault::Release)
            || faults::any(|incident| {
                incident.fault == fault && incident.is_on() && self.last_success < incident.from
            })
    }

    fn ask(&self) -> Option<Pending> {
        let (must_evict, must_release) = (self.wants(Fault::Evict), self.wants(Fault::Release));
        if !must_evict && !must_release {
            return None;
        }
        let (command, result) = world::with_target(fastrand::usize(..self.targets), |target| {
            if !must_evict {
                rights::with(|rights| rights.is_release_asked = true);
                let served = target.volume("0")?;
                return Some((Command::Release, target.release_claim(&served)?));
            }
            let chosen =
                fastrand::choice(target.connections()).filter(|info| info.state == "open")?;
            let client = chosen.host?.parse().unwrap();
            rights::with(|rights| rights.note_eviction_asked(client));
            Some((Command::Evict(client), target.evict(chosen.id)?.result))
        })?;
        Some(Pending { command, asked: now(), result })
    }

    fn take_answer(&mut self) {
        let Some(Pending { command, asked, result }) = &self.pending else { return };
        let answer = result.try_recv();
        match (&answer, *command) {
            (Err(TryRecvError::Empty), _) => return,
            (Ok(Ok(_)), Command::Evict(client)) => {
                rights::with(|rights| rights.note_eviction(client))
            }
            (Ok(Ok(_)), Command::Release) => rights::with(|rights| rights.note_release(*asked)),
            _ => {}
        }
        note(format_args!("operator: {command:?}: {answer:?}"));
        if matches!(answer, Ok(Ok(_))) {
            self.last_success = now();
        }
        (self.pending, self.last_answer) = (None, now());
    }

    fn check_blocklist(&self) {
        let Some(cluster) = &self.storage.cluster else { return };
        let victims = std::mem::take(&mut cluster.lock().unwrap().victims);
        for victim in victims {
            let has_cause = match victim {
                User::Outsider(manner) => manner == Manner::Refuses,
                User::Target(target) => {
                    has_had_trouble(target) || rights::with(|rights| rights.is_taking_over())
                }
            };
            assert!(has_cause, "{victim:?} is blocklisted without cause");
        }
    }
}

/// Whether a target has lately been out of reach, or out of step with its storage.
fn has_had_trouble(target: usize) -> bool {
    faults::any(|incident| {
        let is_affected = match incident.fault {
            Fault::Freeze(Process::Target(index)) | Fault::Stop(Process::Target(index)) => {
                index == target
            }
            Fault::Cut(Path::Link(_, index) | Path::Fabric(_, index) | Path::Storage(index)) => {
                index == target
            }
            Fault::FailDevice(index) => index == target,
            Fault::Outsider(Manner::Breaks) | Fault::FailStores => true,
            _ => false,
        };
        is_affected && now() < incident.over() + CONTROL_TIMEOUT
    })
}

impl Actor for Operator {
    fn step(&mut self) {
        self.check_blocklist();
        self.take_answer();
        if self.pending.is_none() && now() > self.last_answer + ms(20) {
            self.pending = self.ask();
        }
    }
}
