//! `zcstore doctor`: which transports can work here, and what stops the others.

mod acceptance;
mod ceph;
mod checks;
mod trial;

use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;

use anyhow::{Context, bail};
use clap::Args;
use zcstore_cli::units::{self, format_size};
use zcstore_cli::{Usage, transport_name};
use zcstore_os::{Doing, Memory, MemoryFile, PacketListener, SocketName, host};
use zcstore_protocol::control::Transport;
use zcstore_verbs::inventory::{DeviceEntry, Inventory};
use zcstore_verbs::{
    Device, Domain, Limits, MEMLOCK_FIX, PeerAccess, Purpose, QueuePair, QueuePairConfig,
    Registration, memlock_limit,
};

use crate::connect::ConnectFlags;

/// Locked memory that a server needs for its queues, besides a volume or a region.
const QUEUE_ALLOWANCE: u64 = 1 << 20;

const EXAMPLES: &str = "\
Examples:
  # Report on this machine
  zcstore doctor

  # Fail unless RDMA works, with enough lockable memory for a 1 GiB volume
  zcstore doctor --require verbs --capacity 1G

  # Test a running relay and target; overwrites 32 MiB of a scratch volume
  zcstore doctor --test --report report.txt

  # Test a target with no relay
  zcstore doctor --test --target storage:7420 --psk-file zcstore.key";

#[derive(Debug, Args)]
#[command(mut_arg("device", |flag| flag.help(
    "Check only this RDMA or DOCA device (a name, interface or PCI address); also used by --test"
)))]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// Exit with status 1 if this transport is unusable; may be repeated
    #[arg(long, value_name = "TRANSPORT", value_parser = transport_name())]
    require: Vec<Transport>,

    /// Check that this much memory can be locked for RDMA
    ///
    /// For a target, give the size of its volume in memory. For a relay or a direct client, give
    /// the total memory that clients register. With --test, this is also the size of the largest memory region that
    /// the test registers.
    #[arg(long, value_name = "SIZE", default_value = target_rdma::DEFAULT_CAPACITY)]
    #[arg(value_parser = units::size)]
    capacity: u64,

    /// Also write the output to this file, for a bug report; the file holds no keys and no volume
    /// data
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,

    #[command(flatten)]
    ceph: ceph::Flags,

    /// Test I/O through a running relay or to a --target, and exit with status 1 if any check fails
    ///
    /// The test overwrites the first 32 MiB of a scratch volume. It only reads any other volume,
    /// unless --allow-overwrite is given.
    #[arg(long, help_heading = "Acceptance test")]
    test: bool,

    /// Let --test overwrite the first 32 MiB of a volume that stores data
    #[arg(long, requires = "test", help_heading = "Acceptance test")]
    allow_overwrite: bool,

    #[command(flatten, next_help_heading = "Acceptance test")]
    connect: ConnectFlags,
}

/// Standard output, and the report's file if there is one.
struct Output(Option<File>);

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.iter_mut().try_for_each(|file| file.write_all(bytes)).doing("write the report")?;
        io::stdout().write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let connection = flags.connect.options()?;
    if connection.direct.is_some() && !flags.test {
        bail!(Usage::new("--target is used only by the acceptance test; add --test"));
    }
    let create = |path: &PathBuf| {
        File::create(path).with_context(|| format!("cannot create {}", path.display()))
    };
    let mut output = Output(flags.report.as_ref().map(create).transpose()?);
    let inventory = Inventory::default();
    let mut report = String::from("Transports\n");
    let mut missing = Vec::new();
    for transport in Transport::ALL {
        let obstacles: Vec<String> = match transport {
            Transport::Shm => try_shm().err().iter().map(ToString::to_string).collect(),
            Transport::Tcp => try_tcp().err().iter().map(ToString::to_string).collect(),
            Transport::Verbs => verbs_obstacles(&inventory, flags),
            Transport::Doca => {
                Vec::from_iter(doca::obstacle(flags.connect.fabric.device.as_deref()))
            }
        };
        writeln!(
            report,
            "  {transport:<6} {}",
            if obstacles.is_empty() { "ok" } else { "unusable" }
        )?;
        for obstacle in &obstacles {
            writeln!(report, "         {obstacle}")?;
        }
        if !obstacles.is_empty() && flags.require.contains(&transport) {
            missing.push(transport.name().to_owned());
        }
    }

    let devices = inventory.devices();
    writeln!(report, "RDMA devices{}", if devices.is_empty() { ": none" } else { "" })?;
    for device in &devices {
        describe(device, &mut report)?;
    }
    doca::describe(&mut report)?;
    writeln!(report, "Memlock limit: {}", memlock_limit().map_or("none".into(), format_size))?;
    match zcstore_ublk::Driver::open() {
        Ok(_) => writeln!(report, "ublk: ok")?,
        Err(error) => writeln!(report, "ublk: unusable: {error}")?,
    }
    let system = rustix::system::uname();
    let [kernel, machine] = [system.release(), system.machine()].map(|it| it.to_string_lossy());
    writeln!(
        report,
        "Versions: zcstore {}, Linux {kernel} on {machine}",
        zcstore_cli::VERSION_LINE
    )?;
    output.write_all(report.as_bytes())?;
    // After the rest has been printed, since a cluster that is away takes seconds to tell.
    missing.extend(ceph::examine(&flags.ceph, &mut output)?);

    if flags.test {
        flags.connect.log.start_quietly();
        let settings = acceptance::Settings {
            connection,
            may_overwrite: flags.allow_overwrite,
            region_bytes: flags.capacity,
        };
        acceptance::run(settings, &mut output)?;
    }

    if !missing.is_empty() {
        bail!("required, but unusable: {}", missing.join(", "));
    }
    Ok(())
}

fn try_shm() -> io::Result<()> {
    Memory::shared(&MemoryFile::create("zcstore-doctor", host::page_bytes())?)?;
    let name = format!("zcstore-doctor/{:x}", u64::from_le_bytes(host::random()?));
    PacketListener::bind(SocketName::Abstract(name)).map(drop)
}

fn try_tcp() -> io::Result<()> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map(drop).doing("listen on loopback")
}

/// Everything that is wrong at once, so that it takes one round of fixing.
fn verbs_obstacles(inventory: &Inventory, flags: &Flags) -> Vec<String> {
    let mut obstacles = Vec::from_iter(Device::check_library().err().map(|it| it.to_string()));
    let wanted = flags.connect.fabric.device.as_deref();
    let port =
        inventory.find(wanted).and_then(|entry| Ok((entry.port(None, wanted)?.number, entry)));
    match port {
        Err(obstacle) => obstacles.push(obstacle.to_string()),
        Ok((port, entry)) if obstacles.is_empty() => {
            obstacles.extend(try_device(&entry, port).err().map(|it| it.to_string()));
        }
        Ok(_) => {}
    }
    let needed = flags.capacity.saturating_add(QUEUE_ALLOWANCE);
    if let Some(limit) = memlock_limit().filter(|&limit| limit < needed) {
        obstacles.push(format!(
            "memlock limit too low: it is {}, and a --capacity of {} needs {}; {MEMLOCK_FIX}",
            format_size(limit),
            format_size(flags.capacity),
            format_size(needed),
        ));
    }
    obstacles
}

/// Does what a server would, short of connecting.
fn try_device(entry: &DeviceEntry, port: u8) -> anyhow::Result<()> {
    let domain = Domain::new(&Device::open(entry)?)?;
    Registration::new(&domain, Memory::private(host::page_bytes())?, Purpose::Staging)?;
    QueuePair::new(
        &domain,
        QueuePairConfig {
            port,
            pkey_index: 0,
            sends: 1,
            receives: 1,
            max_message: 0,
            peer_access: PeerAccess::None,
        },
    )?;
    Ok(())
}

fn describe(entry: &DeviceEntry, report: &mut String) -> std::fmt::Result {
    let node = entry.numa_node.map(|node| format!(", NUMA node {node}")).unwrap_or_default();
    writeln!(report, "  {entry}{node}")?;
    let device = Device::open(entry).ok();
    if let Some(Limits { work_requests, completions, reads_issued, reads_served }) =
        device.as_ref().map(|it| it.limits())
    {
        let firmware = entry.firmware.as_deref().unwrap_or("none");
        writeln!(
            report,
            "    firmware {firmware}, {work_requests} work requests and {completions} completions a queue, \
             READ depth {reads_issued} out and {reads_served} in"
        )?;
    }
    for port in &entry.ports {
        let settings = device.as_ref().and_then(|device| device.port(port.number).ok());
        let mtu = settings.map_or("unknown".into(), |it| it.mtu.to_string());
        let layer = if port.is_ethernet { "Ethernet" } else { "InfiniBand" };
        write!(report, "    port {}: {}, {layer}, MTU {mtu}", port.number, port.state)?;
        match settings.filter(|_| !port.is_ethernet) {
            Some(settings) => writeln!(report, ", LID {}", settings.lid)?,
            None => writeln!(report)?,
        }
        for gid in &port.gids {
            let interface = gid.interface.as_deref().unwrap_or_default();
            let line = format!("GID {:<3} {:<10} {} {interface}", gid.index, gid.kind, gid.ip());
            writeln!(report, "      {}", line.trim_end())?;
        }
    }
    Ok(())
}

#[cfg(feature = "doca")]
mod doca;

#[cfg(not(feature = "doca"))]
mod doca {
    pub fn obstacle(_: Option<&str>) -> Option<String> {
        Some(zcstore_cli::NO_DOCA.into())
    }

    pub fn describe(_: &mut String) -> std::fmt::Result {
        Ok(())
    }
}
