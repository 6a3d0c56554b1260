//! The cluster's processes.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Sender};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use zcstore_os::spawn_thread;

pub struct Daemons {
    running: BTreeMap<String, Child>,
    /// The kernel kills a daemon when the thread that started it ends. So one thread starts them all,
    /// and lasts as long as this.
    launcher: Sender<(Command, Sender<io::Result<Child>>)>,
}

impl Daemons {
    pub fn new() -> Result<Self> {
        let (launcher, commands) = mpsc::channel::<(Command, Sender<_>)>();
        spawn_thread("launcher", move || {
            commands.into_iter().for_each(|(mut command, tell)| drop(tell.send(command.spawn())))
        })?;
        Ok(Self { running: BTreeMap::new(), launcher })
    }

    pub fn start(&mut self, name: &str, folder: &Path) -> Result<()> {
        self.running.remove(name).into_iter().for_each(stop);
        let (kind, id) = name.split_once('.').context("a daemon's name is like osd.0")?;
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL", &format!("ceph-{kind}"), "-f", "-i", id]);
        command.env("CEPH_CONF", folder.join("ceph.conf")).env_remove("CEPH_ARGS");
        // Ctrl-C must not reach it while clients still drain through it.
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let (tell, told) = mpsc::channel();
        self.launcher.send((command, tell)).ok().context("the launcher has gone")?;
        self.running
            .insert(name.into(), told.recv()?.context("cannot run setpriv; install util-linux")?);
        Ok(())
    }

    pub fn signal(&self, name: &str, signal: Signal) -> Result<()> {
        let daemon = self.running.get(name).with_context(|| format!("there is no {name}"))?;
        Ok(kill_process(Pid::from_child(daemon), signal)?)
    }
}

impl Drop for Daemons {
    fn drop(&mut self) {
        std::mem::take(&mut self.running).into_values().for_each(stop);
    }
}

fn stop(mut daemon: Child) {
    // It may have ended already.
    let _ = daemon.kill().and_then(|()| daemon.wait());
}
