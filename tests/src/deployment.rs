//! A target and a relay as real processes, on a port and a channel of their own.

use std::process::Command;

use rustix::process::Signal;
use zcstore_client::{Connection, Options};
use zcstore_os::host;

use crate::{
    FREE_PORT, PATIENCE, Process, Programs, RelayRole, Route, launched_by, unique_channel,
};

/// A running target, and its relay unless the route is direct. Flags are given as on a command line, without quoting.
pub struct Deployment {
    /// The relay's process, and how clients reach the target.
    pub relay: RelayRole,
    /// The target's process.
    pub target: Process,
    /// Where the target listens.
    pub address: String,
    /// The relay's channel.
    pub channel: String,
}

impl Deployment {
    /// Servers with a 16 MiB volume. SIGHUP stops them, even if the tests run under `nohup`.
    pub fn new(route: impl Into<Route>) -> Self {
        let command = |name: &str, flags: &str| {
            let plain = Programs::Current.command(name, flags);
            match host::is_ignored(Signal::HUP.as_raw()) {
                true => launched_by(&["env", "--default-signal=HUP"], &plain),
                false => plain,
            }
        };
        Self::start(command, route, "--capacity 16M", "")
    }

    /// Servers with more flags. Direct clients get the relay's.
    pub fn with_flags(route: impl Into<Route>, target_flags: &str, relay_flags: &str) -> Self {
        Self::of(&Programs::Current, route, target_flags, relay_flags)
    }

    /// The same from any build. The methods that start other programs still start today's.
    pub fn of(
        programs: &Programs,
        route: impl Into<Route>,
        target_flags: &str,
        relay_flags: &str,
    ) -> Self {
        Self::start(|name, flags| programs.command(name, flags), route, target_flags, relay_flags)
    }

    fn start(
        command: impl Fn(&str, &str) -> Command,
        route: impl Into<Route>,
        target_flags: &str,
        relay_flags: &str,
    ) -> Self {
        let Route { wire, is_direct } = route.into();
        let start = |name, flags: String| {
            Process::spawn(&mut command(name, &format!("{} {flags}", wire.flags())))
        };
        let target = start("target_rdma", format!("{FREE_PORT} {target_flags}"));
        let (address, channel) = (target.address(), unique_channel());
        let place = format!("--storage-server {address} --command-channel-name {channel}");
        let relay = match is_direct {
            true => RelayRole::start(wire.direct(), &[&address], &channel, relay_flags),
            false => {
                RelayRole::of(start("comch_to_rdma", format!("{place} {relay_flags}")), &channel)
                    .ready()
            }
        };
        Self { relay, target, address, channel }
    }

    /// Adds the route to a running target. `address` may be that of a proxy.
    pub fn reaching(
        route: impl Into<Route>,
        target: Process,
        address: String,
        relay_flags: &str,
    ) -> Self {
        let channel = unique_channel();
        let relay = RelayRole::start(route.into(), &[&address], &channel, relay_flags).ready();
        Self { relay, target, address, channel }
    }

    /// A target that is ready, and its address.
    pub fn start_target(flags: &str) -> (Process, String) {
        let target = Process::start("target_rdma", flags.split_whitespace());
        let address = target.address();
        (target, address)
    }

    /// A relay that may not be ready yet.
    pub fn start_relay(address: &str, channel: &str, flags: &str) -> Process {
        let flags = format!("--storage-server {address} --command-channel-name {channel} {flags}");
        Process::start("comch_to_rdma", flags.split_whitespace())
    }

    /// The relay, if there is one, and the target.
    pub fn servers(&self) -> Vec<&Process> {
        self.relay.process().into_iter().chain([&self.target]).collect()
    }

    /// A benchmark on any channel.
    pub fn start_initiator(channel: &str, flags: &str) -> Process {
        let flags = format!("--command-channel-name {channel} {flags}");
        Process::start("initiator_comch", flags.split_whitespace())
    }

    /// A benchmark on this route.
    pub fn initiator(&self, flags: &str) -> Process {
        let flags = format!("{} {flags}", self.relay.client_flags());
        Process::start("initiator_comch", flags.split_whitespace())
    }

    /// The JSON result of a benchmark that must succeed.
    #[track_caller]
    pub fn benchmark(&self, flags: &str) -> serde_json::Value {
        self.initiator(&format!("--output-format json {flags}")).wait().exited(0).json()
    }

    /// The same on any channel.
    #[track_caller]
    pub fn benchmark_on(channel: &str, flags: &str) -> serde_json::Value {
        let flags = format!("--output-format json {flags}");
        Self::start_initiator(channel, &flags).wait().exited(0).json()
    }

    /// Options for a connection that a busy machine does not time out.
    pub fn options(channel: &str) -> Options {
        let mut options = Options::default();
        options.channel = channel.into();
        options.allow_scratch = true;
        options.io_timeout = PATIENCE;
        options.control_timeout = PATIENCE;
        options
    }

    /// A connection through the client library.
    pub fn connect(&self) -> Connection {
        Connection::open(&self.relay.client_options()).unwrap()
    }
}
