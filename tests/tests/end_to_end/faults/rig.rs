//! Servers to strike and to bring back.

use std::fmt::Debug;
use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use zcstore_client::{Connection, Error, Options, Peer};
use zcstore_harness::{
    BlockingIo, Deployment, Process, RelayRole, Route, Wire, private_host, unique_channel,
};

use super::traffic::BLOCK;

/// For a timeout that a test waits out. A busy machine must not trip it by itself.
pub const SHORT: Duration = Duration::from_secs(2);

/// For a timeout that must play no part.
pub const NEVER: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disruption {
    Kill,
    Freeze,
}

impl Disruption {
    pub const BOTH: [Self; 2] = [Self::Kill, Self::Freeze];

    /// Returns when the process has died or stopped.
    pub fn strike(self, process: &mut Process) {
        match self {
            Self::Freeze => process.freeze(),
            Self::Kill => {
                process.signal(Signal::KILL);
                process.wait();
            }
        }
    }

    /// A death must be noticed without the help of any timeout.
    pub fn timeout(self) -> Duration {
        if self == Self::Freeze { SHORT } else { NEVER }
    }
}

/// Runs a test for each case. They mostly wait, so they do it side by side, except on `verbs`,
/// whose machine may be an emulated one.
pub fn each_case<T: Debug + Send>(
    wire: Wire,
    cases: impl IntoIterator<Item = T>,
    test: impl Fn(T) + Sync,
) {
    thread::scope(|scope| {
        for case in cases {
            #[allow(clippy::disallowed_methods)]
            let named = thread::Builder::new().name(format!("{case:?}"));
            let running = named.spawn_scoped(scope, || test(case)).unwrap();
            if wire == Wire::Verbs {
                running.join().unwrap();
            }
        }
    });
}

/// The servers' `--control-timeout`s. A direct client of the library has the relay's.
#[derive(Clone, Copy)]
pub struct Timeouts {
    pub relay: Duration,
    pub target: Duration,
}

impl Timeouts {
    pub const NONE: Self = Self { relay: NEVER, target: NEVER };
}

pub struct Rig {
    pub servers: Deployment,
    wire: Wire,
    timeouts: Timeouts,
}

impl Rig {
    pub fn new(route: impl Into<Route>, timeouts: Timeouts) -> Self {
        let Route { wire, is_direct } = route.into();
        let any_port = format!("{}:0", private_host());
        let (target, address) = start_target(&any_port, wire, timeouts.target);
        let channel = unique_channel();
        let relay = match is_direct {
            true => RelayRole::direct(&[&address], &wire.flags()),
            false => start_relay(&address, &channel, wire, timeouts.relay),
        };
        Self { servers: Deployment { relay, target, address, channel }, wire, timeouts }
    }

    /// A connection whose options have been changed from the patient ones.
    pub fn open(&self, change: impl FnOnce(&mut Options)) -> Result<Connection, Error> {
        let mut options = self.servers.relay.client_options();
        if options.direct.is_some() {
            options.control_timeout = self.timeouts.relay.min(options.control_timeout);
        }
        change(&mut options);
        Connection::open(&options)
    }

    pub fn connect(&self, io_timeout: Duration) -> Connection {
        self.open(|options| options.io_timeout = io_timeout).unwrap()
    }

    /// A second relay to the same target, and a connection through it.
    pub fn neighbour(&self) -> (RelayRole, Connection) {
        let channel = unique_channel();
        let relay = start_relay(&self.servers.address, &channel, self.wire, NEVER);
        (relay, Connection::open(&Deployment::options(&channel)).unwrap())
    }

    pub fn strike(&mut self, victim: Peer, disruption: Disruption) {
        disruption.strike(self.server(victim));
    }

    /// Thaws the server, or starts it again as it was started before.
    pub fn revive(&mut self, victim: Peer, disruption: Disruption) {
        let Self { servers: Deployment { relay, target, address, channel }, wire, timeouts } = self;
        match (disruption, victim) {
            (Disruption::Kill, Peer::Relay) => {
                *relay = start_relay(address, channel, *wire, timeouts.relay)
            }
            (Disruption::Kill, _) => *target = start_target(address, *wire, timeouts.target).0,
            (Disruption::Freeze, _) => self.server(victim).signal(Signal::CONT),
        }
    }

    fn server(&mut self, which: Peer) -> &mut Process {
        if which == Peer::Relay { &mut self.servers.relay } else { &mut self.servers.target }
    }
}

fn flags(wire: Wire, timeout: Duration) -> String {
    format!("{} --control-timeout {}ms", wire.flags(), timeout.as_millis())
}

fn start_target(address: &str, wire: Wire, timeout: Duration) -> (Process, String) {
    let (host, port) = address.split_once(':').unwrap();
    let place = format!("--listen-address {host} --listen-port {port}");
    Deployment::start_target(&format!("{} {place} --capacity 2M", flags(wire, timeout)))
}

fn start_relay(address: &str, channel: &str, wire: Wire, timeout: Duration) -> RelayRole {
    let relay = Deployment::start_relay(address, channel, &flags(wire, timeout));
    RelayRole::of(relay, channel).ready()
}

/// A connection that has no part in the fault, on a block that nothing else uses.
pub struct Bystander(BlockingIo);

impl Bystander {
    const OFFSET: u64 = 1 << 20;

    pub fn new(connection: Connection) -> Self {
        let mut bystander = Self(BlockingIo::new(connection, BLOCK));
        bystander.is_served();
        bystander
    }

    #[track_caller]
    pub fn is_served(&mut self) {
        let block = fastrand::u64(..).to_le_bytes().repeat(BLOCK / 8);
        self.0.write(Self::OFFSET, &block).unwrap();
        assert!(self.0.read(Self::OFFSET, BLOCK).unwrap() == block);
    }
}
