//! The target's command line.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::process::ExitCode;

use anyhow::{Context, anyhow};
use clap::{CommandFactory, Parser};
use zcstore_cli::units::{self, format_size};
use zcstore_cli::{
    CommonFlags, RdmaFlags, Usage, exit_status, say, say_ready, stats, stop_on_signal,
};
use zcstore_os::{Clock, SystemClock, host};
use zcstore_protocol::Incarnation;
use zcstore_protocol::limits::MAX_TRANSFER;
use zcstore_transport::TargetFabric;
use zcstore_transport::link::{TcpLinks, our_site};
use zcstore_transport::shm::Shm;
use zcstore_transport::verbs::VerbsTarget;

use crate::volume::MemoryVolume;
use crate::{Io, Settings, Target};

/// The size of the volume unless a flag gives another.
pub const DEFAULT_CAPACITY: &str = "256MiB";

/// zcstore's target: moves data straight between its volume and initiators' memory.
#[derive(Debug, Parser)]
#[command(name = "target_rdma", version = zcstore_cli::VERSION_LINE, disable_version_flag = true)]
struct Flags {
    /// The TCP port for relays; 0 picks a free one
    #[arg(long, value_name = "PORT", default_value_t = 7420)]
    listen_port: u16,

    /// The address or host name to listen on [default: 127.0.0.1, or all with --no-auth or --device]
    #[arg(long, value_name = "HOST")]
    listen_address: Option<String>,

    /// Let any machine that can reach the port read and write the volume
    #[arg(long)]
    no_auth: bool,

    /// The size of the volume, a whole number of blocks
    #[arg(long, value_name = "SIZE", default_value = DEFAULT_CAPACITY, value_parser = units::size)]
    capacity: u64,

    /// The size of the volume in blocks, in place of --capacity
    #[arg(long, value_name = "N", conflicts_with = "capacity")]
    block_count: Option<u64>,

    /// The preferred request size
    #[arg(long, value_name = "SIZE", default_value = "4096", value_parser = block_size)]
    block_size: u32,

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

/// Runs the target as a program with these arguments.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    exit_status(run(Flags::parse_from(arguments)))
}

fn run(flags: Flags) -> anyhow::Result<()> {
    flags.common.start_logging();
    host::raise_descriptor_limit();
    let capacity = flags.capacity()?;
    let nic = flags.rdma.open(&flags.common)?;
    let listener = flags.listen(nic.is_some())?;
    let address = listener.address()?;

    let volume = MemoryVolume::new(capacity, flags.block_size)
        .context("cannot make the volume; choose a smaller --capacity")?;
    log::info!(
        "memory volume of {} in blocks of {}; {}% on huge pages, the rest on pages of {}",
        format_size(capacity),
        format_size(flags.block_size.into()),
        100 * host::huge_page_bytes().min(capacity) / capacity,
        format_size(host::page_bytes() as u64),
    );

    let mut fabrics: Vec<Box<dyn TargetFabric>> = vec![Box::new(Shm), Box::new(listener.fabric())];
    if let Some(nic) = nic {
        let verbs = VerbsTarget::new(nic, &[volume.memory().clone()]);
        fabrics.push(Box::new(verbs.context("cannot register the volume with the RDMA device")?));
    }
    if let Some(named) = flags.common.fabric.named() {
        fabrics.retain(|fabric| fabric.transport() == named);
    }
    if flags.no_auth && !address.ip().is_loopback() {
        log::warn!("--no-auth: anyone who can reach {address} can read and write the volume");
    }

    let settings = Settings {
        admits_other_machines: flags.no_auth,
        incarnation: Incarnation(host::random()?),
        site: our_site(),
        cpus: flags.common.cpus,
        control_timeout: flags.common.control_timeout,
        once: flags.once,
    };
    let io = Io { listener: Box::new(listener), fabrics, volume: Box::new(volume) };
    let target = Target::new(settings, io, stop_on_signal()?, SystemClock.now())?;
    say_ready(format_args!("listening on {address}"));
    say(stats::Workers(&target.run(&SystemClock)));
    Ok(())
}

impl Flags {
    fn capacity(&self) -> Result<u64, Usage> {
        let block_size = u64::from(self.block_size);
        match self.block_count {
            Some(count) => count.checked_mul(block_size).filter(|&it| it > 0).ok_or_else(|| {
                let most = u64::MAX / block_size;
                Usage::new(format!(
                    "--block-count {count} is outside the allowed range of 1 to {most}"
                ))
            }),
            None if self.capacity > 0 && self.capacity.is_multiple_of(block_size) => {
                Ok(self.capacity)
            }
            None => Err(Usage::new(format!(
                "--capacity {} must be a positive multiple of the block size, {block_size}",
                self.capacity
            ))),
        }
    }

    fn listen(&self, has_device: bool) -> anyhow::Result<TcpLinks> {
        let port = self.listen_port;
        let (host, bound) = match self.listen_address.as_deref() {
            Some(host) => (host, TcpLinks::bind((host.trim_matches(['[', ']']), port))),
            None if self.no_auth || has_device => ("every address", TcpLinks::bind_all(port)),
            None => ("127.0.0.1", TcpLinks::bind((Ipv4Addr::LOCALHOST, port))),
        };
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

fn block_size(text: &str) -> Result<u32, String> {
    let alignment = MemoryVolume::ALIGNMENT;
    let allowed = |size: &u32| (1..=MAX_TRANSFER).contains(size) && size.is_multiple_of(alignment);
    u32::try_from(units::size(text)?).ok().filter(allowed).ok_or_else(|| {
        format!("a block size is a multiple of {alignment}, from {alignment} to {MAX_TRANSFER}")
    })
}
