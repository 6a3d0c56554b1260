//! A folder with a configuration, and the servers that run on it.

use std::collections::HashMap;
use std::fs;
use std::sync::Mutex;

use serde_json::Value;
use tempfile::TempDir;
use zcstore_client::{Connection, Error, Options};
use zcstore_harness::{
    Deployment, Ended, FREE_PORT, Process, RelayRole, Route, client_options, unique_channel,
};

pub const BRIEF: &str = "--run-limit-operation-count 10";

/// Two tenants with volumes of their own, and one that only `ann` may write.
pub const NEIGHBOURS: &str = r#"
volume = [
  { name = "db", memory = "1MiB" },
  { name = "payroll", memory = "2MiB" },
  { name = "library", memory = "3MiB" },
]
tenant = [
  { name = "ann", volumes = ["db", "library"] },
  { name = "bob", volumes = ["payroll"], read_only_volumes = ["library"] },
]
"#;

/// A model of the device of volume `db`, which spares a target measuring it.
pub const CALIBRATION: &str = r#"
[[calibration]]
volume = "db"
read = { request_ns = 1000, kib_ns = 100 }
write = { request_ns = 2000, kib_ns = 200 }
curve = [
  { window_us = 30, p95_latency_us = 50, load_percent = 80 },
  { window_us = 220, p95_latency_us = 400, load_percent = 100 },
]
"#;

/// The files and channels of one test. No program runs in its folder.
pub struct Site {
    folder: TempDir,
    channels: String,
    /// The flags of each tenant whose clients are direct.
    direct: Mutex<HashMap<String, String>>,
}

impl Site {
    pub fn new(config: &str) -> Self {
        let site = Self {
            folder: zcstore_harness::tempdir().unwrap(),
            channels: unique_channel(),
            direct: Mutex::default(),
        };
        site.write("tenants.toml", config);
        site
    }

    pub fn calibrated(config: &str) -> Self {
        Self::new(&format!("{config}{CALIBRATION}"))
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.folder.path().display())
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> String {
        fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    pub fn files(&self) -> Vec<String> {
        let name =
            |it: std::io::Result<fs::DirEntry>| it.unwrap().file_name().display().to_string();
        let mut names: Vec<_> = fs::read_dir(&self.folder).unwrap().map(name).collect();
        names.sort();
        names
    }

    pub fn config_flag(&self) -> String {
        format!("--config {}", self.path("tenants.toml"))
    }

    /// Runs a target that ends by itself.
    pub fn run_target(&self, flags: &str) -> Ended {
        let flags = format!("{FREE_PORT} {} {flags}", self.config_flag());
        Process::start("target_rdma", flags.split_whitespace()).wait()
    }

    pub fn channel(&self, tenant: &str) -> String {
        format!("{}-{tenant}", self.channels)
    }

    /// A relay that may not be ready yet. Each of `tenants` is a value for `--tenant`.
    pub fn relay(&self, address: &str, tenants: &[&str], flags: &str) -> Process {
        let flag = |tenant: &&str| {
            let channel = self.channel(tenant.split(',').next().unwrap());
            format!(" --tenant {tenant},channel={channel}")
        };
        let tenants: String = tenants.iter().map(flag).collect();
        let flags = format!("--storage-server {address} {flags}{tenants}");
        Process::start("comch_to_rdma", flags.split_whitespace())
    }

    /// The same, unless the route is direct. The tenants' clients then go to `address` from now on.
    pub fn reach(&self, route: Route, address: &str, tenants: &[&str]) -> RelayRole {
        let flags = route.wire.flags();
        if !route.is_direct {
            return RelayRole::of(self.relay(address, tenants, &flags), &self.channel(""));
        }
        let role = RelayRole::direct(&[address], &flags);
        for tenant in tenants {
            let (name, key) = tenant.split_once(',').unwrap_or((tenant, ""));
            let key = key.replace("psk-file=", "--psk-file ");
            let flags = format!("{} --tenant {name} {key}", role.client_flags());
            self.direct.lock().unwrap().insert(name.into(), flags);
        }
        role
    }

    /// The flags that make a client one of this tenant's.
    pub fn client_flags(&self, tenant: &str) -> String {
        let direct = self.direct.lock().unwrap().get(tenant).cloned();
        direct.unwrap_or_else(|| format!("--command-channel-name {}", self.channel(tenant)))
    }

    pub fn options(&self, tenant: &str) -> Options {
        client_options(&self.client_flags(tenant))
    }

    /// A target that is ready, and its address.
    pub fn target(&self, flags: &str) -> (Process, String) {
        Deployment::start_target(&format!("{FREE_PORT} {} {flags}", self.config_flag()))
    }

    /// A relay and its target, both ready, and both given `flags`.
    pub fn serve(&self, tenants: &[&str], flags: &str) -> [Process; 2] {
        let (target, address) = self.target(flags);
        let relay = self.relay(&address, tenants, flags);
        relay.prints("ready");
        [relay, target]
    }

    pub fn initiator(&self, tenant: &str, flags: &str) -> Process {
        let flags = format!("{} {flags}", self.client_flags(tenant));
        Process::start("initiator_comch", flags.split_whitespace())
    }

    pub fn connect(&self, tenant: &str, volume: &str) -> Result<Connection, Error> {
        let mut options = self.options(tenant);
        options.volume = Some(volume.into());
        Connection::open(&options)
    }

    pub fn status(&self, tenant: &str, flags: &str) -> Ended {
        let flags = format!("status {} {flags}", self.client_flags(tenant));
        Process::start("zcstore", flags.split_whitespace()).wait().exited(0)
    }

    /// The status of a tenant's first volume.
    pub fn activity(&self, tenant: &str) -> Value {
        self.status(tenant, "--interval 10ms --output-format json").json()["volumes"][0].take()
    }
}
