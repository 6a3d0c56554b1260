//! What a reload of the target changes, and what it leaves alone.

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use zcstore_client::{Access, Cause, DiskFile};
use zcstore_harness::{Process, Wire, wait_for};

use crate::rig::{CONFIG, MIB, Servers, assert_prints, assert_works, end_of};
use crate::site::Site;

const NEW_FILE: &str = "[[volume]]\nname = 'new'\nfile = 'new.img'\ncapacity = '1MiB'\n";

fn without_disk() -> String {
    CONFIG.replace(", \"disk\"", "").replace(
        "name = \"disk\"\nfile = \"disk.img\"\ncapacity = \"2MiB\"",
        "name = 'other'\nmemory = 4096",
    )
}

#[test]
fn it_adds_changes_and_removes_and_says_what() {
    let servers = Servers::new();
    let mut bystander = servers.connect("ann", "db");
    bystander.write(4096, &[7; 4096]).unwrap();
    assert_prints(servers.reload(CONFIG), &["nothing has changed"]);

    let more =
        CONFIG.replace(r#"volumes = ["db"]"#, "volumes = ['db', 'new']\nweight = 3") + NEW_FILE;
    let added = format!(
        "volume 'new': added, with access = read-write, file = {}, size = 1 MiB",
        servers.site.path("new.img")
    );
    assert_prints(
        servers.reload(&more),
        &[
            &format!("volume 'new': created {}, which is empty", servers.site.path("new.img")),
            "tenant 'bob': added volume 'new' = read-write",
            "tenant 'bob': changed weight from 1 to 3",
            &added,
        ],
    );
    assert_works(&mut servers.connect("bob", "new"));
    wait_for("the connection to go", || (servers.connections("target").len() == 1).then_some(()));

    assert_prints(
        servers.reload(CONFIG),
        &[
            "volume 'new': removed",
            "tenant 'bob': removed volume 'new'",
            "tenant 'bob': changed weight from 3 to 1",
        ],
    );
    assert_eq!(servers.site.connect("bob", "new").unwrap_err().cause(), Cause::NoSuchVolume);
    // The file stays, and is free for another target.
    let file = fs::File::open(servers.site.path("new.img")).unwrap();
    wait_for("the lock to go", || file.try_lock().ok());
    assert_eq!(bystander.read(4096, 4096).unwrap(), [7; 4096]);
}

#[test]
fn a_failure_gives_its_line_and_changes_nothing() {
    let servers = Servers::new();
    let locked = fs::File::open(servers.site.write("locked.img", [0; 4096])).unwrap();
    locked.lock().unwrap();
    let files = servers.site.files();
    // Each of these would also create a file, grow another, and take a volume from a tenant.
    let sound = CONFIG.replace("2MiB", "3MiB").replace(r#"volumes = ["db"]"#, "volumes = ['new']")
        + NEW_FILE;
    for (more, status, complaint) in [
        (
            "[[tenant]]\nname = 'cat'\nvolumes = ['nowhere']",
            2,
            "line 23, key `volumes`: there is no [[volume]] named",
        ),
        (
            "[[volume]]\nname = 'locked'\nfile = 'locked.img'",
            1,
            "line 23: volume 'locked': cannot serve",
        ),
        (
            "[[volume]]\nname = 'short'\nfile = 'locked.img'\ncapacity = 8192",
            2,
            "4096 bytes, not the capacity",
        ),
        ("[[volume]]\nname = 'huge'\nmemory = '900TiB'", 2, "line 23, key `memory`"),
        (
            "[[tenant]]\nname = 'cat'\nvolumes = ['db']\nslo = { iops = 9, p95_latency_us = 1 }",
            2,
            "line 24, key `p95_latency_us`: tenant 'cat' asks for 1",
        ),
        (
            "[[tenant]]\nname = 'cat'\nvolumes = ['db']\npsk_file = []",
            2,
            "line 24, key `psk_file`: name a key file",
        ),
    ] {
        servers.reload(&format!("{sound}{more}\n")).exited(status).logged(complaint);
        assert_eq!(
            (servers.site.files(), servers.file_bytes("disk.img")),
            (files.clone(), 2 * MIB)
        );
        assert_works(&mut servers.connect("bob", "db"));
    }
    assert_prints(servers.reload(CONFIG), &["nothing has changed"]);
}

#[test]
fn what_an_open_volume_cannot_become_is_refused() {
    let site = Site::calibrated(&format!(
        "{CONFIG}[[volume]]\nname = 'old'\nfile = 'old.img'\nread_only = true\n"
    ));
    site.write("old.img", [0; 4096]);
    let config = fs::read_to_string(site.path("tenants.toml")).unwrap();
    let servers = Servers::start(Wire::Shm, site, &["ann"], ["", ""]);
    for (from, to, complaint) in [
        ("4MiB", "8MiB", "line 3, key `memory`: a memory volume keeps its size"),
        ("\"2MiB\"", "'2MiB'\nblock_size = 512", "open with blocks of 4096"),
        ("read_only = true", "read_only = false", "open only for reading"),
        (
            "read_only = true",
            "read_only = true\ncapacity = 8192",
            "a read-only volume is not grown",
        ),
    ] {
        servers.site.write("tenants.toml", config.replace(from, to));
        servers.admin("target", "reload").exited(2).logged(complaint);
    }
}

#[test]
fn a_volume_in_use_goes_only_by_force() {
    let servers = Servers::new();
    let (mut user, mut bystander) = (servers.connect("ann", "disk"), servers.connect("ann", "db"));
    let refusal = servers.reload(&without_disk()).exited(1);
    refusal
        .logged(&format!(
            "would end connection 1 (tenant 'ann', host {}, process {} ",
            crate::rig::host_name(),
            std::process::id()
        ))
        .logged("replaced volume 'disk'")
        .logged("--force");
    assert_works(&mut user);

    let forced = servers.admin("target", "reload --force").exited(0).stdout;
    assert!(
        forced.contains("volume 'disk': removed") && forced.contains("connection 1 ("),
        "{forced}"
    );
    assert_eq!(end_of(&mut user).cause(), Cause::NoSuchVolume);
    assert_works(&mut bystander);
    servers.reload(CONFIG).exited(0);
    assert_works(&mut servers.connect("ann", "disk"));
}

#[test]
fn a_file_is_known_by_its_inode() {
    let servers = Servers::new();
    let mut user = servers.connect("ann", "disk");
    user.write(4096, &[7; 4096]).unwrap();
    fs::rename(servers.site.path("disk.img"), servers.site.path("moved.img")).unwrap();
    let moved = CONFIG.replace("disk.img", "moved.img");
    servers.reload(&moved).exited(0);
    assert_works(&mut user);
    drop(user);
    wait_for("the connection to go", || servers.connections("target").is_empty().then_some(()));

    let renamed = moved.replace("\"disk\"", "'renamed'");
    servers.reload(&renamed).exited(0);
    let mut user = servers.connect("ann", "renamed");
    assert_eq!(user.read(4096, 4096).unwrap(), [7; 4096]);

    fs::rename(servers.site.write("backup.img", vec![9; 2 << 20]), servers.site.path("moved.img"))
        .unwrap();
    let forced = servers.admin("target", "reload --force").exited(0).stdout;
    assert!(forced.starts_with("volume 'renamed': replaced"), "{forced}");
    assert_eq!(servers.connect("ann", "renamed").read(4096, 4096).unwrap(), [9; 4096]);
}

fn taking_a_grant_away_ends_only_what_relied_on_it(wire: Wire) {
    let servers = Servers::on(wire, CONFIG);
    let (mut bystander, mut writer) = (servers.connect("ann", "db"), servers.connect("bob", "db"));
    let reader = servers.open_disk("bob", "db", zcstore_client::Access::ReadOnly).unwrap();
    let read_only = CONFIG.replace(r#"volumes = ["db"]"#, "read_only_volumes = ['db']");
    let printed = servers.reload(&read_only).exited(0).stdout;
    assert_eq!(printed.matches(": ended").count(), 1, "{printed}");
    let error = end_of(&mut writer);
    assert!(error.cause() == Cause::Denied && error.to_string().contains("only read"), "{error}");
    assert_eq!(reader.outages().reconnects, 0);

    let mut reader = servers.connect("bob", "db");
    assert_eq!(reader.write(0, &[1; 4096]).unwrap_err().cause(), Cause::ReadOnly);
    servers.reload(&CONFIG.replace(r#"volumes = ["db"]"#, "volumes = ['disk']")).exited(0);
    assert_eq!(end_of(&mut reader).cause(), Cause::NoSuchVolume);

    let mut last = servers.connect("bob", "disk");
    servers.reload(&CONFIG[..CONFIG.rfind("[[tenant]]").unwrap()]).exited(0);
    assert_eq!(end_of(&mut last).cause(), Cause::Denied);
    assert_works(&mut bystander);
}

fn a_running_load_gets_its_new_terms(wire: Wire) {
    let servers = Servers::on(wire, &format!("{CONFIG}max_iops = 1\n"));
    let flags = "--allow-overwrite --operation write --validate-writes --size 1M --queue-depth 16 --io-timeout 60s";
    let mut load =
        servers.site.initiator("bob", &format!("{flags} --run-limit-operation-count 2000"));
    let metric = |name| {
        servers.target.metric(&format!(r#"zcstore_target_{name}{{tenant="bob",volume="db"}}"#))
    };
    wait_for("the limit to hold", || metric("throttled_total").filter(|&it| it > 0.0));
    // At its first rate, it would need more than half an hour.
    servers.reload(CONFIG).exited(0);
    load.wait().exited(0);

    let mut load = servers.site.initiator("bob", &format!("{flags} --duration 1h"));
    let _rival = servers
        .site
        .initiator("ann", "--volume db --offset 1M --size 1M --duration 1h --io-timeout 60s");
    let written = || servers.site.activity("bob")["writes"].as_u64().unwrap();
    let alone = CONFIG.replace(r#"["db", "disk"]"#, "['disk']");
    let slo = "slo = { iops = 5000, p95_latency_us = 500 }";
    for config in [slo, "weight = 9", slo, "max_iops = 900"]
        .map(|it| format!("{CONFIG}{it}\n"))
        .into_iter()
        .chain([alone, CONFIG.into()])
    {
        servers.reload(&config).exited(0);
        let before = written();
        wait_for("more writes", || (written() > before + 64).then_some(()));
    }
    servers.reload(&format!("{CONFIG}max_iops = 1\n")).exited(0);
    wait_for("the limit to hold again", || {
        metric("queue_depth").filter(|&it| it == 16.0 && written() == written())
    });
    servers.reload(CONFIG).exited(0);
    load.signal(Signal::INT);
    assert!(!load.wait().stderr.contains("error"));
}

#[test]
#[ignore = "needs root and loop devices: tests/scripts/verbs"]
fn as_root_a_device_that_is_being_served_can_be_measured() {
    let site = Site::new("");
    let losetup = |flags: String| {
        Process::spawn(Command::new("losetup").args(flags.split(' '))).wait().exited(0).stdout
    };
    let device = losetup(format!("--find --show {}", site.write("device", vec![0; 4 << 20])));
    // The kernel detaches it when its last user has gone.
    let _user = fs::File::open(device.trim()).unwrap();
    losetup(format!("--detach {}", device.trim()));
    let config = CONFIG.replace("disk.img", device.trim());
    site.write("tenants.toml", &config);
    let servers = Servers::start(Wire::Shm, site, &["ann"], ["", ""]);
    servers.reload(&config.replace(r#"["db"]"#, "['disk']")).exited(0);
    servers.target.logs("measuring only reads");
}

#[test]
fn a_check_works_beside_the_server_and_leaves_no_trace() {
    let servers = Servers::new();
    let files = servers.site.files();
    let check = |config: &str| {
        servers.configure(config);
        servers.site.run_target(&format!("--check --admin-socket {}", servers.site.path("target")))
    };
    let uncalibrated = CONFIG.replace(
        r#"volumes = ["db"]"#,
        "volumes = ['disk', 'new']\nslo = { iops = 900000000, p95_latency_us = 1 }",
    );
    check(&(uncalibrated + NEW_FILE)).exited(2).logged("cannot be met");
    assert_prints(
        check(&(CONFIG.replace("2MiB", "3MiB") + NEW_FILE)),
        &["the configuration is valid"],
    );
    check(&CONFIG.replace("disk.img", "typo/disk.img")).exited(2).logged("line 7, key `file`");
    check(&CONFIG.replace("memory", "memry")).exited(2).logged("line 3");
    check(&CONFIG.replace("4MiB", "900TiB")).exited(2).logged("line 3");
    check(&format!("{CONFIG}slo = {{ iops = 9, p95_latency_us = 1 }}\n"))
        .exited(2)
        .logged("line 17");
    assert_eq!((servers.site.files(), servers.file_bytes("disk.img")), (files, 2 * MIB));
    assert_prints(servers.reload(CONFIG), &["nothing has changed"]);
}

crate::on_fabrics!(
    taking_a_grant_away_ends_only_what_relied_on_it,
    a_running_load_gets_its_new_terms
);

#[test]
fn a_client_that_names_no_volume_resumes_although_its_tenant_has_got_a_second() {
    let mut servers = Servers::on(Wire::Shm, &CONFIG.replace(r#"["db", "disk"]"#, r#"["disk"]"#));
    let disk = servers.open_disk("ann", "", Access::Exclusive).unwrap();
    let mut file = DiskFile::new(&disk).unwrap();
    file.write_at(b"mine", 0).unwrap();
    servers.reload(CONFIG).exited(0);
    servers.restart_target();
    let mut found = [0; 4];
    file.read_at(&mut found, 0).unwrap();
    assert_eq!(found, *b"mine");
}
