//! The relay's command line.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use zcstore_admin::AdminFlags;
use zcstore_cli::{
    CommonFlags, Invocation, MetricsFlags, RdmaFlags, SecrecyFlag, WriteModeFlag,
    notify_ready_after, prepare_for_writeback, run_program, say_ready, stats,
};
use zcstore_os::{Clock, SystemClock, host};
use zcstore_protocol::control::{Role, Transport};
use zcstore_protocol::{Incarnation, RelayId};
use zcstore_relay::{Io, Relay, Settings};
use zcstore_transport::link::our_site;
use zcstore_worker::Workers;

use crate::admin::RelayAdmin;
use crate::load::{Loader, RelayConfig};
use crate::targets::TargetFlags;
use crate::tenants::TenantFlags;

const EXAMPLES: &str = "\
Examples:
  # Use a target on another machine over TCP, with the key that it was given
  comch_to_rdma --storage-server storage:7420 --psk-file zcstore.key

  # The same over RDMA
  comch_to_rdma --storage-server storage:7420 --psk-file zcstore.key -d eth0

  # Give two tenants of the target a channel each
  comch_to_rdma --tenant oltp,user=postgres --tenant batch,group=analysts

Times are written as 500ms, 2s or 3m.";

/// zcstore's relay: connects the clients on this machine to a storage target
///
/// Clients, such as `initiator_comch` and `zcstore vhost`, connect to the relay through a local
/// channel. The relay checks their requests and forwards them to a target (`target_rdma`), without
/// copying their data. It runs on the clients' machine, or on that machine's BlueField DPU.
///
/// With no flags, the relay uses the target on this machine. It waits for a target that is not
/// running yet, and prints a line that starts with "ready" once it has reached one.
#[derive(Debug, Parser)]
#[command(name = "comch_to_rdma", version = zcstore_cli::VERSION_LINE, disable_version_flag = true)]
#[command(after_help = EXAMPLES)]
struct Flags {
    #[command(flatten)]
    targets: TargetFlags,
    #[command(flatten)]
    tenants: TenantFlags,
    #[command(flatten)]
    secrecy: SecrecyFlag,

    #[command(flatten)]
    admin: AdminFlags,
    #[command(flatten)]
    metrics: MetricsFlags,

    #[command(flatten)]
    write_mode: WriteModeFlag,

    /// Exit after serving one client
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
    let Flags { targets, tenants, secrecy, admin, metrics, write_mode, once, mut common, rdma } =
        flags;
    common.start_logging();
    let config = RelayConfig::read(&targets, &tenants, invocation.release)?;
    if config.tenants.iter().any(|it| it.0.representor.is_some()) {
        common.fabric.imply(Transport::Doca, "--representor")?;
    }
    if admin.check {
        return AdminFlags::conclude_check(config.check().and_then(|()| rdma.check(&common)));
    }
    invocation.announce();
    host::raise_descriptor_limit();
    zcstore_os::share_heap_if_limited();
    prepare_for_writeback();
    let admin_socket = admin.open()?;
    let (kind, fabrics) = crate::backends::open(write_mode.write_mode, &common, &rdma)?;
    let mut loader = Loader::new(kind, common.control_timeout);
    let (channels, _) = loader.load(&config)?;
    let (stop, meters) = (admin.stop_on_signal()?, metrics.serve(Role::Relay)?);
    let io = Io { channels, fabrics, meters: meters.clone() };

    let (name, others) = (&config.tenants[0].0.channel, config.tenants.len() - 1);
    let more = if others > 0 { format!(" and {others} more") } else { String::new() };
    let settings = Settings {
        relay: RelayId(host::lasting_id(&name.identity())),
        incarnation: Incarnation(host::random()?),
        site: our_site(),
        secrecy: secrecy.secrecy(),
        workers: Workers::Threads(common.cpus()),
        control_timeout: common.control_timeout,
        once,
    };

    let relay = Relay::new(settings, io, stop, SystemClock.now())?;
    let invoked = invocation.clone();
    let read_config = Box::new(move || {
        let Flags { targets, tenants, .. } = invoked.read_flags_again()?;
        RelayConfig::read(&targets, &tenants, invoked.release)
    });
    let admin = RelayAdmin { relay: relay.handle(), read_config, loader: loader.into() };
    let _admin_socket =
        admin_socket.map(|it| it.serve(admin, meters.unwrap_or_default())).transpose()?;
    notify_ready_after(common.control_timeout)?;
    let workers = relay.run(&SystemClock, |transport| {
        say_ready(format_args!(
            "ready on channel {name}{more}, target {}, transport {transport}",
            config.targets.join(" and ")
        ));
    })?;
    stats::ServerBlock { stats: &workers, cpus: &common.cpus(), release: invocation.release }.say();
    Ok(())
}
