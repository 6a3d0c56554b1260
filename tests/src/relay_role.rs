//! Who plays the relay: a process, or each direct client for itself.

use std::ops::{Deref, DerefMut};

use clap::Parser;
use zcstore_cli::TransportFlags;
use zcstore_client::Options;
use zcstore_client_flags::ClientFlags;

use crate::{Deployment, PATIENCE, Process, Route};

/// What leads clients to their targets. It dereferences to the relay's process, and fails the test
/// if there is none.
pub struct RelayRole {
    process: Option<Process>,
    client_flags: String,
}

#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    client: ClientFlags,
    #[command(flatten)]
    fabric: TransportFlags,
}

/// The library's options for the flags that say how to reach a target, with timeouts that a busy
/// machine does not trip.
pub fn client_options(flags: &str) -> Options {
    let words = ["client"].into_iter().chain(flags.split_whitespace());
    let CommandLine { client, fabric } = CommandLine::try_parse_from(words).unwrap();
    let parsed = client.options(&fabric, PATIENCE).unwrap();
    let mut options = Deployment::options(&parsed.channel);
    options.direct = parsed.direct;
    options
}

fn target_flags(targets: &[&str]) -> String {
    format!("--target {}", targets.join(" --target "))
}

impl RelayRole {
    /// A relay on `channel` that may not be ready yet, unless the route is direct. `flags` go to the
    /// relay or else to each client, so they can be those that both take, such as `--psk-file`.
    pub fn start(route: Route, targets: &[&str], channel: &str, flags: &str) -> Self {
        let flags = format!("{} {flags}", route.wire.relay_flags());
        if route.is_direct {
            return Self::direct(targets, &flags);
        }
        let flags = format!("{} --command-channel-name {channel} {flags}", target_flags(targets));
        Self::of(Process::start("comch_to_rdma", flags.split_whitespace()), channel)
    }

    /// A relay that has been started on `channel`.
    pub fn of(process: Process, channel: &str) -> Self {
        Self { process: Some(process), client_flags: format!("--command-channel-name {channel}") }
    }

    /// Clients that connect to `targets` with these flags.
    pub fn direct(targets: &[&str], flags: &str) -> Self {
        let client_flags = format!("{} {flags}", target_flags(targets));
        Self { process: None, client_flags }
    }

    /// The same, once a relay has reached its target.
    #[track_caller]
    pub fn ready(self) -> Self {
        if let Some(relay) = &self.process {
            relay.prints("ready");
        }
        self
    }

    /// The relay's process, unless clients are direct.
    pub fn process(&self) -> Option<&Process> {
        self.process.as_ref()
    }

    /// The flags that send any client this way.
    pub fn client_flags(&self) -> &str {
        &self.client_flags
    }

    /// The same for the library.
    pub fn client_options(&self) -> Options {
        client_options(&self.client_flags)
    }
}

impl Deref for RelayRole {
    type Target = Process;

    #[track_caller]
    fn deref(&self) -> &Process {
        self.process.as_ref().expect("direct clients have no relay")
    }
}

impl DerefMut for RelayRole {
    #[track_caller]
    fn deref_mut(&mut self) -> &mut Process {
        self.process.as_mut().expect("direct clients have no relay")
    }
}
