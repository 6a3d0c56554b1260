//! `zcstore nbd`, through a client that shares no code with it.

mod client;
mod departure;
mod device_events;
mod extensions;
mod forced;
mod lasting;
mod lifecycle;
mod model;
mod negotiation;
mod read_only;
mod reboot;
mod recovery;
mod restart;
mod shared;
mod state;
mod transmission;

use std::path::PathBuf;

use zcstore_harness::Process;

use self::client::{Client, Negotiation};
use crate::rig::{Folder, Rig};

struct Export {
    process: Process,
    folder: Folder,
}

impl Export {
    fn new(rig: &Rig, flags: &str) -> Self {
        Self::by(rig.servers.relay.client_flags(), flags)
    }

    fn on(channel: &str, flags: &str) -> Self {
        Self::by(&format!("--command-channel-name {channel}"), flags)
    }

    /// `way` are the flags that say how to reach the target.
    fn by(way: &str, flags: &str) -> Self {
        // The path of a socket must be short.
        let folder = Folder::under(std::env::temp_dir());
        let process = Self::start(&folder, way, flags);
        process.prints("ready");
        Self { process, folder }
    }

    /// One that may not be ready yet.
    fn start(folder: &Folder, way: &str, flags: &str) -> Process {
        let flags = format!("nbd --socket socket {way} {flags}");
        Process::spawn(&mut folder.command("zcstore", &flags))
    }

    fn socket(&self) -> PathBuf {
        self.folder.path("socket")
    }

    fn haggle(&self) -> Negotiation {
        Negotiation::new(&self.socket(), client::FIXED_NEWSTYLE | client::NO_ZEROES)
    }

    fn client(&self) -> Client {
        self.haggle().go()
    }
}
