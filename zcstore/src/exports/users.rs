//! Who uses an export's socket, or was cut off from it and may reconnect.
//!
//! Such a user has a cache of the disk, so it must get the volume as it left it, or none. Each export
//! tells its successor in the state file's memo: the format's version, a digest of the boot's id, the
//! process namespace, and then the users' processes. Without a memo, there may be a user.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use zcstore_client::Memo;
use zcstore_os::{Credentials, host};

use super::state::State;

const VERSION: u64 = 1;

/// The process of a user. One that is not known is awaited until any user connects.
type Process = Option<u32>;

/// How long a user that has been cut off can come back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    /// Until the process that connected exits.
    OfProcess,
    /// That process may be a proxy, or may have handed its socket on.
    Unknown,
}

pub struct Users {
    memo: Memo,
    /// The memo's first words.
    header: [u64; 3],
    lifetime: Lifetime,
    /// By the export's number for the connection.
    connected: BTreeMap<u64, Process>,
    awaited: BTreeSet<Process>,
}

impl Users {
    /// Awaits the predecessor's users, unless the operator has said that they `are_gone`.
    pub fn inherit(state: &State, lifetime: Lifetime, are_gone: bool) -> Self {
        let boot = u128::from_le_bytes(host::digest(&host::boot().unwrap_or_default())) as u64;
        let namespace = std::fs::metadata("/proc/self/ns/pid").map_or(0, |file| file.ino());
        let memo = state.file.memo();
        let awaited = match memo.get().as_deref() {
            _ if are_gone || !state.is_inherited => BTreeSet::new(),
            Some([VERSION, its_boot, ..]) if *its_boot != boot => BTreeSet::new(),
            Some([VERSION, _, its_namespace, processes @ ..]) => {
                // A process's number means nothing in another namespace.
                let decode =
                    |&word| (word != 0 && *its_namespace == namespace).then_some(word as u32);
                processes.iter().map(decode).collect()
            }
            _ => BTreeSet::from([None]),
        };
        let header = [VERSION, boot, namespace];
        let mut users = Self { memo, header, lifetime, connected: BTreeMap::new(), awaited };
        users.save();
        users
    }

    /// Whether any is connected or awaited.
    pub fn exist(&self) -> bool {
        !self.connected.is_empty() || self.are_awaited()
    }

    pub fn is_connected(&self, connection: u64) -> bool {
        self.connected.contains_key(&connection)
    }

    /// What to call one that has been cut off, in a message.
    pub fn describe_awaited(&self) -> String {
        let process =
            self.awaited.iter().filter(|process| may_be_running(process)).flatten().next();
        process.map_or("another process".into(), |id| format!("process {id}"))
    }

    /// Whether any has been cut off, and may yet come back.
    pub fn are_awaited(&self) -> bool {
        self.awaited.iter().any(may_be_running)
    }

    /// Whether the user at the other end of `socket` may be one that was cut off.
    pub fn awaits(&self, socket: &impl AsFd) -> bool {
        self.awaited.contains(&None) || self.awaited.contains(&process_of(socket))
    }

    /// Call before the user at the other end of `socket` is served.
    pub fn arrive(&mut self, connection: u64, socket: &impl AsFd) {
        let process = process_of(socket);
        self.awaited.retain(|awaited| awaited.is_some() && *awaited != process);
        self.connected.insert(connection, process);
        self.save();
    }

    /// The user has ended its connection.
    pub fn leave(&mut self, connection: u64) {
        self.connected.remove(&connection);
        self.save();
    }

    /// The export has ended the connection.
    pub fn cut_off(&mut self, connection: u64) {
        let process = self.connected.remove(&connection);
        self.awaited.extend(process.into_iter().flat_map(|process| self.lifetime.traces(process)));
        self.save();
    }

    fn save(&mut self) {
        self.awaited.retain(may_be_running);
        let connected = self.connected.values().flat_map(|&process| self.lifetime.traces(process));
        let all: BTreeSet<_> = connected.chain(self.awaited.iter().copied()).collect();
        // An unknown process sorts first, so it stands in for any that do not fit.
        let processes = all.into_iter().map(|process| process.map_or(0, u64::from));
        let words = self.header.into_iter().chain(processes).take(Memo::MAX_WORDS);
        self.memo.set(&Vec::from_iter(words));
    }
}

impl Lifetime {
    /// What to await of a user that has connected from `process`.
    fn traces(self, process: Process) -> [Process; 2] {
        [process, process.filter(|_| self == Self::OfProcess)]
    }
}

fn process_of(socket: &impl AsFd) -> Process {
    let peer = Credentials::of(socket.as_fd()).ok();
    peer.map(|peer| peer.process as u32).filter(|&process| process != 0)
}

fn may_be_running(process: &Process) -> bool {
    let process = process.and_then(|number| Pid::from_raw(number.try_into().ok()?));
    process.is_none_or(|process| test_kill_process(process) != Err(Errno::SRCH))
}
