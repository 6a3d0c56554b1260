//! The real relay and target, assembled on the simulated back ends and restarted when they end.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use target_rdma::{Catalog, ServedVolume, Target};
use zcstore_nvme::auth::Hosts;
use zcstore_protocol::control::Site;
use zcstore_protocol::{Incarnation, RelayId};
use zcstore_relay::Relay;
use zcstore_worker::{Stop, Workers};

use crate::CONTROL_TIMEOUT;
use crate::control::{Port, TargetDialer};
use crate::fabric::{RelaySide, TargetSide};
use crate::faults::{self, Fault, Process};
use crate::storage::Storage;
use crate::timeline::{Time, instant, note, now};
use crate::volume::SimulatedVolume;

pub const WORKERS: usize = 2;

/// One of a server's threads.
#[derive(Clone, Copy)]
pub enum Thread {
    Control,
    Background,
    Worker(usize),
}

enum Role {
    Relay(Box<Relay>),
    Target(Box<Target>),
}

impl Role {
    /// The only place that knows the roles' settings.
    fn start(process: Process, targets: usize, storage: &[Storage], stop: Stop) -> Self {
        let incarnation = Incarnation(fastrand::u128(..).to_le_bytes());
        let site = Site { machine: [0; 16], user: 0 };
        let workers = Workers::Stepped(NonZeroUsize::new(WORKERS).unwrap());
        if let Process::Relay(index) = process {
            let settings = zcstore_relay::Settings {
                secrecy: Default::default(),
                relay: relay_id(index),
                incarnation,
                site,
                workers,
                control_timeout: CONTROL_TIMEOUT,
                once: false,
            };
            let io = zcstore_relay::Io::single(
                Port::Channel(index).listen(),
                (0..targets)
                    .map(|target| Box::new(TargetDialer { relay: index, target }) as _)
                    .collect(),
                Arc::new(RelaySide(index)),
            );
            Self::Relay(Box::new(Relay::new(settings, io, stop, instant()).unwrap()))
        } else {
            let Process::Target(index) = process else { unreachable!("it is no server") };
            let settings = target_rdma::Settings {
                secrecy: Default::default(),
                keyless: target_rdma::Keyless::ThisMachine,
                wall_clock: || UNIX_EPOCH + now(),
                incarnation,
                site,
                workers,
                control_timeout: CONTROL_TIMEOUT,
                once: false,
            };
            let fabric = TargetSide::new();
            let io = target_rdma::Io {
                nvme: crate::nvme::network::listen(index),
                listener: Port::Target(index).listen(),
                catalog: catalog(index, storage, &fabric),
                fabrics: vec![Arc::new(fabric)],
                meters: Default::default(),
            };
            Self::Target(Box::new(Target::new(settings, io, stop, instant()).unwrap()))
        }
    }

    fn step(&mut self, thread: Thread) {
        match (self, thread) {
            (Self::Relay(relay), Thread::Control) => relay.step(instant(), &mut |_| ()).unwrap(),
            (Self::Relay(relay), Thread::Worker(index)) => _ = relay.step_worker(index, instant()),
            (Self::Relay(relay), Thread::Background) => relay.step_background(),
            (Self::Target(target), Thread::Background) => target.step_background(),
            (Self::Target(target), Thread::Control) => target.step(instant()),
            (Self::Target(target), Thread::Worker(index)) => {
                target.step_worker(index, instant());
            }
        }
    }

    fn has_finished(&self) -> bool {
        match self {
            Self::Relay(relay) => relay.has_finished(),
            Self::Target(target) => target.has_finished(),
        }
    }
}

/// The identity that a relay has if it starts now.
pub fn relay_id(index: usize) -> RelayId {
    let renamed = faults::latest(|it| (it.fault == Fault::Rename(index)).then_some(it.from));
    RelayId((renamed.unwrap_or_default().as_nanos() << 8 | index as u128).to_le_bytes())
}

/// Each volume is named by its index.
fn catalog(target: usize, storage: &[Storage], fabric: &TargetSide) -> Catalog {
    let names: Vec<_> = storage.iter().map(|it| it.index.to_string()).collect();
    let open = |storage| {
        ServedVolume::new(Arc::new(SimulatedVolume::open(target, storage, fabric.clone())), &[])
            .unwrap()
    };
    let mut catalog = Catalog::of(names.iter().map(String::as_str).zip(storage.iter().map(open)));
    catalog.nvme_hosts = Arc::new(Hosts { others: Some(Arc::default()), ..Hosts::default() });
    catalog
}

struct Running {
    role: Role,
    stop: Stop,
    started: Time,
}

/// A server and its supervisor.
pub struct Server {
    process: Process,
    running: Option<Running>,
    is_shutting_down: bool,
}

impl Server {
    pub fn new(process: Process) -> Self {
        Self { process, running: None, is_shutting_down: false }
    }

    /// Has it shut down for good.
    pub fn shut_down(&mut self) {
        self.is_shutting_down = true;
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// Ends and starts it as the script says.
    pub fn supervise(&mut self, targets: usize, storage: &[Storage]) {
        let process = self.process;
        let has_ended =
            |it: &mut Running| process.was_killed_since(it.started) || it.role.has_finished();
        if self.running.take_if(has_ended).is_some() {
            note(format_args!("{process:?} ends"));
        }
        let must_stop = self.is_shutting_down || faults::is_on(Fault::Stop(process));
        match &self.running {
            Some(Running { stop, .. }) if must_stop && !stop.is_requested() => stop.request(),
            None if !self.is_shutting_down && process.may_start() => {
                note(format_args!("{process:?} starts"));
                let stop = Stop::new().unwrap();
                let role = Role::start(process, targets, storage, stop.clone());
                self.running = Some(Running { role, stop, started: now() });
            }
            _ => {}
        }
    }

    pub fn target(&mut self) -> Option<&mut Target> {
        let running = self.running.as_mut().filter(|_| !self.process.is_frozen())?;
        if let Role::Target(target) = &mut running.role { Some(target) } else { None }
    }

    pub fn step(&mut self, thread: Thread) {
        if let Some(running) = self.running.as_mut().filter(|_| !self.process.is_frozen()) {
            running.role.step(thread);
        }
    }
}
