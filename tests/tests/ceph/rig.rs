//! The cluster, and targets and relays on it.

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use rustix::process::Signal;
use serde_json::{Map, Value};
use tempfile::TempDir;
use zcstore_client::{Access, Disk, DiskFile, DiskOptions, Error};
use zcstore_harness::{Ended, PATIENCE, Process, unique_channel, wait_for};
use zcstore_local_ceph::Cluster;

use crate::machine::Machine;

pub const MIB: usize = 1 << 20;
pub const IMAGE_BYTES: usize = 16 * MIB;
pub const ERASURE_CODED: &str = "--data-pool ec";

/// One test's use of the cluster.
pub struct Ceph {
    cluster: MutexGuard<'static, Cluster>,
    folder: TempDir,
}

impl Ceph {
    pub fn take() -> Self {
        static CLUSTER: LazyLock<Mutex<Cluster>> = LazyLock::new(|| {
            let folder = PathBuf::from(
                std::env::var_os("ZCSTORE_TEST_CEPH").expect("run this with tests/scripts/ceph"),
            );
            Mutex::new(
                Cluster::start_with_monitors(&["a", "b", "c"], &folder, "192.0.2.1", "").unwrap(),
            )
        });
        Self {
            cluster: CLUSTER.lock().unwrap_or_else(PoisonError::into_inner),
            folder: TempDir::new().unwrap(),
        }
    }

    /// Returns its name. `flags` are for `rbd create`.
    pub fn new_image(&self, flags: &str) -> String {
        let image = format!("rbd/image-{:x}", fastrand::u64(..));
        self.rbd(&format!("create --size {} {flags} {image}", IMAGE_BYTES / MIB)).unwrap();
        image
    }

    /// What Ceph's own tool reads from an image.
    pub fn export(&self, image: &str) -> Vec<u8> {
        let path = self.path(&format!("export-{:x}", fastrand::u64(..)));
        self.rbd(&format!("export {image} {path}")).unwrap();
        std::fs::read(path).unwrap()
    }

    pub fn blocklisted(&self) -> usize {
        self.blocklist().len()
    }

    /// What a command of `ceph` prints.
    pub fn json(&self, command: &str) -> Value {
        serde_json::from_str(&self.ceph(&format!("{command} --format json")).unwrap()).unwrap()
    }

    /// When each address's entry lapses.
    pub fn blocklist(&self) -> Map<String, Value> {
        self.json("osd dump")["blocklist"].as_object().unwrap().clone()
    }

    /// The addresses that are blocklisted for less than nine years.
    pub fn short_entries(&self) -> Vec<String> {
        let map = self.json("osd dump");
        let year = |time: &Value| time.as_str().unwrap()[..4].parse::<u32>().unwrap();
        let entries = map["blocklist"].as_object().unwrap().iter();
        let short = entries.filter(|(_, until)| year(until) < year(&map["modified"]) + 9);
        short.map(|(address, _)| address.clone()).collect()
    }

    /// Does what Ceph would do in time.
    pub fn let_short_entries_lapse(&self) {
        for address in self.short_entries() {
            self.ceph(&format!("osd blocklist rm {address}")).unwrap();
        }
    }

    /// Returns the name of a new clone.
    pub fn clone_of(&self, image: &str) -> String {
        self.rbd(&format!("snap create {image}@parent")).unwrap();
        self.rbd(&format!("clone --rbd-default-clone-format 2 {image}@parent {image}-clone"))
            .unwrap();
        format!("{image}-clone")
    }

    /// An image's lock, as `rbd lock ls` shows it.
    pub fn lock(&self, image: &str) -> Option<Value> {
        let locks = self.rbd(&format!("lock ls --format json {image}")).unwrap();
        serde_json::from_str::<Vec<Value>>(&locks).unwrap().pop()
    }

    /// A text with the address of each.
    pub fn watchers(&self, image: &str) -> String {
        self.rbd(&format!("status {image}")).unwrap()
    }

    /// The keys of an image's metadata that start in this way.
    pub fn keys(&self, image: &str, prefix: &str) -> Vec<String> {
        let listed = self.rbd(&format!("image-meta list --format json {image}")).unwrap();
        // It prints nothing at all for an image without metadata.
        let listed: Map<String, Value> = serde_json::from_str(&listed).unwrap_or_default();
        listed.into_iter().map(|(key, _)| key).filter(|key| key.starts_with(prefix)).collect()
    }

    /// Makes a user with these caps, and returns the flags for logging in as that user.
    pub fn user(&self, name: &str, monitors: &str, osds: &str) -> String {
        let (user, keyring) = (format!("client.{name}"), self.path(&format!("{name}.keyring")));
        let caps = ["mon", monitors, "osd", osds];
        self.run("ceph", ["auth", "get-or-create", &user, "-o", &keyring].into_iter().chain(caps))
            .unwrap();
        let cluster = std::fs::read_to_string(self.configuration()).unwrap();
        let own = self
            .write(&format!("{name}.conf"), &format!("{cluster}[{user}]\nkeyring = {keyring}\n"));
        format!("--ceph-conf {own} --ceph-user {name}")
    }

    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    /// Returns its path.
    pub fn write(&self, name: &str, text: &str) -> String {
        std::fs::write(self.path(name), text).unwrap();
        self.path(name)
    }

    /// The flags for a target or the doctor.
    pub fn flags(&self, image: &str) -> String {
        format!("--rbd {image} --ceph-conf {}", self.configuration().display())
    }

    /// A volume's table, for a target's configuration.
    pub fn volume(&self, name: &str, image: &str) -> String {
        format!(
            "[[volume]]\nname = '{name}'\nrbd = '{image}'\nceph_conf = {:?}\n",
            self.configuration()
        )
    }

    pub fn target(&self, flags: &str) -> Target {
        let (machine, socket) =
            (Machine::new(), self.path(&format!("admin-{:x}", fastrand::u32(..))));
        let flags = format!("--listen-port 7420 --no-auth --admin-socket {socket} {flags}");
        let process = machine.start_target(&flags);
        Target { address: process.address(), process, machine, flags, socket }
    }

    /// Two targets of an image, and a relay that has both.
    pub fn pair(&self, image: &str) -> ([Target; 2], Relay) {
        let targets = [(); 2].map(|()| self.target(&self.flags(image)));
        let relay = Relay::new(&targets);
        relay.wait_for_paths(2);
        (targets, relay)
    }
}

impl Deref for Ceph {
    type Target = Cluster;
    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl DerefMut for Ceph {
    fn deref_mut(&mut self) -> &mut Cluster {
        &mut self.cluster
    }
}

pub struct Target {
    pub process: Process,
    pub machine: Machine,
    pub address: String,
    flags: String,
    socket: String,
}

impl Target {
    pub fn stop(&mut self, signal: Signal) -> Ended {
        self.process.signal(signal);
        self.process.wait()
    }

    pub fn start_again(&mut self) {
        self.process = self.machine.start_target(&self.flags);
        self.process.address();
    }

    pub fn admin(&self, command: &str) -> Ended {
        self.start_admin(command).wait()
    }

    pub fn start_admin(&self, command: &str) -> Process {
        Process::start("zcstore", format!("admin --socket {} {command}", self.socket).split(' '))
    }

    /// A connection to this volume, as `connections` shows it.
    pub fn connection(&self, volume: &str) -> Option<Value> {
        let listed = self.admin("connections --output-format json").exited(0).json();
        listed["connections"].as_array()?.iter().find(|row| row["volume"] == volume).cloned()
    }
}

pub struct Relay {
    pub process: Process,
    channel: String,
}

impl Relay {
    pub fn new(targets: &[Target]) -> Self {
        Self::on(unique_channel(), targets)
    }

    /// Kills it, and starts another on its channel.
    pub fn restarted(self, targets: &[Target]) -> Self {
        drop(self.process);
        Self::on(self.channel, targets)
    }

    fn on(channel: String, targets: &[Target]) -> Self {
        let flags = targets.iter().flat_map(|it| ["--target", &it.address]);
        let process =
            Process::start("comch_to_rdma", flags.chain(["--command-channel-name", &channel]));
        process.prints("ready");
        Self { process, channel }
    }

    /// The timeouts are the defaults, which are what finds a frozen target.
    pub fn options(&self, access: Access) -> DiskOptions {
        let mut options = DiskOptions::default();
        (options.connection.channel, options.connection.access) = (self.channel.clone(), access);
        options.reconnect_timeout = PATIENCE;
        options
    }

    pub fn open(&self, access: Access) -> Result<Disk, Error> {
        Disk::open(&self.options(access))
    }

    pub fn take_over(&self) -> Result<Disk, Error> {
        let mut options = self.options(Access::Exclusive);
        options.take_over = true;
        Disk::open(&options)
    }

    /// An export whose claim outlasts it. The paths of its files start with `stem`.
    pub fn export(&self, stem: &str) -> Process {
        let flags = format!(
            "nbd --socket {stem}.socket --state {stem}.state --command-channel-name {}",
            self.channel
        );
        let export = Process::start("zcstore", flags.split(' '));
        export.prints("ready");
        export
    }

    pub fn open_volume(&self, name: &str) -> Result<Disk, Error> {
        let mut options = self.options(Access::Exclusive);
        options.connection.volume = Some(name.into());
        Disk::open(&options)
    }

    /// The paths of the first volume, as `zcstore status` shows them.
    pub fn paths(&self) -> Vec<Value> {
        let status = tool(&format!(
            "status --interval 1ms --output-format json --command-channel-name {}",
            self.channel
        ));
        status.exited(0).json()["volumes"][0]["paths"].as_array().cloned().unwrap_or_default()
    }

    pub fn wait_for_paths(&self, count: usize) {
        wait_for("the paths", || {
            (self.paths().iter().filter(|it| it["state"] != "unavailable").count() == count)
                .then_some(())
        });
    }

    /// Which of the targets is the only active one.
    pub fn active(&self, targets: &[Target]) -> usize {
        let path = wait_for("one active path", || {
            let active: Vec<_> =
                self.paths().into_iter().filter(|it| it["state"] == "active").collect();
            <[_; 1]>::try_from(active).ok()
        });
        targets.iter().position(|it| path[0]["target"] == it.address).unwrap()
    }
}

pub fn tool(arguments: &str) -> Ended {
    Process::start("zcstore", arguments.split_whitespace()).wait()
}

pub fn write(disk: &Disk, offset: usize, data: &[u8]) -> Result<(), Error> {
    DiskFile::new(disk)?.write_at(data, offset as u64)
}

#[track_caller]
pub fn read(disk: &Disk, offset: usize, length: usize) -> Vec<u8> {
    let mut data = vec![0xEE; length];
    DiskFile::new(disk).unwrap().read_at(&mut data, offset as u64).unwrap();
    data
}
