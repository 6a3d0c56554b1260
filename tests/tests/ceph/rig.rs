//! The cluster, and what tests do on it.

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use serde_json::{Map, Value};
use tempfile::TempDir;
use zcstore_client::{Disk, DiskFile, Error};
use zcstore_harness::{Ended, Process};
use zcstore_local_ceph::Cluster;

pub use crate::servers::{Relay, Target};

pub const MIB: usize = 1 << 20;
pub const IMAGE_BYTES: usize = 16 * MIB;
pub const ERASURE_CODED: &str = "--data-pool ec";
const SETTINGS: &str = "mon_allow_pool_delete = true";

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
                Cluster::start_with_monitors(&["a", "b", "c"], &folder, "192.0.2.1", SETTINGS)
                    .unwrap(),
            )
        });
        Self {
            cluster: CLUSTER.lock().unwrap_or_else(PoisonError::into_inner),
            folder: zcstore_harness::tempdir().unwrap(),
        }
    }

    /// Returns its name. `flags` are for `rbd create`.
    pub fn new_image(&self, flags: &str) -> String {
        let image = format!("rbd/image-{:x}", fastrand::u64(..));
        self.rbd(&format!("create --size {} {flags} {image}", IMAGE_BYTES / MIB)).unwrap();
        image
    }

    /// The same for an image with this data.
    pub fn import(&self, flags: &str, data: &[u8]) -> String {
        let (image, path) = (format!("rbd/image-{:x}", fastrand::u64(..)), self.path("import"));
        std::fs::write(&path, data).unwrap();
        self.rbd(&format!("import {flags} {path} {image}")).unwrap();
        image
    }

    /// Returns its name.
    pub fn new_pool(&self) -> String {
        let pool = format!("pool-{:x}", fastrand::u64(..));
        self.ceph(&format!("osd pool create {pool} 1 1")).unwrap();
        pool
    }

    pub fn delete_pool(&self, pool: &str) {
        self.ceph(&format!("osd pool rm {pool} {pool} --yes-i-really-really-mean-it")).unwrap();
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

    pub fn reading_user(&self) -> String {
        self.user("reader", "profile rbd", "profile rbd-read-only")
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
        Target::start(flags, self.path(&format!("admin-{:x}", fastrand::u32(..))))
    }

    /// One target with these flags, and its relay.
    pub fn serve(&self, flags: &str) -> ([Target; 1], Relay) {
        let targets = [self.target(flags)];
        let relay = Relay::new(&targets);
        (targets, relay)
    }

    /// What `zcstore get` reads through a relay.
    pub fn get(&self, relay: &Relay) -> Vec<u8> {
        let path = self.path(&format!("copy-{:x}", fastrand::u64(..)));
        tool(&format!("get {path} --command-channel-name {}", relay.channel)).exited(0);
        std::fs::read(path).unwrap()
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

pub fn tool(arguments: &str) -> Ended {
    Process::start("zcstore", arguments.split_whitespace()).wait()
}

pub fn write(disk: &Disk, offset: usize, data: &[u8]) -> Result<(), Error> {
    DiskFile::new(disk)?.write_at(data, offset as u64)
}

#[track_caller]
pub fn read(disk: &Disk, offset: usize, length: usize) -> Vec<u8> {
    try_read(disk, offset, length).unwrap()
}

pub fn try_read(disk: &Disk, offset: usize, length: usize) -> Result<Vec<u8>, Error> {
    let mut data = vec![0xEE; length];
    DiskFile::new(disk)?.read_at(&mut data, offset as u64).map(|()| data)
}
