//! The real relay and target, assembled on the simulated back ends and restarted when they end.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use comch_to_rdma::Relay;
use target_rdma::Target;
use zcstore_protocol::control::Site;
use zcstore_protocol::{Incarnation, RelayId};
use zcstore_worker::{Stop, Workers};

use crate::CONTROL_TIMEOUT;
use crate::control::Port;
use crate::disk::Disk;
use crate::fabric::Fabric;
use crate::faults::{self, Fault, Process};
use crate::timeline::{Time, instant, note, now};

pub const WORKERS: usize = 2;

#[derive(Clone, Default)]
pub struct Ports {
    pub channel: Port,
    pub link: Port,
}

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
    fn start(process: Process, ports: &Ports, stop: Stop) -> Self {
        let incarnation = Incarnation(fastrand::u128(..).to_le_bytes());
        let site = Site { machine: [0; 16], user: 0 };
        let workers = Workers::Stepped(NonZeroUsize::new(WORKERS).unwrap());
        if process == Process::Relay {
            let settings = comch_to_rdma::Settings {
                relay: RelayId([1; 16]),
                incarnation,
                site,
                workers,
                control_timeout: CONTROL_TIMEOUT,
                once: false,
            };
            let io = comch_to_rdma::Io::single(
                ports.channel.listen(),
                Box::new(ports.link.clone()),
                Arc::new(Fabric),
            );
            Self::Relay(Box::new(Relay::new(settings, io, stop, instant()).unwrap()))
        } else {
            let settings = target_rdma::Settings {
                keyless: target_rdma::Keyless::ThisMachine,
                wall_clock: || UNIX_EPOCH,
                incarnation,
                site,
                workers,
                control_timeout: CONTROL_TIMEOUT,
                once: false,
            };
            let io = target_rdma::Io {
                listener: ports.link.listen(),
                fabrics: vec![Arc::new(Fabric)],
                catalog: target_rdma::Catalog::single(
                    Arc::new(Disk::default()),
                    false,
                    Default::default(),
                ),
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

struct Running {
    role: Role,
    stop: Stop,
    started: Time,
}

/// A server and its supervisor.
pub struct Server {
    process: Process,
    running: Option<Running>,
    is_retired: bool,
}

impl Server {
    pub fn new(process: Process) -> Self {
        Self { process, running: None, is_retired: false }
    }

    /// Has it shut down for good.
    pub fn retire(&mut self) {
        self.is_retired = true;
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// Ends and starts it as the script says.
    pub fn supervise(&mut self, ports: &Ports) {
        let process = self.process;
        let has_ended =
            |it: &mut Running| process.was_killed_since(it.started) || it.role.has_finished();
        if self.running.take_if(has_ended).is_some() {
            note(format_args!("{process:?} ends"));
        }
        let must_stop = self.is_retired || faults::is_on(Fault::Stop(process));
        match &self.running {
            Some(Running { stop, .. }) if must_stop && !stop.is_requested() => stop.request(),
            None if !self.is_retired && process.may_start() => {
                note(format_args!("{process:?} starts"));
                let stop = Stop::new().unwrap();
                let role = Role::start(process, ports, stop.clone());
                self.running = Some(Running { role, stop, started: now() });
            }
            _ => {}
        }
    }

    pub fn step(&mut self, thread: Thread) {
        if let Some(running) = self.running.as_mut().filter(|_| !self.process.is_frozen()) {
            running.role.step(thread);
        }
    }
}
