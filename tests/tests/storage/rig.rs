//! Servers that can be killed and started again, with a folder for their files.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use tempfile::TempDir;
use zcstore_client::{Access, Connection, Options, Volume};
use zcstore_harness::{
    Deployment, Process, RelayRole, Route, Wire, binary, private_host, wait_for,
};

pub const MIB: usize = 1 << 20;

/// A target's flags for each kind of volume.
pub const MEMORY: &str = "--memory 8M";
pub const FILE: &str = "--capacity 8M --backing-file disk.img";
pub const VOLATILE_FILE: &str = "--capacity 8M --backing-file disk.img --volatile";
pub const CAPACITY: usize = 8 * MIB;

/// A wrapper under which a program sees the boot of [`Folder::choose_boot_id`]. The mount is in a
/// namespace of the program's own, and goes with it.
pub const REBOOTED: &[&str] = &[
    "unshare",
    "--mount",
    "sh",
    "-c",
    r#"mount --bind boot_id /proc/sys/kernel/random/boot_id && exec "$0" "$@""#,
];

/// Where programs run, so that their flags can name files without a path.
pub struct Folder(TempDir);

impl Folder {
    /// One on the build's disk, since `/tmp` may be in memory.
    pub fn new() -> Self {
        Self::under(env!("CARGO_TARGET_TMPDIR"))
    }

    pub fn under(parent: impl AsRef<Path>) -> Self {
        Self(zcstore_harness::tempdir_in(parent).unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn choose_boot_id(&self) {
        self.write("boot_id", &fs::read("/proc/sys/kernel/random/uuid").unwrap());
    }

    /// The names of its files, in order.
    pub fn names(&self) -> Vec<String> {
        let name =
            |file: io::Result<fs::DirEntry>| file.unwrap().file_name().into_string().unwrap();
        let mut names = Vec::from_iter(fs::read_dir(&self.0).unwrap().map(name));
        names.sort();
        names
    }

    pub fn command(&self, program: &str, flags: &str) -> Command {
        self.command_under(&[], program, flags)
    }

    /// `wrapper` must become the program, so that killing the one kills the other.
    pub fn command_under(&self, wrapper: &[&str], program: &str, flags: &str) -> Command {
        let mut words = wrapper.iter().map(PathBuf::from).chain([binary(program)]);
        let mut command = Command::new(words.next().unwrap());
        command.current_dir(&self.0).args(words).args(flags.split_whitespace());
        // No claim or state file must be left in the machine's own state folder.
        command.env("STATE_DIRECTORY", self.0.path());
        command
    }

    pub fn target(&self, flags: &str) -> Process {
        Process::spawn(&mut self.command("target_rdma", &format!("--listen-port 0 {flags}")))
    }
}

pub struct Rig {
    pub servers: Deployment,
    pub folder: Folder,
    pub route: Route,
}

impl Rig {
    pub fn new(volume: &str) -> Self {
        Self::on(Wire::Shm.relayed(), volume)
    }

    pub fn on(route: Route, volume: &str) -> Self {
        Self::with(route, Folder::new(), volume)
    }

    pub fn with(route: impl Into<Route>, folder: Folder, volume: &str) -> Self {
        Self::under(&[], route, folder, volume)
    }

    /// A rig whose target is started by the command `wrapper`.
    pub fn under(wrapper: &[&str], route: impl Into<Route>, folder: Folder, volume: &str) -> Self {
        let flags = format!("--listen-address {} --listen-port 0 {volume}", private_host());
        let target = Process::spawn(&mut folder.command_under(wrapper, "target_rdma", &flags));
        let (address, route) = (target.address(), route.into());
        Self { servers: Deployment::reaching(route, target, address, ""), folder, route }
    }

    /// A rig of servers that are running already.
    pub fn of(servers: Deployment, folder: Folder, route: impl Into<Route>) -> Self {
        Self { servers, folder, route: route.into() }
    }

    /// A rig whose file held `image` before the target started.
    pub fn on_image(image: &[u8], flags: &str) -> Self {
        let folder = Folder::new();
        folder.write("disk.img", image);
        Self::with(Wire::Shm, folder, &format!("--backing-file disk.img {flags}"))
    }

    /// Kills the target, and starts the next without waiting for it to die.
    pub fn restart_target(&mut self, volume: &str) {
        self.restart_target_under(&[], volume);
    }

    pub fn restart_target_under(&mut self, wrapper: &[&str], volume: &str) {
        let (host, port) = self.servers.address.split_once(':').unwrap();
        let flags = format!("--listen-address {host} --listen-port {port} {volume}");
        self.servers.target.signal(Signal::KILL);
        let next = Process::spawn(&mut self.folder.command_under(wrapper, "target_rdma", &flags));
        next.prints("listening on ");
        self.servers.target = next;
    }

    /// Ends every connection, by restarting the relay or else the target, which serves `volume`.
    pub fn restart_nearest(&mut self, volume: &str) {
        if self.route.is_direct { self.restart_target(volume) } else { self.restart_relay() }
    }

    pub fn restart_relay(&mut self) {
        self.restart_relay_with("");
    }

    pub fn restart_relay_with(&mut self, flags: &str) {
        let Deployment { relay, address, channel, .. } = &mut self.servers;
        relay.signal(Signal::KILL);
        *relay = RelayRole::start(self.route, &[address], channel, flags).ready();
    }

    pub fn options(&self) -> Options {
        self.servers.relay.client_options()
    }

    /// Waits until the relay has a target that grants `access`.
    #[track_caller]
    pub fn connect(&self, access: Access) -> Connection {
        let mut options = self.options();
        options.access = access;
        wait_for("a connection", || Connection::open(&options).ok())
    }

    #[track_caller]
    pub fn volume(&self) -> Volume {
        Volume::new(self.connect(Access::ReadWrite)).unwrap()
    }

    /// The whole volume, as a reader sees it.
    pub fn contents(&self) -> Vec<u8> {
        let mut volume = Volume::new(self.connect(Access::ReadOnly)).unwrap();
        let mut bytes = vec![0xEE; volume.geometry().capacity as usize];
        volume.read_at(&mut bytes, 0).unwrap();
        bytes
    }

    /// One of the tool's clients.
    pub fn tool(&self, flags: &str) -> Command {
        self.folder.command("zcstore", &format!("{flags} {}", self.servers.relay.client_flags()))
    }

    pub fn run(&self, flags: &str) -> zcstore_harness::Ended {
        Process::spawn(&mut self.tool(flags)).wait()
    }
}
