//! The target's command line.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::anyhow;
use clap::{CommandFactory, Parser};
use zcstore_admin::AdminFlags;
use zcstore_cli::{
    CommonFlags, Invocation, MetricsFlags, RdmaFlags, Release, SecrecyFlag, Usage, exit_at_once,
    prepare_for_writeback, run_program, say, say_ready, stats, units, usual_state_folder,
};
use zcstore_nvme::Port;
use zcstore_os::{Clock, SystemClock, host, outwait_predecessor};
use zcstore_protocol::Incarnation;
use zcstore_protocol::control::Role;
use zcstore_transport::TargetFabric;
use zcstore_transport::link::{TcpLinks, our_site};
use zcstore_transport::shm::Shm;
use zcstore_worker::Workers;

use crate::admin::TargetAdmin;
use crate::config::Config;
use crate::load::{LoadSettings, Loader, Source};
use crate::nvme_flags::NvmeFlags;
use crate::volume_flags::VolumeFlags;
use crate::{CephFlags, Io, Keyless, Settings, Target};

const EXAMPLES: &str = "\
Examples:
  # Serve a 10 GiB file to clients on this machine, creating it if needed
  target_rdma --backing-file disk.img --capacity 10G

  # Let clients create, clone and remove volumes in a folder, with `zcstore volume`
  target_rdma --pool vms=/srv/vms

  # Serve the file to this machine's NVMe driver, for `nvme connect-all -t tcp -a 127.0.0.1 -s 4420`
  target_rdma --backing-file disk.img --nvme-tcp 127.0.0.1:4420 --nvme-no-auth

  # Serve a disk over RDMA to clients that hold a key from `zcstore keygen`
  target_rdma --backing-file /dev/nvme1n1 --device eth0 --psk-file zcstore.key

Sizes are written as 4096, 4k or 1.5G (powers of 1024), times as 500ms or 2s.";

/// zcstore's target: the storage server, which holds volumes and serves them to clients
///
/// A volume is a virtual disk in memory, in a file, on a block device or on Ceph. The target's
/// peers are clients that have --target, and relays (`comch_to_rdma`), which connect for their
/// clients. The target moves the data straight between the volume and the client's memory.
///
/// With no flags, the target serves a scratch volume of 256 MiB, for benchmarks, to peers on this
/// machine. It prints "listening on ADDRESS:PORT" when it is ready.
#[derive(Debug, Parser)]
#[command(name = "target_rdma", version = zcstore_cli::VERSION_LINE, disable_version_flag = true)]
#[command(after_help = EXAMPLES)]
struct Flags {
    /// The TCP port on which to listen for clients and relays; 0 picks a free port
    #[arg(long, value_name = "PORT", default_value_t = 7420)]
    listen_port: u16,

    /// The address or host name on which to listen (default: 127.0.0.1, or every address with
    /// --psk-file, --no-auth or an RDMA device)
    #[arg(long, value_name = "HOST")]
    listen_address: Option<String>,

    /// Serve only clients and relays that hold the pre-shared key in this file, which `zcstore keygen` creates
    ///
    /// Repeat the flag to accept several keys, for example while you replace a key. Without this
    /// flag or --no-auth, the target serves only peers on its own machine that run as its own user,
    /// as root or as the user zcstore. With a key, the tcp transport is encrypted. Whoever holds
    /// the key can act as any tenant of --config that has no key of its own.
    #[arg(long, value_name = "FILE", conflicts_with = "no_auth")]
    psk_file: Vec<PathBuf>,

    /// Serve any user on any machine without a key; anyone who can reach the port can then read and
    /// write the volumes
    #[arg(long)]
    no_auth: bool,

    #[command(flatten)]
    secrecy: SecrecyFlag,

    #[command(flatten)]
    volume: VolumeFlags,

    #[command(flatten)]
    ceph: CephFlags,
    /// Serve the volumes and pools that this TOML file lists, in place of the flags for a single volume
    ///
    /// The file can also list tenants, which are groups of clients with their own volumes, limits
    /// and latency SLOs.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["volume", "files"])]
    config: Option<PathBuf>,

    /// Measure the speed of the disks behind the volumes of --config, print the results, and exit
    ///
    /// Append the output to the configuration file. The scheduler uses it to share each disk among
    /// tenants. No volume is written.
    #[arg(long, requires = "config", conflicts_with = "check")]
    calibrate: bool,

    /// Ignore the tenants' SLOs, weights and IOPS limits in --config
    #[arg(long, requires = "config", conflicts_with = "calibrate")]
    no_scheduler: bool,

    /// The folder in which to record a volume's last exclusive writer (its claim) and its evicted
    /// clients
    ///
    /// Only block devices and files without extended attributes need this folder. The default is
    /// `$STATE_DIRECTORY` if that is set, or else /var/lib/zcstore for root and
    /// ~/.local/state/zcstore for other users.
    #[arg(long, value_name = "FOLDER")]
    state_dir: Option<PathBuf>,

    #[command(flatten)]
    admin: AdminFlags,
    #[command(flatten)]
    metrics: MetricsFlags,

    /// The most memory to pin for receiving pushed writes on the verbs transport
    ///
    /// A peer pushes a write by sending its data along with the request. With 0, the target
    /// fetches (pulls) the data of every write. The size must be less than 4 GiB.
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = landing_size)]
    landing_memory: u32,

    /// Exit after serving one client
    #[arg(long)]
    once: bool,

    #[command(flatten)]
    common: CommonFlags,

    #[command(flatten)]
    rdma: RdmaFlags,

    #[command(flatten)]
    nvme: NvmeFlags,
}

/// The command line, for manual pages and completions.
pub fn command_line() -> clap::Command {
    Flags::command()
}

/// Runs the target as a program with these arguments.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let status = run_program(arguments, run);
    // Ceph's threads may still be waiting for their cluster, and its exit handlers would run under them.
    if zcstore_rbd::is_loaded() {
        exit_at_once(status);
    }
    status
}

fn run(mut flags: Flags, invocation: &Invocation) -> anyhow::Result<()> {
    let release = invocation.release;
    // NVIDIA's target admits any peer, and scripts for it have no flag to say so.
    let has_no_data = flags.volume.is_blank_scratch() && flags.config.is_none();
    flags.no_auth |= release.is_nvidia() && flags.psk_file.is_empty() && has_no_data;
    flags.common.start_logging();
    invocation.announce();
    host::raise_descriptor_limit();
    zcstore_os::share_heap_if_limited();
    prepare_for_writeback();
    if let Some(path) = flags.config.as_deref().filter(|_| flags.calibrate) {
        return Config::read(path)?
            .with_login(&flags.ceph.login())
            .calibrate()
            .map(|it| say(it.trim_end()));
    }
    flags.nvme.check(flags.config.is_some()).map_err(Usage::new)?;
    let mut loader = Loader::new(flags.load_settings(release)?);
    if flags.admin.check {
        return AdminFlags::conclude_check(
            flags.rdma.check(&flags.common).and_then(|()| loader.check()),
        );
    }
    let admin_socket = flags.admin.open()?;
    let plan = loader.plan()?;

    // Whatever else can fail does so before a large volume is allocated.
    let devices = crate::devices::open(&flags.common, &flags.rdma, flags.landing_memory)?;
    let listener = flags.listen(!devices.is_empty())?;
    let (address, nvme) = (listener.address()?, flags.nvme.listen()?);
    let nvme_ports = Vec::from_iter(nvme.iter().map(|listener| listener.port()));
    let meters = flags.metrics.serve(Role::Target)?.unwrap_or_default();
    let mut fabrics: Vec<Arc<dyn TargetFabric>> = vec![Arc::new(Shm), Arc::new(listener.fabric())];
    fabrics.extend(devices);
    if let Some(named) = flags.common.fabric.named() {
        fabrics.retain(|fabric| fabric.transport() == named);
    }
    let opened = loader.open(plan, &fabrics, None)?;
    let catalog = opened.catalog();
    loader.commit(opened);
    if flags.no_auth && !address.ip().is_loopback() {
        let cause = if release.is_nvidia() { "as with NVIDIA's target" } else { "--no-auth" };
        log::warn!("{cause}: anyone who can reach {address} can read and write the volume");
    }
    for Port { fabric, address } in &nvme_ports {
        log::info!("serving {fabric} at {address}");
        if flags.nvme.nvme_no_auth && !address.ip().is_loopback() {
            log::warn!(
                "--nvme-no-auth: anyone can read and write the volumes by {fabric} at {address}"
            );
        }
    }
    if flags.nvme.has_ports() && flags.config.is_none() && flags.volume.is_blank_scratch() {
        log::warn!(
            "NVMe hosts can only read a scratch volume; use --memory SIZE or --backing-file FILE"
        );
    }

    let settings = Settings {
        keyless: flags.keyless(),
        secrecy: flags.secrecy.secrecy(),
        incarnation: Incarnation(host::random()?),
        site: our_site(),
        workers: Workers::Threads(flags.common.cpus()),
        control_timeout: flags.common.control_timeout,
        wall_clock: SystemTime::now,
        once: flags.once,
    };
    let io = Io {
        listener: Box::new(listener),
        nvme,
        fabrics: fabrics.clone(),
        catalog,
        meters: meters.clone(),
    };
    let mut target = Target::new(settings, io, flags.admin.stop_on_signal()?, SystemClock.now())?;
    let timeout = flags.common.control_timeout;
    let admin = TargetAdmin::start(target.handle(), loader, fabrics, timeout)?;
    let admin_socket = admin_socket.map(|it| it.serve(admin.clone(), meters)).transpose()?;
    say_ready(format_args!("listening on {address}"));
    target.run_until_asked_to_stop(&SystemClock);
    // A frozen file system can keep this process from ending, and its successor needs these.
    zcstore_metrics::stop_listening();
    drop(admin_socket);
    stats::ServerBlock { stats: &target.run(&SystemClock), cpus: &flags.common.cpus(), release }
        .say();
    Ok(())
}

fn landing_size(text: &str) -> Result<u32, String> {
    units::size(text)?.try_into().map_err(|_| "it must be less than 4 GiB".into())
}

impl Flags {
    fn load_settings(&self, release: Release) -> anyhow::Result<LoadSettings> {
        let source = match &self.config {
            Some(path) => Source::File(path.clone()),
            None => Source::Flags(self.volume.check(release)?),
        };
        Ok(LoadSettings {
            source,
            psk_files: self.psk_file.clone(),
            scheduled_workers: (!self.no_scheduler).then_some(self.common.cpus().len().max(1)),
            state_folder: self.state_dir.clone().or_else(|| usual_state_folder("zcstore")),
            login: self.ceph.login(),
            serves_any_host: self.nvme.nvme_no_auth,
        })
    }

    fn keyless(&self) -> Keyless {
        match (self.no_auth, self.psk_file.is_empty()) {
            (true, _) => Keyless::Anybody,
            (false, true) => Keyless::ThisMachine,
            (false, false) => Keyless::Nobody,
        }
    }

    fn listen(&self, has_device: bool) -> anyhow::Result<TcpLinks> {
        let port = self.listen_port;
        let is_public = self.keyless() != Keyless::ThisMachine || has_device;
        let host = self.listen_address.as_deref().or((!is_public).then_some("127.0.0.1"));
        let bound = outwait_predecessor(|| match host {
            Some(host) => TcpLinks::bind((host.trim_matches(['[', ']']), port)),
            None => TcpLinks::bind_all(port),
        });
        let host = host.unwrap_or("every address");
        bound.map_err(|error| {
            let fix = match error.kind() {
                ErrorKind::AddrInUse => "stop what has the port, or choose another --listen-port",
                ErrorKind::PermissionDenied => "choose a --listen-port above 1023",
                _ => "give --listen-address one of this machine's addresses",
            };
            anyhow!("cannot listen on {host}, port {port}: {error}; {fix}")
        })
    }
}
