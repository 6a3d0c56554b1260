//! Servers of either release, which can be replaced by the other's, and a folder to run in.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use tempfile::TempDir;
use zcstore_harness::{Ended, Process, Programs, Wire, private_host, unique_channel};

use self::Release::{New, Old};
use crate::nbd_client::{Client, FIXED_NEWSTYLE, NO_ZEROES, Negotiation};

pub const CAPACITY: usize = 8 << 20;

/// A target's flags for each kind of volume.
pub const MEMORY: &str = "--memory 8M";
pub const FILE: &str = "--capacity 8M --backing-file disk.img";

/// So long that a busy machine times no peer out.
const PATIENT: &str = "--control-timeout 1m";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    Old,
    New,
}

impl Release {
    pub const BOTH: [Self; 2] = [Old, New];

    pub fn other(self) -> Self {
        if self == Old { New } else { Old }
    }

    fn programs(self) -> Programs {
        let folder = || {
            std::env::var_os("ZCSTORE_TEST_RELEASE").expect("run this with tests/scripts/releases")
        };
        if self == Old { Programs::In(folder().into()) } else { Programs::Current }
    }
}

/// The release of each server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mix {
    pub relay: Release,
    pub target: Release,
}

impl Mix {
    /// Two old servers come first: if they fail a test, the test is at fault.
    pub fn all() -> impl Iterator<Item = Self> {
        Release::BOTH
            .into_iter()
            .flat_map(|relay| Release::BOTH.map(|target| Self { relay, target }))
    }

    /// The releases whose benchmark and `status` these servers take. Old ones have no client id.
    pub fn initiators(self) -> &'static [Release] {
        if self == Self::only(Old) { &Release::BOTH } else { &[New] }
    }

    pub fn only(release: Release) -> Self {
        Self { relay: release, target: release }
    }
}

/// Where programs run, so that their flags can name files without a path.
pub struct Folder {
    root: TempDir,
    /// The programs' state folder. It is on the build's disk, since `/tmp` may be in memory.
    pub state: TempDir,
    has_attributes: bool,
}

impl Folder {
    pub fn new() -> Self {
        let root = zcstore_harness::tempdir().unwrap();
        let state = zcstore_harness::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        Self { root, state, has_attributes: true }
    }

    /// Its targets find no extended attributes, as on a block device, and use their state folder.
    pub fn without_attributes() -> Self {
        Self { has_attributes: false, ..Self::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn start(&self, release: Release, program: &str, flags: &str) -> Process {
        // A test that fails shows these lines, and so the mix that it had come to.
        println!("{release:?} {program} {flags}");
        let flags = if release == Old { &flags.replace(MEMORY, "--capacity 8M") } else { flags };
        let mut command = release.programs().command(program, flags);
        if program == "target_rdma" && !self.has_attributes {
            // With --daemonize, the target is still our own child.
            let strace = "--daemonize --follow-forks --seccomp-bpf --output=/dev/null \
                          --trace=/xattr --inject=/xattr:error=EOPNOTSUPP";
            let target = std::mem::replace(&mut command, Command::new("strace"));
            command.args(strace.split(' ')).arg(target.get_program()).args(target.get_args());
        }
        Process::spawn(command.current_dir(&self.root).env("STATE_DIRECTORY", self.state.path()))
    }

    /// Runs a program that must succeed.
    #[track_caller]
    pub fn run(&self, release: Release, program: &str, flags: &str) -> Ended {
        self.start(release, program, flags).wait().exited(0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Relay,
    Target,
}

pub struct Rig {
    pub relay: Process,
    pub target: Process,
    pub channel: String,
    /// The flags of a client that passes the relay by.
    direct_flags: String,
    relay_flags: String,
    target_flags: String,
    pub folder: Folder,
}

impl Rig {
    pub fn new(mix: Mix, wire: Wire, volume: &str) -> Self {
        Self::with(mix, wire, Folder::new(), volume, "")
    }

    pub fn with(mix: Mix, wire: Wire, folder: Folder, target: &str, relay: &str) -> Self {
        let (host, channel, both) = (private_host(), unique_channel(), wire.flags());
        let flags = format!("{both} {PATIENT} {target} --listen-address {host} --listen-port");
        let target = folder.start(mix.target, "target_rdma", &format!("{flags} 0"));
        let address = target.address();
        let target_flags = format!("{flags} {}", address.rsplit_once(':').unwrap().1);
        let relay_flags = format!(
            "{both} {PATIENT} {relay} --storage-server {address} --command-channel-name {channel}"
        );
        let relay = folder.start(mix.relay, "comch_to_rdma", &relay_flags);
        relay.prints("ready");
        let direct_flags = format!("{both} --target {address}");
        Self { relay, target, channel, direct_flags, relay_flags, target_flags, folder }
    }

    /// Ends a server with `signal`, and starts one of `release` with the same flags.
    #[track_caller]
    pub fn replace(&mut self, role: Role, signal: Signal, release: Release) {
        let ready = if role == Role::Relay { "ready" } else { "listening on " };
        self.start_in_place_of(role, signal, release).prints(ready);
    }

    /// The same, without waiting until it is ready.
    #[track_caller]
    pub fn start_in_place_of(&mut self, role: Role, signal: Signal, release: Release) -> &Process {
        let (server, program, flags) = match role {
            Role::Relay => (&mut self.relay, "comch_to_rdma", &self.relay_flags),
            Role::Target => (&mut self.target, "target_rdma", &self.target_flags),
        };
        end(server, signal);
        *server = self.folder.start(release, program, flags);
        server
    }

    pub fn client(&self, release: Release, program: &str, flags: &str) -> Process {
        let flags = format!("{flags} --command-channel-name {}", self.channel);
        self.patient_client(release, program, &flags)
    }

    /// One of today's clients, which connects to the target itself.
    pub fn direct_client(&self, program: &str, flags: &str) -> Process {
        self.patient_client(New, program, &format!("{flags} {}", self.direct_flags))
    }

    fn patient_client(&self, release: Release, program: &str, flags: &str) -> Process {
        self.folder.start(release, program, &format!("{flags} {PATIENT} --io-timeout 1m"))
    }

    /// Runs a subcommand of `zcstore` that must succeed.
    #[track_caller]
    pub fn tool(&self, release: Release, flags: &str) -> Ended {
        self.client(release, "zcstore", flags).wait().exited(0)
    }

    /// Starts an NBD export, and connects to it.
    #[track_caller]
    pub fn export(&self, release: Release, socket: &str, flags: &str) -> (Process, Client) {
        let export = self.client(release, "zcstore", &format!("nbd --socket {socket} {flags}"));
        export.prints("ready");
        (export, Negotiation::new(&self.folder.path(socket), FIXED_NEWSTYLE | NO_ZEROES).go())
    }

    /// The whole volume, as `zcstore get` gives it.
    #[track_caller]
    pub fn contents(&self, release: Release) -> Vec<u8> {
        // Old servers cannot tell whether anybody writes, and these tests know that nobody does.
        self.tool(
            release,
            if release == New {
                "get copy.img --allow-mixed --allow-scratch"
            } else {
                "get copy.img"
            },
        );
        let bytes = self.folder.read("copy.img");
        fs::remove_file(self.folder.path("copy.img")).unwrap();
        bytes
    }

    /// What today's `zcstore status` says of the first volume.
    #[track_caller]
    pub fn status(&self) -> serde_json::Value {
        let status = self.tool(New, "status --interval 1ms --output-format json");
        status.json()["volumes"][0].take()
    }
}

/// A program that is asked to stop must succeed.
#[track_caller]
pub fn end(process: &mut Process, signal: Signal) {
    process.signal(signal);
    let ended = process.wait();
    if signal != Signal::KILL {
        ended.exited(0);
    }
}

/// The message that a program fails with, apart from its log.
#[track_caller]
pub fn error_of(mut process: Process, code: i32) -> String {
    let log = process.wait().exited(code).stderr;
    let error = log.lines().rfind(|line| line.starts_with("error: "));
    error.unwrap_or_else(|| panic!("no error in:\n{log}")).into()
}

#[track_caller]
pub fn assert_fails(process: Process, code: i32, why: &str) {
    let error = error_of(process, code);
    assert!(error.contains(why), "no '{why}' in: {error}");
}
