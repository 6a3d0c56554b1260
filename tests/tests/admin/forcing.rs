//! Which reloads take `--force`, and what `--dry-run` says of them.

use std::fs;

use rustix::process::Signal;
use zcstore_harness::{Wire, wait_for};

use crate::rig::{CONFIG, MIB, Servers, assert_prints, assert_works, end_of, keygen};
use crate::site::Site;

fn volumes() -> &'static str {
    &CONFIG[..CONFIG.find("[[tenant]]").unwrap()]
}

/// The files as they are must be refused for this reason, however the reload is asked for.
#[track_caller]
fn assert_refused(servers: &Servers, role: &str, why: &str) {
    let server = if role == "target" { &servers.target } else { &servers.relay };
    let failures = || server.metric(&format!("zcstore_{role}_reload_failures_total")).unwrap();
    let before = failures();
    for command in ["reload --dry-run", "reload"] {
        servers.admin(role, command).exited(1).logged(why).logged("--force");
    }
    server.signal(Signal::HUP);
    wait_for("the signal to be refused", || (failures() == before + 2.0).then_some(()));
    servers.admin(role, "reload --dry-run --force").exited(0);
}

#[test]
fn a_first_tenant_cuts_nobody_off_unless_forced() {
    let site = Site::calibrated(volumes());
    let (target, address) = site.target(&format!("--admin-socket {}", site.path("target")));
    let _relay = site.relay(&address, &[], &format!("--command-channel-name {}", site.channel("")));
    let mut user = zcstore_harness::BlockingIo::new(site.connect("", "disk").unwrap(), 4096);
    site.write("tenants.toml", format!("{}[[tenant]]\nname = 'a'\nvolumes = ['db']\n", volumes()));
    let reload = |flags| crate::rig::admin(&site.path("target"), flags);
    reload("reload").exited(1).logged("end connection 1 (tenant 'default'").logged("--tenant");
    assert_works(&mut user);
    reload("reload --force").exited(0);
    end_of(&mut user);
    target.logs("connection 1 (tenant 'default'");
}

#[test]
fn an_edit_that_may_be_a_slip_ends_nobody_at_the_target() {
    let config = format!("{CONFIG}[[tenant]]\nname = 'cat'\nvolumes = ['db']\n");
    let servers = Servers::on(Wire::Shm, &config);
    keygen(&servers.site, "bob.key");
    let mut users = [servers.connect("ann", "disk"), servers.connect("bob", "db")];
    for (edited, why) in [
        (config.replace("bob", "rob"), "has no tenant 'bob'"),
        (config.replace("\"disk\"", "'disc'"), "renamed or replaced volume 'disk'"),
        (config.replace("disk.img", "disc.img"), "renamed or replaced volume 'disk'"),
        (config.replace("\"bob\"", "'bob'\npsk_file = 'bob.key'"), "only with its own key"),
        (config[..config.find("[[tenant]]\nname = \"bob\"").unwrap()].into(), "no tenant 'bob'"),
        (volumes().into(), "has no tenant 'ann'"),
    ] {
        servers.configure(&edited);
        assert_refused(&servers, "target", why);
        users.iter_mut().for_each(assert_works);
    }
    servers.site.write("tenants.toml", "");
    servers.admin("target", "reload --force").exited(2);
    assert_prints(servers.reload(&config), &["nothing has changed"]);
    assert!(!fs::exists(servers.site.path("disc.img")).unwrap());

    // This one can mean only one thing.
    servers.reload(&config.replace("\"2MiB\"", "'2MiB'\nread_only = true")).exited(0);
    end_of(&mut users[0]);
    assert_works(&mut users[1]);
}

#[test]
fn data_and_keys_are_kept_even_with_no_client_connected() {
    let site = Site::calibrated(&format!("{CONFIG}psk_file = 'bob.key'\n"));
    let config = fs::read_to_string(site.path("tenants.toml")).unwrap();
    keygen(&site, "bob.key");
    let servers = Servers::start(Wire::Shm, site, &["ann"], ["", ""]);
    let renamed = config.replace("\"db\"", "'bd'");
    servers.site.write("tenants.toml", &renamed);
    servers.admin("target", "reload --dry-run").exited(0);
    assert_works(&mut servers.connect("ann", "db"));
    wait_for("the connection to go", || servers.connections("target").is_empty().then_some(()));
    assert_refused(&servers, "target", "discard the data of memory volume 'db'");
    servers.configure(CONFIG);
    assert_refused(&servers, "target", "serve tenant 'bob' without a key");
    servers.configure(volumes());
    assert_refused(&servers, "target", "every volume to the default tenant");
}

#[test]
fn a_volume_is_not_replaced_by_an_empty_one_even_with_no_client_connected() {
    let servers = Servers::new();
    servers.configure(&CONFIG.replace("file = \"disk.img\"\ncapacity", "memory"));
    assert_refused(&servers, "target", "replace volume 'disk' with an empty one in memory");
    servers.configure(&CONFIG.replace("disk.img", "disc.img"));
    assert_refused(&servers, "target", "disc.img does not exist");
    assert!(!fs::exists(servers.site.path("disc.img")).unwrap());
    for command in ["reload --force --dry-run", "reload --force"] {
        let printed = servers.admin("target", command).exited(0).stdout;
        assert!(printed.contains("disc.img, which is empty"), "{printed}");
    }
}

#[test]
fn a_volume_whose_claim_is_away_is_not_replaced() {
    let servers = Servers::new();
    let export = servers.export(&format!("--state {}", servers.site.path("state")));
    export.prints("ready");
    export.signal(Signal::KILL);
    wait_for("the connection to go", || servers.connections("target").is_empty().then_some(()));
    servers.site.write("other.img", vec![9; 2 << 20]);
    servers.configure(&CONFIG.replace("disk.img", "other.img"));
    assert_refused(&servers, "target", "may return");
}

#[test]
fn an_export_that_waits_for_its_file_is_not_given_up_for_another() {
    let servers = Servers::new();
    let export = servers.export("");
    export.prints("ready");
    fs::rename(servers.site.write("new.img", vec![9; 2 << 20]), servers.site.path("disk.img"))
        .unwrap();
    export.logs("holding requests");
    assert_refused(&servers, "target", "is waiting");
}

#[test]
fn an_edit_that_may_be_a_slip_ends_nobody_at_the_relay() {
    let servers =
        Servers::start(Wire::Shm, Site::calibrated(CONFIG), &["ann", "bob", "cat"], ["", ""]);
    keygen(&servers.site, "bob.key");
    let mut bob = servers.connect("bob", "db");
    let list = fs::read_to_string(servers.site.path("tenants.list")).unwrap();
    for (edited, why) in [
        (list.replace("bob", "rob"), "removed this channel"),
        (list.lines().next().unwrap().into(), "removed this channel"),
        (list.replace("bob,", "rob,"), "to another tenant"),
        (list.replace("bob,", "bob,psk-file=bob.key,"), "its first key"),
    ] {
        servers.site.write("tenants.list", edited);
        assert_refused(&servers, "relay", why);
        assert_works(&mut bob);
    }
    assert_prints(servers.reload_relay(&["ann", "bob", "cat"]), &["nothing has changed"]);
}

#[test]
fn a_dry_run_prints_what_the_reload_does_and_leaves_no_trace() {
    let servers = Servers::new();
    let (mut bob, files) = (servers.connect("bob", "db"), servers.site.files());
    let edited = CONFIG.replace("2MiB", "3MiB").replace("[\"db\"]", "['new']");
    servers
        .configure(&(edited + "[[volume]]\nname = 'new'\nfile = 'new.img'\ncapacity = '1MiB'\n"));
    servers.site.write("tenants.list", format!("ann,channel={}", servers.site.channel("ann")));
    let changes = |role, flags| {
        let command = format!("reload --output-format json {flags}");
        servers.admin(role, &command).exited(0).json()["changes"].take()
    };
    let foreseen = ["target", "relay"].map(|role| changes(role, "--dry-run"));
    assert_eq!((servers.site.files(), servers.file_bytes("disk.img")), (files, 2 * MIB));
    assert_works(&mut bob);
    assert!(foreseen.iter().all(|lines| lines.to_string().contains(": ended")), "{foreseen:?}");
    assert_eq!(changes("target", ""), foreseen[0]);
    assert_eq!(changes("relay", "")[0], foreseen[1][0]);
}
