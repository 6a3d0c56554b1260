//! A target with a pool in a folder.

use std::fs;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};

use rustix::process::Signal;
use tempfile::TempDir;
use zcstore_harness::{
    Ended, FileSystem, Process, RelayRole, Route, Wire, private_host, tempdir, unique_channel,
};

use crate::site::Site;

/// Its numbers do not matter, and save measuring the disk.
pub const CALIBRATION: &str = "[[calibration]]\nvolume = 'vms/'\nread = { request_ns = 1000, kib_ns = 100 }\n\
    write = { request_ns = 2000, kib_ns = 200 }\n\
    curve = [{ window_us = 220, p95_latency_us = 400, load_percent = 100 }]\n";

pub struct Folder {
    pub relay: RelayRole,
    target: Mutex<Process>,
    pub address: String,
    target_flags: String,
    pub pool: PathBuf,
    files: TempDir,
    _mounted: Option<FileSystem>,
}

/// A tenant's way to a [`Folder`].
pub struct Tenant<'a>(pub &'a Folder, pub &'a str);

impl Folder {
    pub fn new(route: impl Into<Route>) -> Self {
        Self::start_with(route.into(), None, None)
    }

    /// On a file system of its own.
    pub fn on(kind: &str) -> Self {
        Self::start_with(Wire::Tcp.direct(), Some(FileSystem::new(kind, 400 << 20)), None)
    }

    /// With a configuration, beside which are the folders `vms` and `other`.
    pub fn configured(config: &str) -> Self {
        Self::start_with(Wire::Tcp.direct(), None, Some(config))
    }

    fn start_with(route: Route, _mounted: Option<FileSystem>, config: Option<&str>) -> Self {
        let files = tempdir().unwrap();
        let pool = _mounted.as_ref().map_or(files.path(), |mounted| &mounted.path).join("vms");
        for folder in [&pool, &files.path().join("other")] {
            fs::create_dir(folder).unwrap();
        }
        let base = files.path().display();
        let storage = match config {
            Some(config) => fs::write(files.path().join("config"), config)
                .map(|()| format!("--config {base}/config"))
                .unwrap(),
            None => format!("--pool vms={}", pool.display()),
        };
        let target_flags = format!(
            "{storage} --state-dir {base}/state --admin-socket {base}/admin --metrics-port 0 \
             --control-timeout 60s {} --listen-address {}",
            route.wire.flags(),
            private_host()
        );
        let target = start_target(&target_flags, "0");
        let address = target.address();
        let relay = RelayRole::start(route, &[&address], &unique_channel(), "").ready();
        Self { relay, target: target.into(), address, target_flags, pool, files, _mounted }
    }

    pub fn target(&self) -> MutexGuard<'_, Process> {
        self.target.lock().unwrap()
    }

    pub fn admin(&self, command: &str) -> Ended {
        Process::start(
            "zcstore",
            format!("admin --socket {} {command}", self.path("admin")).split(' '),
        )
        .wait()
    }

    pub fn reload(&self, config: &str, flags: &str) -> Ended {
        fs::write(self.path("config"), config).unwrap();
        self.admin(format!("reload {flags}").trim())
    }
}

fn start_target(flags: &str, port: &str) -> Process {
    Process::start("target_rdma", flags.split_whitespace().chain(["--listen-port", port]))
}

impl Site for Folder {
    fn flags(&self) -> String {
        self.relay.client_flags().into()
    }

    fn path(&self, name: &str) -> String {
        self.files.path().join(name).display().to_string()
    }

    fn restart(&self) {
        let mut target = self.target();
        target.signal(Signal::KILL);
        target.wait();
        *target = start_target(&self.target_flags, self.address.split_once(':').unwrap().1);
        target.address();
    }

    fn stored(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.pool).unwrap();
        let mut names =
            Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
        names.sort();
        names
    }
}

impl Site for Tenant<'_> {
    fn flags(&self) -> String {
        format!("{} --tenant {}", self.0.flags(), self.1)
    }

    fn path(&self, name: &str) -> String {
        self.0.path(name)
    }

    fn restart(&self) {
        self.0.restart();
    }

    fn stored(&self) -> Vec<String> {
        self.0.stored()
    }
}
