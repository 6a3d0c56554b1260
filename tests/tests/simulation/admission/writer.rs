//! One machine's writer, and the supervisor that restarts it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use zcstore_client::stepped::{Call, State, SteppedDisk};
use zcstore_client::{Access, Buffer, Cause, DiskOptions, DiskStatus, Error};
use zcstore_protocol::control::{BootId, ClientId, Host, Text};

use super::ledger::Author;
use super::load::{DEPTH, Load};
use super::rights::{self, ClientNumber, TurnId};
use super::script::{Kind, Part};
use crate::census::{self, events};
use crate::control::Port;
use crate::faults::{self, Fault, Process};
use crate::sequences::RELAYS;
use crate::timeline::{Time, ms, note, now};
use crate::volume::BLOCK_BYTES;
use crate::world::{Actor, VirtualClock};
use crate::{CONTROL_TIMEOUT, IO_TIMEOUT};

events! {
    enum RebootEvent {
        AdmittedAfterReboot,
        StillEvictedAfterReboot,
    }
}

/// A state, and the client that it makes.
type StateFile = (ClientNumber, State);

enum Stage {
    Lending(Call<Vec<Buffer>>, SteppedDisk),
    Serving(Box<Load>, SteppedDisk),
    Closing(Call<()>),
}

struct Running {
    author: Author,
    stage: Stage,
    /// When it last began to connect, unless it has a connection.
    dialled: Option<Time>,
    was_open: bool,
}

pub struct Writer {
    process: Process,
    part: Part,
    state: Rc<RefCell<Option<StateFile>>>,
    /// That of the machine which it is yet to be cloned from.
    original: Option<Rc<RefCell<Option<StateFile>>>>,
    booted: Time,
    has_rebooted: bool,
    turn: Option<TurnId>,
    running: Option<Running>,
    next_start: Time,
    /// From then on it only closes.
    leaves: Time,
    pub may_have_claim: bool,
}

impl Writer {
    pub fn all(cast: &[Part]) -> Vec<Self> {
        let first = Rc::<RefCell<_>>::default();
        let writer = |(index, &part): (usize, &Part)| Self {
            process: Process::Initiator(index),
            part,
            state: if index == 0 { first.clone() } else { Rc::default() },
            original: (part.kind == Kind::Clone).then(|| first.clone()),
            booted: Time::ZERO,
            has_rebooted: false,
            turn: None,
            running: None,
            next_start: part.arrives,
            leaves: Time::MAX,
            may_have_claim: false,
        };
        cast.iter().enumerate().map(writer).collect()
    }

    pub fn arrive(&mut self) {
        self.next_start = now();
    }

    pub fn shut_down(&mut self) {
        self.leaves = now();
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn has_written(&self) -> bool {
        self.turn.is_some_and(|turn| rights::with(|rights| rights.was_served(turn, Time::ZERO)))
    }

    /// Whether it has been served since `calm`, or has no right to be.
    pub fn has_recovered(&self, calm: Time) -> bool {
        rights::with(|rights| match (&self.running, &*self.state.borrow()) {
            _ if now() >= self.leaves => true,
            (Some(running), _) if running.was_open => rights.was_served(running.author.turn, calm),
            (_, Some((client, _))) if self.part.kind != Kind::Put => {
                !rights.is_owed_service(*client, calm)
            }
            _ => true,
        })
    }

    fn follow_reboots(&mut self) {
        let power_cut = Fault::PowerCut(self.process);
        let latest =
            faults::latest(|incident| (incident.fault == power_cut).then_some(incident.from));
        if let Some(booted) = latest.filter(|&booted| booted != self.booted) {
            (self.booted, self.turn) = (booted, None);
            if let Some((_, state)) = &*self.state.borrow() {
                state.cut_power();
                self.has_rebooted = true;
            }
        }
    }

    fn open_state(&mut self) -> StateFile {
        let original = self.original.take().and_then(|original| original.borrow().clone());
        let mut own = self.state.borrow_mut();
        if own.is_none() || self.part.kind == Kind::Put {
            let state = match &original {
                Some((_, state)) => state.copy_to_simulated_disk(),
                None if self.part.kind == Kind::Put => State::in_memory(),
                None => State::on_simulated_disk(),
            };
            let client =
                rights::with(|rights| rights.add_client(original.map(|(client, _)| client)));
            (*own, self.turn, self.has_rebooted) = (Some((client, state.unwrap())), None, false);
        }
        own.clone().unwrap()
    }

    fn options(&self) -> DiskOptions {
        let mut options = DiskOptions::default();
        options.connection.io_timeout = IO_TIMEOUT;
        options.connection.control_timeout = CONTROL_TIMEOUT;
        options.connection.volume = Some("0".into());
        if self.part.kind == Kind::Shared {
            options.connection.access = Access::ReadWrite;
        }
        options.reconnect_timeout = Duration::MAX;
        (options.take_over, options.start_afresh) = (self.part.takes_over, self.part.starts_afresh);
        options
    }

    fn start(&mut self) {
        let ((client, state), process) = (self.open_state(), self.process);
        let turn = self.turn.filter(|_| !self.part.starts_afresh);
        let begin_turn = || rights::with(|rights| rights.begin_turn(client, process, self.part));
        let turn = *self.turn.insert(turn.unwrap_or_else(begin_turn));
        note(format_args!("{process:?} starts as client {client}, in turn {turn}"));
        self.may_have_claim = matches!(self.part.kind, Kind::Export | Kind::Clone);

        let Process::Initiator(index) = process else { unreachable!("it is a writer") };
        let boot = BootId((self.booted.as_nanos() << 8 | index as u128).to_le_bytes());
        // The operator tells clients apart by this name.
        let host = Host { name: Text::of(client), boot, ..Host::default() };
        let dial = move || Port::Channel(fastrand::usize(..RELAYS)).open_channel(process);
        let (clock, id) = (VirtualClock::new(process), ClientId(fastrand::u128(..).to_le_bytes()));
        match SteppedDisk::new(&self.options(), dial, Arc::new(clock), id, host, state) {
            Ok(disk) => {
                let stage = Stage::Lending(disk.lend(DEPTH, BLOCK_BYTES), disk);
                let author = Author { client, turn, started: now() };
                self.running =
                    Some(Running { author, stage, dialled: Some(now()), was_open: false });
            }
            Err(error) => self.fail(turn, false, &error),
        }
    }

    /// Returns `None` once the program has exited.
    fn run(&mut self, mut running: Running) -> Option<Running> {
        if let Stage::Lending(_, disk) | Stage::Serving(_, disk) = &mut running.stage {
            disk.step();
            match disk.status() {
                DiskStatus::Ended(error) => {
                    self.fail(running.author.turn, running.was_open, &error);
                    return None;
                }
                DiskStatus::Connected => self.note_connection(&mut running),
                _ => _ = running.dialled.get_or_insert(now()),
            }
        }
        let (turn, is_leaving) = (running.author.turn, self.is_leaving());
        running.stage = match running.stage {
            Stage::Lending(..) if is_leaving && !running.was_open => return None,
            Stage::Lending(mut call, disk) => match call.poll() {
                Poll::Pending => Stage::Lending(call, disk),
                Poll::Ready(buffers) => {
                    Stage::Serving(Load::new(running.author, &disk, buffers.unwrap()).into(), disk)
                }
            },
            Stage::Serving(load, disk) if is_leaving && load.is_settled() => {
                note(format_args!("turn {turn} closes"));
                rights::with(|rights| rights.note_closing(turn));
                drop(load);
                Stage::Closing(disk.close())
            }
            Stage::Serving(mut load, disk) => {
                assert_eq!(load.step(!is_leaving), None, "a request of turn {turn} has failed");
                Stage::Serving(load, disk)
            }
            Stage::Closing(mut call) => match call.poll() {
                Poll::Pending => Stage::Closing(call),
                Poll::Ready(closed) => {
                    note(format_args!("turn {turn} has closed: {closed:?}"));
                    if closed.is_ok() {
                        (*self.state.borrow_mut(), self.may_have_claim) = (None, false);
                    }
                    return None;
                }
            },
        };
        Some(running)
    }

    fn is_leaving(&self) -> bool {
        now() >= self.leaves || faults::is_on(Fault::Stop(self.process))
    }

    fn note_connection(&mut self, running: &mut Running) {
        let Some(dialled) = running.dialled.take() else { return };
        note(format_args!("turn {} is connected", running.author.turn));
        rights::with(|rights| rights.note_connection(running.author.turn, dialled));
        census::record_if(self.has_rebooted, RebootEvent::AdmittedAfterReboot);
        running.was_open = true;
        self.leaves = self.leaves.min(now().saturating_add(self.part.stays));
    }

    fn fail(&mut self, turn: TurnId, was_open: bool, error: &Error) {
        note(format_args!("turn {turn}: {error}"));
        rights::with(|rights| rights.check_end(turn, was_open, error));
        let is_evicted = error.cause() == Cause::Evicted;
        census::record_if(is_evicted && self.has_rebooted, RebootEvent::StillEvictedAfterReboot);
        self.next_start = now() + ms(100);
        // Nobody runs a `put` again that has had the volume.
        if was_open && self.part.kind == Kind::Put {
            self.shut_down();
        }
    }
}

impl Actor for Writer {
    fn step(&mut self) {
        let process = self.process;
        if self
            .running
            .take_if(|running| process.was_killed_since(running.author.started))
            .is_some()
        {
            note(format_args!("{process:?} is killed"));
        }
        self.follow_reboots();
        if process.is_frozen() {
            return;
        }
        if let Some(running) = self.running.take() {
            self.running = self.run(running);
        } else if process.may_start() && (self.next_start..self.leaves).contains(&now()) {
            self.start();
        }
    }
}
