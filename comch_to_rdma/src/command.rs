//! The relay's command line.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{CommandFactory, Parser};
use zcstore_cli::{
    CommonFlags, Invocation, MetricsFlags, RdmaFlags, read_key, run_program, say_ready, stats,
    stop_on_signal,
};
use zcstore_os::{Clock, SystemClock, host};
use zcstore_protocol::control::{Role, Text, Transport};
use zcstore_protocol::{Incarnation, RelayId};
use zcstore_transport::link::{Key, TcpDialer, our_site};
use zcstore_transport::{Dialer, WriteMode};
use zcstore_worker::Workers;

use crate::tenants::TenantFlags;
use crate::{Channel, Io, Relay, Settings};

/// zcstore's relay: forwards initiators' requests to a target, and never touches their data.
#[derive(Debug, Parser)]
#[command(name = "comch_to_rdma", version = zcstore_cli::VERSION_LINE, disable_version_flag = true)]
struct Flags {
    /// The target; write an IPv6 address as [::1]:7420. If repeated, the last one counts
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7420", value_parser = server)]
    #[arg(overrides_with = "storage_server")]
    storage_server: String,

    #[command(flatten)]
    tenants: TenantFlags,

    #[command(flatten)]
    metrics: MetricsFlags,

    /// Whether a write's payload goes with its request (push), is fetched by the target (pull), or either by size
    #[arg(long, value_name = "MODE", default_value = "auto", value_parser = write_mode())]
    write_mode: WriteMode,

    /// Exit after serving one initiator
    #[arg(long)]
    once: bool,

    #[command(flatten)]
    common: CommonFlags,

    #[command(flatten)]
    rdma: RdmaFlags,
}

/// The command line, for manual pages and completions.
pub fn command_line() -> clap::Command {
    Flags::command()
}

/// Runs the relay as a program with these arguments.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    run_program(arguments, run)
}

fn run(flags: Flags, invocation: &Invocation) -> anyhow::Result<()> {
    let Flags { storage_server, tenants, metrics, write_mode, once, mut common, rdma } = flags;
    common.start_logging();
    let tenants = tenants.tenants(invocation.release)?;
    if tenants.iter().any(|tenant| tenant.representor.is_some()) {
        common.fabric.imply(Transport::Doca, "--representor")?;
    }
    let keys = tenants.iter().map(|tenant| tenant.psk_file.as_deref().map(read_key).transpose());
    let keys: Vec<_> = keys.collect::<Result<_, _>>()?;
    invocation.announce();
    host::raise_descriptor_limit();
    let (listeners, fabrics) = crate::backends::open(&tenants, write_mode, &common, &rdma)?;
    let stop = stop_on_signal()?;

    let (mut dialers, mut dialer_by_key) = (Vec::<Box<dyn Dialer>>::new(), BTreeMap::new());
    let mut channels = Vec::new();
    for ((tenant, listener), key) in tenants.iter().zip(listeners).zip(keys) {
        let dialer = *dialer_by_key.entry(key.as_ref().map(Key::name)).or_insert_with(|| {
            dialers.push(Box::new(
                TcpDialer::new(storage_server.clone(), common.control_timeout).with_key(key),
            ));
            dialers.len() - 1
        });
        channels.push(Channel { tenant: Text::of(&tenant.name), listener, dialer });
    }
    let io = Io { channels, dialers, fabrics, meters: metrics.serve(Role::Relay)? };
    let name = &tenants[0].channel;
    let more =
        if tenants.len() > 1 { format!(" and {} more", tenants.len() - 1) } else { String::new() };
    let settings = Settings {
        relay: RelayId(host::lasting_id(&name.identity())),
        incarnation: Incarnation(host::random()?),
        site: our_site(),
        workers: Workers::Threads(common.cpus.clone()),
        control_timeout: common.control_timeout,
        once,
    };

    let relay = Relay::new(settings, io, stop, SystemClock.now())?;
    let workers = relay.run(&SystemClock, |transport| {
        say_ready(format_args!(
            "ready on channel {name}{more}, target {storage_server}, transport {transport}"
        ));
    })?;
    stats::ServerBlock { stats: &workers, cpus: &common.cpus, release: invocation.release }.say();
    Ok(())
}

fn write_mode() -> impl TypedValueParser<Value = WriteMode> {
    PossibleValuesParser::new(["auto", "pull", "push"]).map(|name| match name.as_str() {
        "pull" => WriteMode::Pull,
        "push" => WriteMode::Push,
        _ => WriteMode::Auto,
    })
}

/// Checks the form only: the host is looked up at each attempt, and may not exist yet.
fn server(text: &str) -> Result<String, String> {
    let (host, port) = text.rsplit_once(':').ok_or("expected HOST:PORT, as in 127.0.0.1:7420")?;
    let is_name = |host: &str| host.chars().all(|c| c.is_alphanumeric() || "-._".contains(c));
    let is_ipv6 = host.starts_with('[') && host.ends_with(']');
    if host.is_empty() || !(is_name(host) || is_ipv6) {
        return Err("expected a host name, an IPv4 address or [an IPv6 one] before the port".into());
    }
    match port.parse::<u16>() {
        Ok(1..) => Ok(text.into()),
        _ => Err(format!("port '{port}' is outside the allowed range of 1 to 65535")),
    }
}
