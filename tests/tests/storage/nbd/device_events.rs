//! An export under load, while the RDMA device of its relay and target changes or fails.

use std::process::Command;

use zcstore_harness::{
    Deployment, FREE_PORT, Process, Wire, binary, in_guest, unique_channel, wait_for,
};

use super::Export;
use super::model::Load;
use crate::rig::{Folder, MEMORY, Rig};

const ADDRESS: &str = "198.51.100.1";

/// Both servers on a Soft-RoCE device of their own. The volume is in memory, so a restart would lose it.
struct Site {
    load: Load,
    export: Export,
    rig: Rig,
    device: &'static str,
}

fn run(script: &str) -> String {
    in_guest(script).exited(0).stdout
}

/// Where the device's table has an address that starts with `prefix`.
fn gid_index(device: &str, prefix: &str) -> Option<String> {
    let report = Process::start("zcstore", ["doctor"]).wait().stdout;
    let line = report
        .lines()
        .find(|it| it.contains(&format!(" {prefix}")) && it.ends_with(&format!(" {device}if")))?;
    line.split_whitespace().nth(1).map(Into::into)
}

impl Site {
    fn new(device: &'static str) -> Self {
        run(&format!(
            "modprobe dummy; ip link add {device}if mtu 4200 up type dummy; ip address add {ADDRESS}/32 dev {device}if
             rdma link add {device} type rxe netdev {device}if"
        ));
        let (folder, index) =
            (Folder::new(), wait_for("the address", || gid_index(device, ADDRESS)));
        let start = |program, flags: String| {
            let mut command = Command::new(binary(program));
            command.args(format!("--device {device} --gid-index {index} {flags}").split(' '));
            command.env("LD_PRELOAD", std::env::var_os("ZCSTORE_TEST_PRELOAD").unwrap());
            Process::spawn(command.env("ZCSTORE_TEST_FATAL", folder.path("")))
        };
        let target = start("target_rdma", format!("{FREE_PORT} {MEMORY}"));
        let (address, channel) = (target.address(), unique_channel());
        let relay = start(
            "comch_to_rdma",
            format!("--storage-server {address} --command-channel-name {channel}"),
        );
        let relay = zcstore_harness::RelayRole::of(relay, &channel).ready();
        let rig = Rig::of(Deployment { relay, target, address, channel }, folder, Wire::Verbs);
        let export = Export::new(&rig, "");
        let load = Load::start(&rig, &export);
        load.advance(1);
        Self { load, export, rig, device }
    }

    fn servers(&self) -> [&Process; 2] {
        [&self.rig.servers.relay, &self.rig.servers.target]
    }

    fn set_link(&self, state: &str) {
        run(&format!("ip link set {}if {state}", self.device));
    }

    fn make_next_event_fatal(&self, server: &Process) {
        self.rig.folder.write(&server.id().to_string(), b"");
    }

    /// One line for each time that the device is open, with the kernel's number for that.
    fn contexts(&self) -> Vec<String> {
        run(&format!("rdma resource show ctx dev {}", self.device))
            .lines()
            .map(Into::into)
            .collect()
    }

    fn finish(self) {
        self.load.advance(2);
        self.load.finish(&self.rig);
        drop((self.export, self.rig));
        run(&format!("rdma link delete {0}; ip link delete {0}if", self.device));
    }
}

#[test]
#[ignore = "needs a guest: tests/scripts/verbs"]
fn in_guest_a_load_outlasts_a_port_that_goes_down() {
    let site = Site::new("down");
    site.set_link("down");
    site.servers().iter().for_each(|it| drop(it.logs("down port 1: port error")));
    site.export.process.logs("holding requests");
    site.rig.servers.relay.logs("has no link on down port 1");
    site.set_link("up");
    site.servers().iter().for_each(|it| drop(it.logs("down port 1: port active")));
    site.finish();
}

#[test]
#[ignore = "needs a guest: tests/scripts/verbs"]
fn in_guest_a_load_follows_an_address_to_another_gid_index() {
    let (site, mut others) = (Site::new("moved"), 0);
    let before = gid_index("moved", ADDRESS).unwrap();
    run(&format!("ip address delete {ADDRESS}/32 dev movedif"));
    site.export.process.logs("holding requests");
    // The old entry is free only once no queue pair uses it.
    wait_for("another address to take its place", || {
        others += 1;
        run(&format!(
            "ip address flush dev movedif scope global; ip address add 203.0.113.{}/32 dev movedif",
            others % 200 + 1
        ));
        gid_index("moved", "203.0.113.").filter(|it| *it == before)
    });
    run(&format!("ip address add {ADDRESS}/32 dev movedif"));
    let after = wait_for("the address", || gid_index("moved", ADDRESS));
    assert_ne!(after, before);
    run("ip address flush dev movedif to 203.0.113.0/24");
    site.rig
        .servers
        .relay
        .logs(&format!("GID {after} ({ADDRESS}, RoCE v2) to GID {after} ({ADDRESS}"));
    site.finish();
}

#[test]
#[ignore = "needs a guest: tests/scripts/verbs"]
fn in_guest_each_server_opens_its_device_again_after_a_fatal_event() {
    let site = Site::new("reset");
    let _idle = site.rig.connect(zcstore_client::Access::ReadOnly);
    for (host, server) in (1..).zip(site.servers()) {
        let before = site
            .contexts()
            .into_iter()
            .find(|it| it.contains(&format!(" pid {} ", server.id())))
            .unwrap();
        site.make_next_event_fatal(server);
        run(&format!("ip address add 203.0.113.{host}/32 dev resetif"));
        server.logs("closed RDMA device reset");
        server.logs("opened RDMA device reset again");
        site.load.advance(2);
        let after = site.contexts();
        assert!(after.len() == 2 && !after.contains(&before), "{before}, {after:?}");
    }
    site.finish();
}

#[test]
#[ignore = "needs a guest: tests/scripts/verbs"]
fn in_guest_a_load_outlasts_a_device_that_is_removed() {
    let site = Site::new("gone");
    site.servers().iter().for_each(|it| site.make_next_event_fatal(it));
    site.set_link("down");
    site.servers().iter().for_each(|it| drop(it.logs("closed RDMA device gone")));
    // This would block for as long as a server had it open.
    run("rdma link delete gone");
    site.servers()
        .iter()
        .for_each(|it| drop(it.logs("cannot open the RDMA device yet: no device matches 'gone'")));
    site.set_link("up");
    run("rdma link add gone type rxe netdev goneif");
    site.finish();
}
