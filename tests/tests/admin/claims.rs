//! Claims that outlast their connections, as an operator sees them and ends them.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};
use zcstore_client::{Access, Cause};
use zcstore_harness::{FileSystem, Process, Route, Wire, wait_for};

use crate::rig::{CONFIG, MIB, Servers, assert_prints, host_name};

/// An export of `disk` whose state is on the build's disk, since `/tmp` may be in memory.
struct Export(tempfile::TempDir);

impl Export {
    fn new() -> Self {
        Self(zcstore_harness::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    fn start(&self, servers: &Servers, flags: &str) -> Process {
        servers.export(&format!("--state {} {flags}", self.0.path().join("state").display()))
    }

    fn run_and_crash(&self, servers: &Servers, flags: &str) {
        let mut export = self.start(servers, flags);
        export.prints("ready");
        assert_eq!(away(servers), json!([]));
        export.signal(Signal::KILL);
        export.wait();
        wait_for("it to be away", || away(servers).get(0).map(drop));
    }
}

fn away(servers: &Servers) -> Value {
    servers.admin("target", "connections --output-format json").exited(0).json()["away"].clone()
}

fn claim(servers: &Servers, volume: &str) -> Result<(), Cause> {
    let disk =
        servers.open_disk("ann", volume, Access::Exclusive).map_err(|error| error.cause())?;
    disk.close().map_err(|error| error.cause())
}

fn a_claim_whose_client_is_away_is_shown_until_an_operator_releases_it(route: Route) {
    let (mut servers, export, host) = (Servers::on(route, CONFIG), Export::new(), host_name());
    export.run_and_crash(&servers, "");
    servers.restart_target();
    let listed = &away(&servers)[0];
    assert_eq!(
        json!([listed["volume"], listed["tenant"], listed["host"]]),
        json!(["disk", "ann", host])
    );
    let table = servers.admin("target", "connections").exited(0).stdout;
    let row: Vec<_> = table.lines().last().unwrap().split_whitespace().collect();
    assert_eq!(row, ["disk", "ann", &host, listed["last_connected"].as_str().unwrap()]);

    let status = |flags| {
        servers.tool(&format!("status --volume disk --interval 1ms {flags}")).wait().exited(0)
    };
    let shown = &status("--output-format json").json()["volumes"][0]["claim"];
    assert_eq!(
        *shown,
        json!({ "tenant": "ann", "host": host, "away_since": listed["last_connected"] })
    );
    assert!(status("").stdout.contains(&format!("{host}  ")));
    assert_eq!(claim(&servers, "disk"), Err(Cause::Claimed));

    if !route.is_direct {
        servers.admin("relay", "release disk").exited(2).logged("only a target");
    }
    servers.admin("target", "release nothing").exited(2).logged("there is no volume 'nothing'");
    let released = servers.admin("target", "release disk --output-format json").exited(0).json();
    assert_eq!(released["released"], *listed);
    assert_prints(
        servers.admin("target", "release disk"),
        &["no client had a claim; any writer may have the volume"],
    );
    servers.restart_target();
    assert_eq!((away(&servers), claim(&servers, "disk")), (json!([]), Ok(())));
}

fn a_claim_that_is_in_use_is_not_released(route: Route) {
    let (servers, export) = (Servers::on(route, CONFIG), Export::new());
    let running = export.start(&servers, "");
    running.prints("ready");
    servers.admin("target", "release disk").exited(1).logged("has a connected writer");
    assert_eq!(claim(&servers, "disk"), Err(Cause::Claimed));
}

#[test]
fn a_copy_of_a_file_inherits_neither_its_claim_nor_its_evictions() {
    let (servers, evicted) = (Servers::new(), Export::new());
    let mut running = evicted.start(&servers, "");
    running.prints("ready");
    running.freeze();
    let id = servers.only_connection();
    assert_prints(
        servers.admin("target", &format!("evict {id}")),
        &[&format!("evicted connection {id}; its client is refused from now on")],
    );
    running.signal(Signal::KILL);
    running.wait();
    Export::new().run_and_crash(&servers, "");

    let paths = ["disk.img", "copy.img"].map(|name| servers.site.path(name));
    Process::spawn(Command::new("cp").arg("--archive").args(paths)).wait().exited(0);
    servers.configure(&CONFIG.replace("disk.img", "copy.img"));
    servers.admin("target", "reload --force").exited(0);
    assert_eq!((away(&servers), claim(&servers, "disk")), (json!([]), Ok(())));
    // It never heard of its eviction, and so takes itself to have a claim on the original.
    evicted.start(&servers, "").wait().exited(1).logged("--start-afresh");
    evicted.start(&servers, "--start-afresh").prints("ready");
}

#[test]
fn a_damaged_claim_shows_in_status_and_a_release_repairs_it() {
    let mut servers = Servers::new();
    let (image, flags) = (servers.site.path("disk.img"), rustix::fs::XattrFlags::empty());
    rustix::fs::setxattr(image, "user.zcstore.claim", b"junk\n", flags).unwrap();
    servers.restart_target();
    let status = || servers.tool("status --volume disk --interval 1ms").wait().exited(0).stdout;
    assert_eq!(claim(&servers, "disk"), Err(Cause::Claimed));
    assert!(status().contains("its claim cannot be read"));
    servers.admin("target", "release disk").exited(0);
    assert!(!status().contains("cannot be read"));
    assert_eq!(claim(&servers, "disk"), Ok(()));
}

fn fill(disk: &FileSystem) {
    let mut filler = File::create(disk.path.join("filler")).unwrap();
    for bytes in [MIB as usize, 4096, 4096, 1024] {
        while filler.write_all(&vec![1; bytes]).is_ok() {}
        let _ = filler.sync_all();
    }
}

fn serving(disk: &FileSystem) -> Servers {
    let image = disk.path.join("disk.img");
    Servers::on(Wire::Shm, &CONFIG.replace("disk.img", image.to_str().unwrap()))
}

#[test]
#[ignore = "needs root: tests/scripts/verbs"]
fn as_root_a_disk_that_fills_up_still_has_room_for_a_take_over_and_an_eviction() {
    let disk = FileSystem::new("ext4", 16 * MIB);
    let (mut servers, [old, new]) = (serving(&disk), [(); 2].map(|()| Export::new()));
    fill(&disk);
    old.run_and_crash(&servers, "");
    new.run_and_crash(&servers, "--take-over");
    servers.restart_target();
    old.start(&servers, "").wait().exited(1).logged("is claimed by");

    let running = new.start(&servers, "");
    running.prints("ready");
    servers.admin("target", &format!("evict {}", servers.only_connection())).exited(0);
}

#[test]
#[ignore = "needs root: tests/scripts/verbs"]
fn as_root_no_writer_is_admitted_until_there_is_room_for_its_claim() {
    let disk = FileSystem::new("ext4", 16 * MIB);
    fs::write(disk.path.join("disk.img"), vec![1; 2 * MIB as usize]).unwrap();
    fill(&disk);
    let servers = serving(&disk);
    let refusal = servers.open_disk("ann", "disk", Access::ReadWrite).unwrap_err();
    assert!(
        refusal.cause() == Cause::NoSpace && refusal.to_string().contains("make room"),
        "{refusal}"
    );
    servers.open_disk("ann", "disk", Access::ReadOnly).unwrap();
    fs::remove_file(disk.path.join("filler")).unwrap();
    wait_for("the room to be free", || claim(&servers, "disk").ok());
}

zcstore_harness::both_ways!(
    Shm,
    Tcp,
    [
        a_claim_whose_client_is_away_is_shown_until_an_operator_releases_it,
        a_claim_that_is_in_use_is_not_released,
    ]
);
