//! Pools on Ceph: the scenarios and the model of every pool, and two targets of one.

#[path = "../pools/model.rs"]
mod model;
#[path = "../pools/scenarios.rs"]
mod scenarios;
#[path = "../pools/site.rs"]
mod site;

use std::process::Command;
use std::sync::Mutex;

use rustix::process::Signal;
use zcstore_client::{Access, Cause, NewVolume};
use zcstore_harness::{Process, noise, wait_for};

use self::model::*;
use self::scenarios::*;
use self::site::{MIB, Site, cause, padded, read, write};
use crate::rig::{Ceph, Target};

/// Targets of a pool that has a namespace of its own. They log in as a user with the usual caps.
struct Targets {
    all: Mutex<Vec<Target>>,
    addresses: Vec<String>,
    namespace: String,
    ceph: Ceph,
}

/// A client's way to one of them alone.
struct Through<'a>(&'a Targets, usize);

impl Targets {
    fn new(count: usize) -> Self {
        let (ceph, namespace) = (Ceph::take(), format!("space-{:x}", fastrand::u64(..)));
        ceph.rbd(&format!("namespace create rbd/{namespace}")).unwrap();
        let config =
            ceph.write("config", &format!("[[pool]]\nname = 'vms'\nrbd = 'rbd/{namespace}'\n"));
        let flags =
            format!("--config {config} {}", ceph.user("pools", "profile rbd", "profile rbd"));
        let all = Vec::from_iter((0..count).map(|_| ceph.target(&flags)));
        let addresses = all.iter().map(|target| target.address.clone()).collect();
        Self { all: all.into(), addresses, namespace, ceph }
    }

    fn rados(&self, words: &str) -> String {
        let pool = ["-p", "rbd", "-N", &self.namespace];
        self.ceph.run("rados", pool.into_iter().chain(words.split(' '))).unwrap()
    }
}

impl Site for Targets {
    fn flags(&self) -> String {
        format!("--target {}", self.addresses.join(" --target "))
    }

    fn path(&self, name: &str) -> String {
        self.ceph.path(name)
    }

    fn restart(&self) {
        let target = &mut self.all.lock().unwrap()[0];
        target.stop(Signal::KILL);
        // An entry ends its watches, which saves the half minute that Ceph would take to notice.
        for verb in ["add", "rm"] {
            self.ceph.ceph(&format!("osd blocklist {verb} {}", target.machine.host)).unwrap();
        }
        target.start_again();
    }

    /// Every object but those that Ceph keeps for a namespace, and every name that those list.
    fn stored(&self) -> Vec<String> {
        let listed = |object: &str| match object {
            "rbd_directory" | "rbd_trash" => self.rados(&format!("listomapkeys {object}")),
            "rbd_info" | "rbd_children" => String::new(),
            _ => format!("{object}\n"),
        };
        let all = String::from_iter(self.rados("ls").lines().map(listed));
        all.lines().filter(|&line| line != "state").map(Into::into).collect()
    }
}

impl Site for Through<'_> {
    fn flags(&self) -> String {
        format!("--target {}", self.0.addresses[self.1])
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

macro_rules! on_one_target {
    ($tests:tt) => {
        zcstore_harness::suite!(
            one_target,
            &Targets::new(1),
            [ignore = "needs Ceph: tests/scripts/ceph"],
            $tests
        );
    };
}

crate::with_scenarios!(on_one_target);

#[test]
#[ignore = "needs Ceph: tests/scripts/ceph"]
fn a_volume_is_served_at_once_by_another_target_and_fails_over() {
    let site = Targets::new(2);
    Through(&site, 0).create("vms/a", &[1; 512]);
    assert_eq!(Through(&site, 1).read("vms/a")[..512], [1; 512]);
    assert_eq!(site.pools().pools().unwrap().0.len(), 1);

    let disk = site.open("vms/a", Access::Exclusive).unwrap();
    write(&disk, 0, &noise(1, MIB)).unwrap();
    Through(&site, 1).run("volume resize vms/a --size 2M").exited(0);
    wait_for("the disk to grow", || (disk.geometry().capacity == 2 * MIB as u64).then_some(()));
    site.all.lock().unwrap()[0].stop(Signal::KILL);
    write(&disk, MIB, &noise(2, MIB)).unwrap();
    assert!(read(&disk).unwrap() == [noise(1, MIB), noise(2, MIB)].concat());
    assert_eq!(site.pools().create("vms/b", &NewVolume::empty(MIB as u64)), Ok(true));
}

#[test]
#[ignore = "needs Ceph: tests/scripts/ceph"]
fn what_is_open_at_another_target_is_not_destroyed() {
    let site = Targets::new(2);
    let (here, there) = (Through(&site, 0), Through(&site, 1));
    for name in ["vms/a", "vms/b"] {
        here.create(name, &[1; 512]);
    }
    for name in ["vms/a@s", "vms/a@t"] {
        here.pools().create_snapshot(name).unwrap();
    }
    let users =
        [("vms/a", Access::ReadOnly), ("vms/b", Access::Exclusive), ("vms/a@s", Access::ReadOnly)]
            .map(|(name, access)| there.open(name, access).unwrap());

    let commands = ["snapshot rollback vms/a@t", "volume remove vms/b", "snapshot remove vms/a@s"];
    let host = site.addresses[1].split(':').next().unwrap();
    for mut command in commands.map(|words| here.start(words)) {
        command.wait().exited(1).logged("tenant 'default' on host").logged(host);
    }
    assert!(
        here.listed("vms/b")["claim"]["away_since"].is_null()
            && here.listed("vms/b")["claim"].is_object()
    );
    users.into_iter().for_each(|disk| disk.close().unwrap());
    commands.into_iter().for_each(|words| drop(here.run(words).exited(0)));
    assert_eq!(cause(there.open("vms/b", Access::ReadOnly)), Cause::NoSuchVolume);
}

/// Leaves the record of a target that died in a rollback to `vms/a@s`, which has had one before.
fn decide_rollback(site: &Targets, bytes: usize) {
    let image = format!("rbd/{}/a", site.namespace);
    let done = site.ceph.rbd(&format!("image-meta get {image} zcstore.rollbacks")).unwrap();
    let decided = format!("{}\n", done.trim().replace(" 1 done", &format!(" 2 decided s {bytes}")));
    site.ceph.run("rbd", ["image-meta", "set", &image, "zcstore.rollbacks", &decided]).unwrap();
}

#[test]
#[ignore = "needs Ceph: tests/scripts/ceph"]
fn a_rollback_that_was_decided_is_finished_by_the_next_client() {
    let site = Targets::new(1);
    site.create("vms/a", &[1; 512]);
    site.pools().create_snapshot("vms/a@s").unwrap();
    site.pools().roll_back("vms/a@s").unwrap();
    site.write("vms/a", &[2; 512]);
    decide_rollback(&site, 2 * MIB);
    assert!(site.read("vms/a") == padded(&[1; 512], 2 * MIB));
}

/// Those of the pool's only volume, and of its only snapshot.
fn object_maps(site: &Targets) -> [String; 2] {
    let mut maps = site.stored();
    maps.retain(|name| name.starts_with("rbd_object_map."));
    maps.sort();
    maps.try_into().unwrap()
}

/// librbd rolls the object map back first. An object that the map then lacks reads as zeros, but only
/// until a part of it is written.
#[test]
#[ignore = "needs Ceph: tests/scripts/ceph"]
fn a_rollback_that_was_cut_short_leaves_no_newer_object() {
    let site = Targets::new(1);
    site.pools().create("vms/a", &NewVolume::empty(MIB as u64)).unwrap();
    site.pools().create_snapshot("vms/a@s").unwrap();
    site.pools().roll_back("vms/a@s").unwrap();
    site.write("vms/a", &[2; 8192]);

    let [map, snapshots_map] = object_maps(&site);
    site.rados(&format!("get {snapshots_map} {}", site.path("map")));
    site.rados(&format!("put {map} {}", site.path("map")));
    decide_rollback(&site, MIB);

    site.write("vms/a", &[3; 4096]);
    assert!(site.read("vms/a") == padded(&[3; 4096], MIB));
}

/// librbd adds a snapshot first, and copies the object map for it afterwards.
#[test]
#[ignore = "needs Ceph: tests/scripts/ceph"]
fn a_snapshot_that_was_cut_short_is_whole_without_its_map() {
    let site = Targets::new(1);
    site.create("vms/a", &[1; 512]);
    site.pools().create_snapshot("vms/a@s").unwrap();
    let [_, map] = object_maps(&site);
    let cut_short = || site.rados(&format!("rm {map}"));
    let past = padded(&[1; 512], MIB);

    cut_short();
    assert_eq!(site.pools().create_snapshot("vms/a@s"), Ok(false));
    site.write("vms/a", &[2; 8192]);
    cut_short();
    assert_eq!(cause(site.pools().create_snapshot("vms/a@s")), Cause::Exists);
    cut_short();
    assert!(site.read("vms/a@s") == past);
    cut_short();
    site.pools().create("vms/b", &NewVolume::clone_of("vms/a@s")).unwrap();
    assert!(site.read("vms/b") == past);
    cut_short();
    site.pools().roll_back("vms/a@s").unwrap();
    assert!(site.read("vms/a") == past);
    cut_short();
    assert_eq!(site.pools().remove_snapshot("vms/a@s"), Ok(true));
    assert!(site.read("vms/b") == past);
}

/// Leaves `vms/a@s` as librbd has it before the last step of its removal: in the trash, and with its id
/// given back. No command of Ceph's stops there.
fn half_remove_snapshot(site: &Targets) {
    const SCRIPT: &str = "
import rados, rbd, sys
with rados.Rados(conffile=sys.argv[1]) as cluster, cluster.open_ioctx('rbd') as pool:
    pool.set_namespace(sys.argv[2])
    with rbd.Image(pool, 'a') as image:
        header, id = 'rbd_header.' + image.id(), image.snap_get_id('s')
    pool.execute(header, 'rbd', 'snapshot_trash_add', id.to_bytes(8, 'little'))
    pool.remove_self_managed_snap(id)";
    let mut python = Command::new("/usr/bin/python3");
    python.args(["-c", SCRIPT]).arg(site.ceph.configuration()).arg(&site.namespace);
    Process::spawn(&mut python).wait().exited(0);
}

/// A write would keep the former data for such a snapshot, and nothing would free that.
#[test]
#[ignore = "needs Ceph: tests/scripts/ceph"]
fn a_snapshots_removal_that_was_cut_short_is_finished_before_a_write() {
    let site = Targets::new(1);
    site.create("vms/a", &[1; 512]);
    site.pools().create_snapshot("vms/a@first").unwrap();
    site.write("vms/a", &[2; 512]);
    let finishers: [&dyn Fn(); 3] = [
        &|| site.write("vms/a", &[3; 512]),
        &|| site.pools().roll_back("vms/a@first").unwrap(),
        &|| assert_eq!(site.pools().remove_snapshot("vms/a@s"), Ok(false)),
    ];
    for (index, finish) in finishers.iter().enumerate() {
        site.pools().create_snapshot("vms/a@s").unwrap();
        half_remove_snapshot(&site);
        finish();
        let all = site.ceph.rbd(&format!("snap ls --all rbd/{}/a", site.namespace)).unwrap();
        assert!(all.contains("first") && !all.contains("trash"), "{index}: {all}");
    }
    site.pools().remove_snapshot("vms/a@first").unwrap();
    site.pools().remove("vms/a").unwrap();
    wait_for("the pool to be empty", || site.stored().is_empty().then_some(()));
}
