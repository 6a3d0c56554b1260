//! A target and a relay as real processes, on a port and a channel of their own.

use std::process::Command;

use rustix::process::Signal;
use zcstore_client::{Connection, Options};
use zcstore_os::host;

use crate::{FREE_PORT, PATIENCE, Process, Programs, launched_by, unique_channel};

/// Which fabric a rig uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wire {
    /// Shared memory.
    Shm,
    /// TCP on loopback.
    Tcp,
    /// The RDMA device that `ZCSTORE_TEST_DEVICE` names, or else the first active one.
    Verbs,
    /// Comch and RDMA on the devices of the SDK's test double.
    #[cfg(feature = "doca")]
    Doca,
}

impl Wire {
    /// Its name in results.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Verbs => "verbs",
            #[cfg(feature = "doca")]
            Self::Doca => "doca",
        }
    }

    /// The device that was asked for, if any.
    pub fn device(self) -> Option<String> {
        std::env::var("ZCSTORE_TEST_DEVICE").ok().filter(|_| self == Self::Verbs)
    }

    /// The flags that choose it on a relay whose target has been given its device.
    pub fn relay_flags(self) -> String {
        match self {
            #[cfg(feature = "doca")]
            Self::Doca => format!("-d {} -r {}", crate::doca::DPU, crate::doca::HOST),
            _ => self.flags(),
        }
    }

    /// The devices that a target and a client need for it, if they cannot find them by themselves.
    pub fn target_and_client_devices(self) -> Option<[&'static str; 2]> {
        match self {
            #[cfg(feature = "doca")]
            Self::Doca => Some([crate::doca::STORAGE, crate::doca::HOST]),
            _ => None,
        }
    }

    /// The flags that choose it on a server.
    pub fn flags(self) -> String {
        let device = self.device().map(|device| format!(" --device {device}"));
        format!("--transport {}{}", self.name(), device.unwrap_or_default())
    }
}

/// Two running servers. Flags are given as on a command line, without quoting.
pub struct Deployment {
    /// The relay's process.
    pub relay: Process,
    /// The target's process.
    pub target: Process,
    /// Where the target listens.
    pub address: String,
    /// The relay's channel.
    pub channel: String,
}

impl Deployment {
    /// Servers with a 16 MiB volume. SIGHUP stops them, even if the tests run under `nohup`.
    pub fn new(wire: Wire) -> Self {
        let command = |name: &str, flags: &str| {
            let plain = Programs::Current.command(name, flags);
            match host::is_ignored(Signal::HUP.as_raw()) {
                true => launched_by(&["env", "--default-signal=HUP"], &plain),
                false => plain,
            }
        };
        Self::start(command, wire, "--capacity 16M", "")
    }

    /// Servers with more flags.
    pub fn with_flags(wire: Wire, target_flags: &str, relay_flags: &str) -> Self {
        Self::of(&Programs::Current, wire, target_flags, relay_flags)
    }

    /// The same from any build. The methods that start other programs still start today's.
    pub fn of(programs: &Programs, wire: Wire, target_flags: &str, relay_flags: &str) -> Self {
        Self::start(|name, flags| programs.command(name, flags), wire, target_flags, relay_flags)
    }

    fn start(
        command: impl Fn(&str, &str) -> Command,
        wire: Wire,
        target_flags: &str,
        relay_flags: &str,
    ) -> Self {
        let start = |name, flags: String| {
            Process::spawn(&mut command(name, &format!("{} {flags}", wire.flags())))
        };
        let target = start("target_rdma", format!("{FREE_PORT} {target_flags}"));
        let (address, channel) = (target.address(), unique_channel());
        let place = format!("--storage-server {address} --command-channel-name {channel}");
        let relay = start("comch_to_rdma", format!("{place} {relay_flags}"));
        relay.prints("ready");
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

    /// A benchmark on any channel.
    pub fn start_initiator(channel: &str, flags: &str) -> Process {
        let flags = format!("--command-channel-name {channel} {flags}");
        Process::start("initiator_comch", flags.split_whitespace())
    }

    /// A benchmark on this relay.
    pub fn initiator(&self, flags: &str) -> Process {
        Self::start_initiator(&self.channel, flags)
    }

    /// The JSON result of a benchmark that must succeed.
    #[track_caller]
    pub fn benchmark(&self, flags: &str) -> serde_json::Value {
        Self::benchmark_on(&self.channel, flags)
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
        Connection::open(&Self::options(&self.channel)).unwrap()
    }
}
