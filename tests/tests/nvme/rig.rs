//! A target with two NVMe ports, and the files that it reads.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;
use zcstore_harness::nvme::{Controller, Host};
use zcstore_harness::{Ended, Process, binary, private_host, wait_for};

pub const MIB: usize = 1 << 20;

/// Both hosts have both volumes.
pub const CONFIG: &str = r#"
[[volume]]
name = "memory"
memory = "40MiB"

[[volume]]
name = "file"
file = "disk.img"
capacity = "40MiB"

[[nvme_host]]
nqn = "nqn.2014-08.org.example:ann"
no_auth = true

[[nvme_host]]
nqn = "nqn.2014-08.org.example:bob"
no_auth = true
"#;

pub fn ann() -> Host {
    Host::new("ann")
}

pub fn bob() -> Host {
    Host::new("bob")
}

pub struct Site(TempDir);

impl Site {
    pub fn new(config: &str) -> Self {
        let site = Self(zcstore_harness::tempdir().unwrap());
        fs::create_dir(site.path("pool")).unwrap();
        site.write("target.toml", config);
        site
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// Only its owner can read it, as a key needs.
    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o600)).unwrap();
    }

    pub fn run(&self, program: &str, arguments: &str) -> Process {
        let mut command = Command::new(binary(program));
        command.current_dir(&self.0).env("STATE_DIRECTORY", self.path("state"));
        Process::spawn(command.args(arguments.split_whitespace()))
    }
}

pub struct Target {
    pub process: Process,
    pub ports: [String; 2],
    pub site: Site,
    flags: String,
    host: String,
}

impl Target {
    pub fn new() -> Self {
        Self::start(Site::new(CONFIG), "")
    }

    pub fn start(site: Site, flags: &str) -> Self {
        let host = private_host();
        let ports = [4420, 4421].map(|port| format!("{host}:{port}"));
        let flags = format!(
            "--config target.toml --admin-socket admin.sock --metrics-port 0 --listen-address {host} \
             --nvme-tcp {} --nvme-tcp {} {flags}",
            ports[0], ports[1]
        );
        let process = site.run("target_rdma", &flags);
        process.address();
        Self { process, ports, site, flags, host }
    }

    /// Ends it, runs `meanwhile`, and starts it again.
    pub fn restart(&mut self, signal: Signal, meanwhile: impl FnOnce(&Site)) {
        self.process.signal(signal);
        self.process.wait();
        meanwhile(&self.site);
        self.process = self.site.run("target_rdma", &self.flags);
        self.process.address();
    }

    pub fn subsystem(&self, volume: &str) -> String {
        ann().find(&self.ports[0], volume)
    }

    #[track_caller]
    pub fn connect(&self, host: &Host, port: usize, volume: &str) -> Controller {
        host.connect(&self.ports[port], &host.find(&self.ports[port], volume)).unwrap()
    }

    #[track_caller]
    pub fn refusal(&self, host: &Host, volume: &str) -> u16 {
        host.refusal(&self.ports[0], &self.subsystem(volume))
    }

    pub fn admin(&self, command: &str) -> Ended {
        self.site.run("zcstore", &format!("admin --socket admin.sock {command}")).wait()
    }

    /// One of zcstore's own clients.
    pub fn tool(&self, command: &str) -> Ended {
        self.site.run("zcstore", &format!("{command} --target {}:7420", self.host)).wait()
    }

    /// Waits until it has this many connections and each has been admitted, and returns them.
    pub fn connections(&self, count: usize) -> Vec<Value> {
        wait_for("the connections", || {
            let listed = self.admin("connections --output-format json").exited(0).json();
            let rows = listed["connections"].as_array()?.clone();
            let is_settled = |row: &Value| row["state"] == "open" || row["state"] == "standby";
            (rows.len() == count && rows.iter().all(is_settled)).then_some(rows)
        })
    }
}
