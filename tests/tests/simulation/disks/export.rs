//! An export and its supervisor, which restarts it with the same state.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use zcstore_client::stepped::{Call, State, SteppedDisk};
use zcstore_client::{Buffer, Cause, DiskOptions, DiskStatus, Error};
use zcstore_protocol::control::ClientId;

use super::clients::{BUFFERS, Clients};
use super::model::{self, DiskId};
use super::requests::BUFFER_BYTES;
use super::{VOLUMES, census};
use crate::control::Port;
use crate::faults::{self, Fault, Process};
use crate::sequences::RELAYS;
use crate::timeline::{ms, note, now, one_in};
use crate::world::{Actor, VirtualClock};
use crate::{CONTROL_TIMEOUT, IO_TIMEOUT};

/// Each volume has a first export, and a standby that may take it over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExportId {
    pub volume: usize,
    pub is_standby: bool,
}

impl ExportId {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..VOLUMES).flat_map(|volume| [false, true].map(|is_standby| Self { volume, is_standby }))
    }

    pub fn process(self) -> Process {
        Process::Initiator(2 * self.volume + usize::from(self.is_standby))
    }
}

enum Stage {
    Lending(Call<Vec<Buffer>>),
    Serving(Clients),
}

struct Running {
    id: DiskId,
    stage: Stage,
    disk: SteppedDisk,
    is_connected: bool,
}

pub struct Export {
    id: ExportId,
    is_multi_target: bool,
    options: DiskOptions,
    state: State,
    running: Option<Running>,
    is_shutting_down: bool,
}

impl Export {
    pub fn new(id: ExportId, is_multi_target: bool) -> Self {
        let mut options = DiskOptions::default();
        options.connection.volume = Some(id.volume.to_string());
        options.connection.io_timeout = IO_TIMEOUT;
        options.connection.control_timeout = CONTROL_TIMEOUT;
        options.reconnect_timeout = if one_in(4) { ms(300) } else { Duration::MAX };
        // With the flag on both exports, the first still must not take the volume back.
        options.take_over = id.is_standby || !one_in(4);
        let state = State::in_memory().unwrap();
        Self { id, is_multi_target, options, state, running: None, is_shutting_down: false }
    }

    /// It exits for good once its requests have completed.
    pub fn shut_down(&mut self) {
        self.is_shutting_down = true;
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// The standby starts only after the first export has had the volume, which makes it the newer.
    fn is_take_over_due(&self) -> bool {
        let volume = self.id.volume;
        faults::any(|it| it.fault == Fault::TakeOver(volume))
            && model::with(volume, |model| model.writer.is_some())
    }

    fn start(&mut self) {
        let id = self.id;
        note(format_args!("{id:?} starts"));
        let dial = move || {
            let relay = fastrand::usize(..RELAYS);
            census::note_dial(id, relay);
            Port::Channel(relay).open_channel(id.process())
        };
        let clock = Arc::new(VirtualClock::new(id.process()));
        let client = ClientId(fastrand::u128(..).to_le_bytes());
        match SteppedDisk::new(
            &self.options,
            dial,
            clock,
            client,
            Default::default(),
            self.state.clone(),
        ) {
            Ok(disk) => {
                let stage = Stage::Lending(disk.lend(BUFFERS, BUFFER_BYTES));
                let id = DiskId { is_standby: id.is_standby, started: now() };
                self.running = Some(Running { id, stage, disk, is_connected: false });
            }
            Err(error) => self.check_replaced(&error),
        }
    }

    /// Returns whether it goes on running.
    fn run(&mut self, running: &mut Running) -> bool {
        let Running { id, stage, disk, is_connected } = running;
        disk.step();
        let status = disk.status();
        if !std::mem::replace(is_connected, status == DiskStatus::Connected) && *is_connected {
            note(format_args!("{:?} is connected", self.id));
            census::note_connection(self.id, *id);
            model::with(self.id.volume, |model| model.note_connection(*id));
        }
        match stage {
            Stage::Lending(call) => match call.poll() {
                Poll::Pending => {}
                Poll::Ready(Ok(buffers)) => {
                    *stage = Stage::Serving(Clients::new(self.id.volume, *id, disk, buffers));
                }
                Poll::Ready(Err(error)) => {
                    self.check_failed_start(&error);
                    return false;
                }
            },
            Stage::Serving(clients) => {
                let errors = clients.step(!self.is_shutting_down);
                errors.iter().for_each(|error| self.check_failed_request(error));
                return !(self.is_shutting_down && clients.is_idle());
            }
        }
        true
    }

    /// A Disk's first connection does not outlast a lost peer, so the supervisor tries again.
    fn check_failed_start(&mut self, error: &Error) {
        note(format_args!("{:?} cannot start: {error}", self.id));
        let is_away = matches!(
            error.cause(),
            Cause::Disconnected | Cause::TimedOut | Cause::Unreachable | Cause::ShuttingDown
        );
        // A dead target still has the lock, or the chosen one has just lost it.
        let is_contended =
            self.is_multi_target && matches!(error.cause(), Cause::Locked | Cause::System);
        if !is_away && !is_contended {
            self.check_replaced(error);
        }
    }

    fn check_failed_request(&mut self, error: &Error) {
        match error {
            Error::Unavailable { .. } if self.options.reconnect_timeout < Duration::MAX => {
                crate::census::record(census::Event::ReconnectTimeout);
            }
            _ => self.check_replaced(error),
        }
    }

    /// Only a take-over may cost an export its volume. The cause is `Claimed` until the standby has
    /// been admitted.
    fn check_replaced(&mut self, error: &Error) {
        let is_replaced = !self.id.is_standby && self.is_take_over_due();
        assert!(
            is_replaced && matches!(error.cause(), Cause::TakenOver | Cause::Claimed),
            "{:?} has lost its volume for no good reason: {error}",
            self.id
        );
        census::note_refusal(self.id);
        // It goes on trying to write for a while.
        if one_in(20) {
            self.shut_down();
        }
    }
}

impl Actor for Export {
    fn step(&mut self) {
        let process = self.id.process();
        if self.running.take_if(|it| process.was_killed_since(it.id.started)).is_some() {
            note(format_args!("{:?} is killed", self.id));
        }
        if process.is_frozen() {
            return;
        }
        if let Some(mut running) = self.running.take() {
            self.running = self.run(&mut running).then_some(running);
        } else if process.may_start()
            && !self.is_shutting_down
            && (!self.id.is_standby || self.is_take_over_due())
        {
            self.start();
        }
    }
}
