//! An export on its servers, and a guest that uses it.

mod guest;

use std::path::PathBuf;

use rustix::process::Signal;
use zcstore_harness::{Process, Route};

pub use self::guest::*;
use crate::rig::{Folder, Rig};

pub struct Export {
    pub process: Process,
    pub rig: Rig,
    pub flags: String,
    volume: String,
    /// For a socket whose path is short enough. A boot would empty it, so the state file is in the
    /// rig's folder.
    folder: Folder,
}

impl Export {
    pub fn new(route: impl Into<Route>, volume: &str, flags: &str) -> Self {
        let route = route.into();
        let wire = route.wire;
        let [target, client] = wire
            .target_and_client_devices()
            .map_or([wire.flags(), String::new()], |it| it.map(|it| format!("-d {it}")));
        let (volume, folder) = (format!("{volume} {target}"), Folder::under("/tmp"));
        let rig = Rig::with(route, Folder::new(), &volume);
        // An emulated guest is slow, so only a test that asks for a timeout meets one.
        let timeout = if flags.contains("--io-timeout") { "" } else { "--io-timeout 60s" };
        let flags = format!(
            "vhost --socket {} --metrics-port 0 {client} {timeout} {flags}",
            folder.path("socket").display()
        );
        let process = Process::spawn(&mut rig.tool(&flags));
        process.prints("ready");
        Self { process, rig, flags, volume, folder }
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path("socket")
    }

    pub fn has_state_file(&self) -> bool {
        self.state_file().is_some()
    }

    pub fn state_file(&self) -> Option<PathBuf> {
        let name = self.rig.folder.names().into_iter().find(|name| name.ends_with(".state"))?;
        Some(self.rig.folder.path(&name))
    }

    /// Starts a successor, which need not be ready yet. Returns how the predecessor has ended.
    pub fn replace(&mut self, signal: Signal) -> zcstore_harness::Ended {
        self.process.signal(signal);
        let ended = self.process.wait();
        self.start_successor();
        ended
    }

    pub fn start_successor(&mut self) {
        self.process = Process::spawn(&mut self.command());
    }

    pub fn command(&self) -> std::process::Command {
        self.rig.tool(&self.flags)
    }

    pub fn restart_target(&mut self) {
        self.rig.restart_target(&self.volume);
    }

    /// The value of `zcstore_export_NAME_total`.
    pub fn counter(&self, name: &str) -> u64 {
        self.process.metric(&format!("zcstore_export_{name}_total")).unwrap() as u64
    }
}

impl Backend for Export {
    fn ready_socket(&self) -> PathBuf {
        self.process.prints("ready");
        self.socket()
    }
}
