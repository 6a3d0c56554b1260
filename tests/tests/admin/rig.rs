//! A target and a relay with admin sockets, and the files that they reload.

use std::fs;
use std::path::Path;

use rustix::process::Signal;
use serde_json::Value;
use zcstore_client::{Access, Disk, DiskOptions, Error};
use zcstore_harness::{
    BlockingIo, Deployment, Ended, Process, RelayRole, Route, Wire, private_host, wait_for,
};

use crate::nbd_client::{Client, FIXED_NEWSTYLE, NO_ZEROES, Negotiation};
use crate::site::{CALIBRATION, Site};

pub const MIB: u64 = 1 << 20;

/// `ann` has a volume in memory and a file, and `bob` shares the first.
pub const CONFIG: &str = r#"[[volume]]
name = "db"
memory = "4MiB"

[[volume]]
name = "disk"
file = "disk.img"
capacity = "2MiB"

[[tenant]]
name = "ann"
volumes = ["db", "disk"]

[[tenant]]
name = "bob"
volumes = ["db"]
"#;

pub struct Servers {
    pub relay: RelayRole,
    pub target: Process,
    pub site: Site,
    address: String,
    target_flags: String,
    /// A restarted target finds its claims there, if its files take no attributes.
    _state: tempfile::TempDir,
}

impl Servers {
    pub fn new() -> Self {
        Self::on(Wire::Shm, CONFIG)
    }

    pub fn on(route: impl Into<Route>, config: &str) -> Self {
        Self::start(route, Site::calibrated(config), &["ann", "bob"], ["", ""])
    }

    /// Each of `tenants` is a line of the relay's file. The flags are the target's and the relay's.
    pub fn start(
        route: impl Into<Route>,
        site: Site,
        tenants: &[&str],
        [target, relay]: [&str; 2],
    ) -> Self {
        let route = route.into();
        write_tenants(&site, tenants);
        let flags = |role, more| {
            format!(
                "{} --admin-socket {} --metrics-port 0 --control-timeout 60s {more}",
                route.wire.flags(),
                site.path(role)
            )
        };
        let state = zcstore_harness::tempdir().unwrap();
        let target_flags = format!(
            "{} {} --state-dir {}",
            flags("target", target),
            site.config_flag(),
            state.path().display()
        );
        let (target, address) = Deployment::start_target(&format!(
            "--listen-address {} --listen-port 0 {target_flags}",
            private_host()
        ));
        let relay = if route.is_direct {
            site.reach(route, &address, tenants)
        } else {
            let flags =
                format!("{} --tenant-file {}", flags("relay", relay), site.path("tenants.list"));
            RelayRole::of(site.relay(&address, &[], &flags), &site.channel("")).ready()
        };
        Self { relay, target, site, address, target_flags, _state: state }
    }

    pub fn restart_target(&mut self) {
        self.target.signal(Signal::KILL);
        self.target.wait();
        let (host, port) = self.address.split_once(':').unwrap();
        self.target = Deployment::start_target(&format!(
            "--listen-address {host} --listen-port {port} {}",
            self.target_flags
        ))
        .0;
    }

    /// Runs `zcstore admin` on the socket of `role`.
    pub fn admin(&self, role: &str, command: &str) -> Ended {
        admin(&self.site.path(role), command)
    }

    pub fn configure(&self, config: &str) {
        self.site.write("tenants.toml", format!("{config}{CALIBRATION}"));
    }

    /// Has the target reload this configuration.
    pub fn reload(&self, config: &str) -> Ended {
        self.configure(config);
        self.admin("target", "reload")
    }

    /// Has the relay reload these tenants.
    pub fn reload_relay(&self, tenants: &[&str]) -> Ended {
        write_tenants(&self.site, tenants);
        self.admin("relay", "reload")
    }

    pub fn connections(&self, role: &str) -> Vec<Value> {
        let listed = self.admin(role, "connections --output-format json").exited(0).json();
        listed["connections"].as_array().unwrap().clone()
    }

    /// The id of the target's only connection.
    pub fn only_connection(&self) -> u64 {
        wait_for("one connection", || match &self.connections("target")[..] {
            [only] => only["id"].as_u64(),
            _ => None,
        })
    }

    #[track_caller]
    pub fn connect(&self, tenant: &str, volume: &str) -> BlockingIo {
        BlockingIo::new(self.site.connect(tenant, volume).unwrap(), 4096)
    }

    pub fn open_disk(&self, tenant: &str, volume: &str, access: Access) -> Result<Disk, Error> {
        let mut options = DiskOptions::default();
        options.connection = self.site.options(tenant);
        (options.connection.volume, options.connection.access) = (Some(volume.into()), access);
        Disk::open(&options)
    }

    /// One of the tool's clients, as `ann`.
    pub fn tool(&self, flags: &str) -> Process {
        let flags = format!("{flags} --io-timeout 60s {}", self.site.client_flags("ann"));
        Process::start("zcstore", flags.split_whitespace())
    }

    /// An export of `disk` that may not be ready yet.
    pub fn export(&self, flags: &str) -> Process {
        self.tool(&format!(
            "nbd --volume disk --metrics-port 0 --socket {} {flags}",
            self.site.path("nbd")
        ))
    }

    pub fn nbd_client(&self) -> Client {
        Negotiation::new(Path::new(&self.site.path("nbd")), FIXED_NEWSTYLE | NO_ZEROES).go()
    }

    pub fn file_bytes(&self, name: &str) -> u64 {
        fs::metadata(self.site.path(name)).unwrap().len()
    }
}

fn write_tenants(site: &Site, tenants: &[&str]) {
    let line = |tenant: &&str| {
        format!("{tenant},channel={}\n", site.channel(tenant.split(',').next().unwrap()))
    };
    site.write("tenants.list", tenants.iter().map(line).collect::<String>());
}

pub fn admin(socket: &str, command: &str) -> Ended {
    Process::start("zcstore", format!("admin --socket {socket} {command}").split_whitespace())
        .wait()
}

pub fn host_name() -> String {
    fs::read_to_string("/proc/sys/kernel/hostname").unwrap().trim().into()
}

/// Makes a key in place of any that has this name, and returns what it is called.
pub fn keygen(site: &Site, name: &str) -> String {
    let _ = fs::remove_file(site.path(name));
    Process::start("zcstore", ["keygen", &site.path(name)]).wait().exited(0);
    zcstore_cli::read_key(Path::new(&site.path(name))).unwrap().name().to_string()
}

#[track_caller]
pub fn assert_works(io: &mut BlockingIo) {
    let data = [fastrand::u8(1..); 4096];
    io.write(0, &data).unwrap();
    assert_eq!(io.read(0, 4096).unwrap(), data);
}

/// Waits until a connection has ended, and returns why.
#[track_caller]
pub fn end_of(io: &mut BlockingIo) -> Error {
    wait_for("the connection to end", || io.read(0, 4096).err())
}

/// Asserts the lines that a command has printed.
#[track_caller]
pub fn assert_prints(ended: Ended, lines: &[&str]) {
    assert_eq!(ended.exited(0).stdout.lines().collect::<Vec<_>>(), lines);
}
