//! A throw-away Ceph cluster on one machine, from the installed Ceph programs. It needs no root.
//!
//! It has monitors, one manager and four OSDs in files. The pool `rbd` keeps three copies. The
//! pool `ec` is erasure-coded as 2+1, and holds the data of images that name it as `--data-pool`.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod daemons;
mod setup;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::Value;

use self::daemons::Daemons;

/// One more than a pool needs, so that there is somewhere to rebuild to.
pub const OSDS: usize = 4;

/// A running cluster. Its daemons end with it, and with this process.
pub struct Cluster {
    folder: PathBuf,
    daemons: Daemons,
}

impl Cluster {
    /// Starts one that keeps its files in `folder`, which must be empty, and listens on `address`.
    /// `settings` are more lines for its configuration.
    pub fn start(folder: &Path, address: &str, settings: &str) -> Result<Self> {
        Self::start_with_monitors(&["a"], folder, address, settings)
    }

    /// The same, with a monitor for each of these ids in place of `mon.a` alone.
    pub fn start_with_monitors(
        ids: &[&str],
        folder: &Path,
        address: &str,
        settings: &str,
    ) -> Result<Self> {
        let mut cluster = Self { folder: std::path::absolute(folder)?, daemons: Daemons::new()? };
        cluster.set_up(ids, address, settings)?;
        cluster.wait_until_clean(OSDS, || true)?;
        Ok(cluster)
    }

    /// Its `ceph.conf`.
    pub fn configuration(&self) -> PathBuf {
        self.folder.join("ceph.conf")
    }

    /// A command for one of Ceph's programs, on this cluster.
    pub fn command<'a>(
        &self,
        program: &str,
        arguments: impl IntoIterator<Item = &'a str>,
    ) -> Command {
        let mut command = Command::new(program);
        command.env("CEPH_CONF", self.configuration()).env_remove("CEPH_ARGS");
        command.args(arguments).stdin(Stdio::null());
        command
    }

    /// Runs one of Ceph's programs on it, and returns what that printed.
    pub fn run<'a>(
        &self,
        program: &str,
        arguments: impl IntoIterator<Item = &'a str>,
    ) -> Result<String> {
        let mut command = self.command(program, arguments);
        let output = command.output().with_context(|| {
            format!(
                "cannot run {program}; install Ceph, as Debian's ceph-mon, ceph-mgr, ceph-osd and \
                 ceph-common"
            )
        })?;
        ensure!(
            output.status.success(),
            "{command:?} failed: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }

    /// Runs `ceph`. The arguments are given as on a command line, without quoting.
    pub fn ceph(&self, arguments: &str) -> Result<String> {
        self.run("ceph", ["--connect-timeout=60"].into_iter().chain(arguments.split_whitespace()))
    }

    /// The same for `rbd`.
    pub fn rbd(&self, arguments: &str) -> Result<String> {
        self.run("rbd", arguments.split_whitespace())
    }

    /// Sends a signal to a daemon, such as `osd.0` or `mon.a`.
    pub fn signal(&self, daemon: &str, signal: Signal) -> Result<()> {
        self.daemons.signal(daemon, signal)
    }

    /// Starts a daemon, in place of any that has its name.
    pub fn start_daemon(&mut self, daemon: &str) -> Result<()> {
        self.daemons.start(daemon, &self.folder)
    }

    /// Waits until this many OSDs are up and in, and hold every copy of everything. It gives up when
    /// `is_wanted` no longer holds.
    pub fn wait_until_clean(&self, osds: usize, is_wanted: impl Fn() -> bool) -> Result<()> {
        const TIMEOUT: Duration = Duration::from_secs(600);
        let start = Instant::now();
        loop {
            let map: Value = serde_json::from_str(&self.ceph("osd dump --format json")?)?;
            // The manager answers this, once it has started.
            let groups = self
                .ceph("pg dump pgs --format json")
                .and_then(|it| Ok(serde_json::from_str::<Value>(&it)?))
                .unwrap_or_default();
            let serving = map["osds"]
                .as_array()
                .into_iter()
                .flatten()
                .filter(|it| it["up"] == 1 && it["in"] == 1);
            let up: Vec<_> = serving.map(|it| &it["osd"]).collect();
            // A group's report can be older than the map, and then still names an OSD that has gone.
            let is_clean = |group: &Value| {
                group["state"].as_str().is_some_and(|it| it.starts_with("active+clean"))
                    && group["acting"]
                        .as_array()
                        .is_some_and(|it| it.len() == 3 && it.iter().all(|osd| up.contains(&osd)))
            };
            let is_mapped =
                up.len() == osds && map["pg_temp"].as_array().is_some_and(Vec::is_empty);
            if is_mapped
                && groups["pg_stats"]
                    .as_array()
                    .is_some_and(|it| !it.is_empty() && it.iter().all(is_clean))
            {
                return Ok(());
            }
            ensure!(is_wanted(), "the wait for the cluster was interrupted");
            ensure!(
                start.elapsed() < TIMEOUT,
                "the cluster is not clean after {TIMEOUT:?}:\n{}",
                self.ceph("health detail")?
            );
            std::thread::sleep(Duration::from_secs(1));
        }
    }
}
