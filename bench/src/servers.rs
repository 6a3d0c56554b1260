//! zcstore's side of a comparison: fresh servers, and the clients that reach them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;

use anyhow::{Result, anyhow};
use serde_json::Value;
use tempfile::TempDir;
use zcstore_harness::nvme::{Controller, Host};
use zcstore_harness::{Deployment, FREE_PORT, Process, Wire};

use crate::load::{Load, Mix};
use crate::peers::spdk::nvmf::{self, Fabric};
use crate::rig::{Rig, Throughput, cpu_flag, figure};

/// How a client reaches a volume in memory.
#[derive(Clone, Copy)]
pub struct Setup {
    pub wire: Wire,
    pub is_relayed: bool,
    /// The target has its core, and the client and any relay share the host's.
    pub is_pinned: bool,
    pub is_encrypted: bool,
}

impl Setup {
    pub const fn direct(wire: Wire) -> Self {
        Self { wire, is_relayed: false, is_pinned: true, is_encrypted: false }
    }

    pub const fn relayed(wire: Wire) -> Self {
        Self { is_relayed: true, ..Self::direct(wire) }
    }

    /// What sets it apart in the name of a measure.
    pub fn name(self) -> &'static str {
        match self {
            Self { is_encrypted: true, .. } => "encrypted",
            Self { is_relayed: true, is_pinned: true, .. } => "relayed",
            Self { is_relayed: true, .. } => "relayed unpinned",
            Self { is_pinned: false, .. } => "unpinned",
            _ => "direct",
        }
    }

    /// The initiator's rate. Each run starts its own servers, so that it gets its own luck with
    /// memory placement, as the peers do.
    pub fn iops(self, rig: &Rig, load: Load) -> Result<f64> {
        Servers::start(rig, self, load)?.iops(rig, load)
    }
}

/// A running target, with or without a relay.
pub struct Servers {
    _relay: Option<Box<dyn std::any::Any>>,
    pub target: Process,
    /// The flags with which a client finds them.
    pub place: String,
    is_pinned: bool,
    _key: Option<TempDir>,
}

impl Servers {
    /// With a volume in memory that suits `load`.
    pub fn start<K>(rig: &Rig, setup: Setup, load: Load<K>) -> Result<Self> {
        let Setup { wire, is_relayed, is_pinned, is_encrypted } = setup;
        let _key = is_encrypted.then(zcstore_harness::tempdir).transpose()?;
        let key = _key.as_ref().map(|folder| new_key(rig, folder.path())).unwrap_or_default();
        let target = format!(
            "{} --block-size {} {key}",
            rig.target_flags(load.capacity, is_pinned),
            load.block_bytes()
        );
        if is_relayed {
            let relay = format!("{} {key}", cpu_flag(is_pinned, rig.host_cpu));
            let servers = Deployment::of(&rig.programs, wire, &target, &relay);
            let mut servers = Self::relayed(servers, is_pinned);
            servers._key = _key;
            return Ok(servers);
        }
        let mut servers = Self::direct(rig, wire, &target, is_pinned);
        (servers.place, servers._key) = (format!("{} {key}", servers.place), _key);
        Ok(servers)
    }

    /// A target with these flags.
    pub fn direct(rig: &Rig, wire: Wire, flags: &str, is_pinned: bool) -> Self {
        let mut servers = Self::by_default(rig, &format!("{} {flags}", wire.flags()));
        (servers.place, servers.is_pinned) =
            (format!("{} {}", servers.place, wire.flags()), is_pinned);
        servers
    }

    /// The same with no flag that a user need not give.
    pub fn by_default(rig: &Rig, flags: &str) -> Self {
        let flags = format!("{FREE_PORT} {flags}");
        let target = Process::spawn(&mut rig.programs.command("target_rdma", &flags));
        let place = format!("--target {}", target.address());
        Self { _relay: None, target, place, is_pinned: false, _key: None }
    }

    pub fn relayed(Deployment { relay, target, channel, .. }: Deployment, is_pinned: bool) -> Self {
        let place = format!("--command-channel-name {channel}");
        Self { _relay: Some(Box::new(relay)), target, place, is_pinned, _key: None }
    }

    /// The initiator's JSON result for a random load.
    pub fn benchmark(&self, rig: &Rig, load: Load<impl Into<Mix>>, more: &str) -> Value {
        let flags = format!(
            "{} --buffer-size {} --output-format json {more}",
            rig.load(load.kind, load.depth, self.is_pinned),
            load.bytes
        );
        Process::spawn(&mut self.client(rig, "initiator_comch", &flags)).wait().exited(0).json()
    }

    pub fn iops(&self, rig: &Rig, load: Load<impl Into<Mix>>) -> Result<f64> {
        figure(&self.benchmark(rig, load, ""), "/iops")
    }

    pub fn client(&self, rig: &Rig, program: &str, flags: &str) -> Command {
        rig.programs.command(program, &format!("{flags} {}", self.place))
    }
}

/// A target that is killed keeps its lock on Ceph, which holds up the next writer.
impl Drop for Servers {
    fn drop(&mut self) {
        self.target.stop();
    }
}

/// A target that serves its one volume to any NVMe host.
pub struct NvmeTarget {
    pub process: Process,
    /// As SPDK writes it.
    address: Value,
    /// On TCP, whatever the fabric.
    tcp_port: String,
    subsystem: String,
}

impl NvmeTarget {
    pub fn start(rig: &Rig, fabric: Fabric, volume_flags: &str) -> Result<Self> {
        let (tcp, rdma) = (nvmf::free_address(Fabric::Tcp)?, nvmf::free_address(Fabric::Rdma)?);
        let text = |address: &Value| {
            format!("{}:{}", address["traddr"], address["trsvcid"]).replace('"', "")
        };
        let (tcp_port, mut flags) =
            (text(&tcp), format!("{FREE_PORT} {volume_flags} --nvme-no-auth"));
        if fabric == Fabric::Rdma {
            flags += &format!(" --nvme-rdma {}", text(&rdma));
        }
        let process = Process::spawn(
            rig.programs.command("target_rdma", &flags).args(["--nvme-tcp", &tcp_port]),
        );
        process.address();
        let subsystem = Host::new("bench").find(&tcp_port, "default");
        Ok(Self {
            process,
            address: if fabric == Fabric::Tcp { tcp } else { rdma },
            tcp_port,
            subsystem,
        })
    }

    pub fn measure(&self, rig: &Rig, load: Load) -> Result<Throughput> {
        nvmf::perf(rig, load, &self.address, &self.subsystem, &self.process)
    }

    pub fn connect(&self, host: &Host) -> Result<Controller> {
        host.connect(&self.tcp_port, &self.subsystem)
            .map_err(|refusal| anyhow!("the host is refused: {refusal:?}"))
    }
}

impl Drop for NvmeTarget {
    fn drop(&mut self) {
        self.process.stop();
    }
}

/// Makes a key, and returns the flag that names it.
fn new_key(rig: &Rig, folder: &Path) -> String {
    let key = folder.join("key");
    Process::spawn(rig.programs.command("zcstore", "keygen").arg(&key)).wait().exited(0);
    format!("--psk-file {}", key.display())
}

/// `zcstore vhost` or `zcstore nbd`, and the servers behind it.
pub struct Export {
    pub process: Process,
    servers: Rc<Servers>,
    pub socket: PathBuf,
    _folder: TempDir,
}

impl Export {
    pub fn start(rig: &Rig, command: &str, servers: impl Into<Rc<Servers>>) -> Result<Self> {
        let servers = servers.into();
        let folder = zcstore_harness::tempdir()?;
        let socket = folder.path().join("socket");
        let flags = format!("{command} {}", cpu_flag(servers.is_pinned, rig.host_cpu));
        let process =
            Process::spawn(servers.client(rig, "zcstore", &flags).arg("--socket").arg(&socket));
        process.prints("ready");
        Ok(Self { process, servers, socket, _folder: folder })
    }

    /// Another on the same servers.
    pub fn beside(&self, rig: &Rig, command: &str) -> Result<Self> {
        Self::start(rig, command, self.servers.clone())
    }

    /// A VM's disk in memory.
    pub fn vhost(rig: &Rig, setup: Setup, load: Load) -> Result<Self> {
        Self::start(rig, "vhost", Servers::start(rig, setup, load)?)
    }
}

/// A killed export would keep its claim, and so keep the next run's out of a file.
impl Drop for Export {
    fn drop(&mut self) {
        self.process.stop();
    }
}
