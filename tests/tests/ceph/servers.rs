//! The targets and relays of a test.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;
use zcstore_client::{Access, Direct, Disk, DiskOptions, Error};
use zcstore_harness::{Ended, PATIENCE, Process, unique_channel, wait_for};

use crate::machine::Machine;
use crate::rig::tool;

pub struct Target {
    pub process: Process,
    pub machine: Machine,
    pub address: String,
    flags: String,
    socket: String,
}

impl Target {
    pub fn start(flags: &str, socket: String) -> Self {
        let flags = format!("--listen-port 7420 --no-auth --admin-socket {socket} {flags}");
        let machine = Machine::new();
        let process = machine.start_target(&flags);
        Self { address: process.address(), process, machine, flags, socket }
    }

    pub fn stop(&mut self, signal: Signal) -> Ended {
        self.process.signal(signal);
        self.process.wait()
    }

    pub fn start_again(&mut self) {
        self.process = self.machine.start_target(&self.flags);
        self.process.address();
    }

    pub fn admin(&self, command: &str) -> Ended {
        self.start_admin(command).wait()
    }

    pub fn start_admin(&self, command: &str) -> Process {
        Process::start("zcstore", format!("admin --socket {} {command}", self.socket).split(' '))
    }

    /// A connection to this volume, as `connections` shows it.
    pub fn connection(&self, volume: &str) -> Option<Value> {
        let listed = self.admin("connections --output-format json").exited(0).json();
        listed["connections"].as_array()?.iter().find(|row| row["volume"] == volume).cloned()
    }
}

/// The timeouts are the defaults, which are what finds a frozen target.
fn disk_options(access: Access) -> DiskOptions {
    let mut options = DiskOptions::default();
    (options.connection.access, options.reconnect_timeout) = (access, PATIENCE);
    options
}

/// The options of a writer that has no relay.
pub fn direct_options(targets: &[Target]) -> DiskOptions {
    let mut options = disk_options(Access::Exclusive);
    options.connection.direct = Some(Direct::to(targets.iter().map(|target| &target.address)));
    options
}

pub struct Relay {
    pub process: Process,
    pub channel: String,
}

impl Relay {
    pub fn new(targets: &[Target]) -> Self {
        Self::on(unique_channel(), targets.iter().map(|target| &*target.address))
    }

    /// Kills it, and starts another on its channel.
    pub fn restarted(self, targets: &[Target]) -> Self {
        drop(self.process);
        Self::on(self.channel, targets.iter().map(|target| &*target.address))
    }

    pub fn on<'a>(channel: String, addresses: impl IntoIterator<Item = &'a str>) -> Self {
        let flags = addresses.into_iter().map(|address| format!("--target={address}"));
        let flags = flags.chain([format!("--command-channel-name={channel}")]);
        let process = Process::start("comch_to_rdma", flags);
        process.prints("ready");
        Self { process, channel }
    }

    pub fn options(&self, access: Access) -> DiskOptions {
        let mut options = disk_options(access);
        options.connection.channel = self.channel.clone();
        options
    }

    pub fn open(&self, access: Access) -> Result<Disk, Error> {
        Disk::open(&self.options(access))
    }

    /// A disk that soon stops trying to reconnect.
    pub fn open_impatiently(&self, access: Access) -> Disk {
        let mut options = self.options(access);
        options.reconnect_timeout = Duration::from_secs(3);
        Disk::open(&options).unwrap()
    }

    pub fn take_over(&self) -> Result<Disk, Error> {
        let mut options = self.options(Access::Exclusive);
        options.take_over = true;
        Disk::open(&options)
    }

    /// An export whose claim outlasts it. The paths of its files start with `stem`.
    pub fn export(&self, stem: &str) -> Process {
        let flags = format!(
            "nbd --socket {stem}.socket --state {stem}.state --command-channel-name {}",
            self.channel
        );
        let export = Process::start("zcstore", flags.split(' '));
        export.prints("ready");
        export
    }

    pub fn open_volume(&self, name: &str) -> Result<Disk, Error> {
        let mut options = self.options(Access::Exclusive);
        options.connection.volume = Some(name.into());
        Disk::open(&options)
    }

    /// What `zcstore status` shows.
    pub fn status(&self) -> Value {
        let flags = "--interval 1ms --output-format json --command-channel-name";
        tool(&format!("status {flags} {}", self.channel)).exited(0).json()
    }

    /// Those of the first volume.
    pub fn paths(&self) -> Vec<Value> {
        self.status()["volumes"][0]["paths"].as_array().cloned().unwrap_or_default()
    }

    pub fn wait_for_paths(&self, count: usize) {
        wait_for("the paths", || {
            (self.paths().iter().filter(|it| it["state"] != "unavailable").count() == count)
                .then_some(())
        });
    }

    /// Which of the targets is the only active one.
    pub fn active(&self, targets: &[Target]) -> usize {
        let path = wait_for("one active path", || {
            let active: Vec<_> =
                self.paths().into_iter().filter(|it| it["state"] == "active").collect();
            <[_; 1]>::try_from(active).ok()
        });
        targets.iter().position(|it| path[0]["target"] == it.address).unwrap()
    }
}
