//! Several targets behind one relay or direct client, each with volumes of its own.

use std::cell::RefCell;

use rustix::process::Signal;
use serde_json::json;
use zcstore_client::{Access, Cause, Connection, Disk, DiskFile, DiskOptions, Error, Options};
use zcstore_harness::{
    BlockingIo, Deployment, Process, RelayRole, Route, Wire, client_options, private_host,
    unique_channel, wait_for,
};

use crate::rig::{admin, assert_works, end_of};
use crate::site::Site;

crate::on_routes!(a_client_names_a_volume_and_the_relay_finds_it);

struct Fleet {
    site: Site,
    route: Route,
    channel: String,
    /// How clients reach the targets.
    client_flags: RefCell<String>,
}

impl Fleet {
    fn new(route: impl Into<Route>) -> Self {
        let channel = unique_channel();
        let client_flags = format!("--command-channel-name {channel}").into();
        Self { site: Site::calibrated(""), route: route.into(), channel, client_flags }
    }

    /// A target with one volume, on this address or else a free one.
    fn target(&self, name: &str, store: &str, address: Option<&str>) -> (Process, String) {
        let file = format!("{}.toml", fastrand::u64(..));
        self.site.write(&file, format!("[[volume]]\nname = '{name}'\n{store}\n"));
        let free = format!("{}:0", private_host());
        let (host, port) = address.unwrap_or(&free).split_once(':').unwrap();
        Deployment::start_target(&format!(
            "--listen-address {host} --listen-port {port} --config {} {}",
            self.site.path(&file),
            self.route.wire.flags()
        ))
    }

    fn relay(&self, flags: &str) -> Process {
        let flags = format!(
            "--command-channel-name {} --admin-socket {} {} {flags}",
            self.channel,
            self.site.path("relay"),
            self.route.wire.flags()
        );
        Process::start("comch_to_rdma", flags.split_whitespace())
    }

    /// Sends clients to these targets from now on, by the fleet's route.
    fn reach(&self, targets: &[&str]) -> RelayRole {
        let role = RelayRole::start(self.route, targets, &self.channel, "");
        self.client_flags.replace(role.client_flags().into());
        role
    }

    fn options(&self, volume: &str) -> Options {
        let mut options = client_options(&self.client_flags.borrow());
        options.volume = Some(volume.into());
        options
    }

    fn connect(&self, volume: &str) -> Result<BlockingIo, Error> {
        Ok(BlockingIo::new(Connection::open(&self.options(volume))?, 4096))
    }

    fn status(&self, format: &str) -> zcstore_harness::Ended {
        let flags = format!(
            "status --interval=1ms --output-format {format} {}",
            self.client_flags.borrow()
        );
        Process::start("zcstore", flags.split_whitespace()).wait().exited(0)
    }

    /// A status takes more round trips on each link than these targets' lists do.
    fn wait_until_listed(&self, count: usize) {
        self.wait_until_up(count);
        self.status("json");
    }

    fn wait_until_up(&self, count: usize) {
        wait_for("the links", || {
            (self.status("json").json()["targets"]
                .as_array()?
                .iter()
                .filter(|it| it["up"] == true)
                .count()
                == count)
                .then_some(())
        });
    }
}

const MEMORY: &str = "memory = '1MiB'";
const FILE: &str = "file = 'disk.img'\ncapacity = '2MiB'";

fn a_client_names_a_volume_and_the_relay_finds_it(route: Route) {
    let fleet = Fleet::new(route);
    let ((_a, a), (_b, b)) = (fleet.target("ram", MEMORY, None), fleet.target("disk", FILE, None));
    let _relay = fleet.reach(&[&a, &b]).ready();
    let [mut ram, mut disk] = ["ram", "disk"].map(|it| fleet.connect(it).unwrap());
    assert_eq!([&ram, &disk].map(|it| it.connection.geometry().capacity >> 20), [1, 2]);
    assert_works(&mut ram);
    assert_works(&mut disk);
    assert_eq!(fleet.connect("other").err().unwrap().cause(), Cause::NoSuchVolume);

    let status = fleet.status("json").json();
    for (name, target) in [("ram", a), ("disk", b)] {
        let volume =
            status["volumes"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
        assert_eq!(
            volume["paths"],
            json!([{ "target": target, "state": "active", "problem": null }])
        );
    }
}

#[test]
fn a_target_that_is_down_holds_up_only_its_own_volumes() {
    let fleet = Fleet::new(Wire::Tcp);
    let ((mut first, a), (_b, b)) =
        (fleet.target("disk", FILE, None), fleet.target("ram", MEMORY, None));
    let _relay = fleet.reach(&[&a, &b]);
    fleet.wait_until_listed(2);
    first.freeze();
    let mut ram = fleet.connect("ram").unwrap();
    first.signal(Signal::KILL);
    first.wait();
    fleet.wait_until_up(1);
    assert_works(&mut fleet.connect("ram").unwrap());
    assert!(fleet.status("text").stdout.lines().any(|it| it.contains(&a) && it.ends_with("down")));

    let _first = fleet.target("disk", FILE, Some(&a));
    assert_works(&mut fleet.connect("disk").unwrap());
    assert_works(&mut ram);
}

#[test]
fn a_client_never_gets_another_volume_because_a_target_is_down() {
    for (names, asked) in [(["a", "b"], ""), (["db", "db"], "db")] {
        let fleet = Fleet::new(Wire::Tcp);
        let ((mut first, a), (_b, b)) =
            (fleet.target(names[0], FILE, None), fleet.target(names[1], MEMORY, None));
        let start_relay =
            || fleet.relay(&format!("--target {a} --target {b} --control-timeout 2s"));
        let refusal = || fleet.connect(asked).err().expect("it has had the other volume");
        let mut relay = start_relay();
        fleet.wait_until_listed(2);
        first.stop();
        fleet.wait_until_up(1);
        assert!(refusal().to_string().contains("two different volumes"));

        relay.stop();
        let _relay = start_relay();
        fleet.wait_until_up(1);
        let error = refusal().to_string();
        assert!(error.contains(&a) && error.contains("may be the one"), "{error}");
    }
}

#[test]
fn a_name_is_remembered_from_a_reload_and_while_its_volume_is_unavailable() {
    let fleet = Fleet::new(Wire::Tcp);
    let volume = |name, store| format!("[[volume]]\nname = '{name}'\n{store}\n");
    let config = volume("lost", "file = 'missing.img'");
    fleet.site.write("tenants.toml", &config);
    let socket = fleet.site.path("target");
    let (mut first, a) = fleet.site.target(&format!("--admin-socket {socket}"));
    let ((_b, b), (_c, c)) =
        (fleet.target("lost", MEMORY, None), fleet.target("new", MEMORY, None));
    let _relay = fleet.relay(&format!("--target {a} --target {b} --target {c}"));
    fleet.wait_until_listed(3);
    fleet.site.write("tenants.toml", config + &volume("new", MEMORY));
    admin(&socket, "reload").exited(0);
    fleet.wait_until_listed(3);
    let are_refused = || {
        for name in ["lost", "new"] {
            assert_eq!(fleet.connect(name).err().map(|error| error.cause()), Some(Cause::Invalid));
        }
    };
    are_refused();
    first.stop();
    are_refused();
}

#[test]
fn two_volumes_of_one_name_are_an_error_and_a_disk_returns_to_its_own() {
    let fleet = Fleet::new(Wire::Tcp);
    let (mut own, b) = fleet.target("db", FILE, None);
    fleet.site.write("targets", &b);
    let relay = fleet.relay(&format!("--target-file {}", fleet.site.path("targets")));
    relay.prints("ready");
    let mut options = DiskOptions::default();
    options.connection = fleet.options("db");
    options.connection.access = Access::Exclusive;
    let disk = Disk::open(&options).unwrap();
    let mut file = DiskFile::new(&disk).unwrap();
    file.write_at(b"mine", 0).and_then(|()| file.sync()).unwrap();

    let (_other, a) = fleet.target("db", "file = 'other.img'\ncapacity = '2MiB'", None);
    fleet.site.write("targets", format!("{a}\n{b}\n"));
    admin(&fleet.site.path("relay"), "reload").exited(0);
    fleet.wait_until_up(2);
    let error = fleet.connect("db").err().unwrap().to_string();
    assert!(error.contains(&a) && error.contains(&b), "{error}");

    own.signal(Signal::KILL);
    own.wait();
    let _own = fleet.target("db", FILE, Some(&b));
    let mut data = [0; 4];
    file.read_at(&mut data, 0).unwrap();
    assert_eq!(&data, b"mine");
}

#[test]
fn a_reload_adds_and_removes_targets_of_a_flag_file() {
    let fleet = Fleet::new(Wire::Shm);
    let ((_a, a), (_b, b)) = (fleet.target("a", MEMORY, None), fleet.target("b", MEMORY, None));
    let write = |targets: &[&str]| {
        fleet
            .site
            .write("flags.json", json!({ "doca_program_flags": { "target": targets } }).to_string())
    };
    let reload = || admin(&fleet.site.path("relay"), "reload");
    write(&[&a]);
    let relay = fleet.relay(&format!("--json {}", fleet.site.path("flags.json")));
    relay.prints("ready");
    let mut bystander = fleet.connect("a").unwrap();

    write(&[&a, &b, &b]);
    reload().exited(2).logged("given twice");
    write(&[&a, &b]);
    assert!(reload().exited(0).stdout.contains(&format!("{b}: added")));
    let mut io = fleet.connect("b").unwrap();
    assert_works(&mut io);

    write(&[&a]);
    reload().exited(1).logged("removed this connection's target");
    assert_works(&mut io);
    let forced = admin(&fleet.site.path("relay"), "reload --force");
    assert!(forced.exited(0).stdout.contains(&format!("{b}: removed")));
    end_of(&mut io);
    assert_eq!(fleet.connect("b").err().unwrap().cause(), Cause::NoSuchVolume);
    assert_works(&mut bystander);
}
