//! A volume or a key that cannot be used stays out, says why, and returns by itself.

use std::fs::{self, File};

use zcstore_client::{Access, Cause, DiskFile};
use zcstore_harness::{Wire, wait_for};

use crate::rig::{CONFIG, Servers, assert_prints, assert_works, end_of, keygen};
use crate::site::Site;

/// `ann` also has a volume `bad`, with these keys.
fn with_bad(keys: &str) -> String {
    CONFIG.replace("\"disk\"]", "'disk', 'bad']") + &format!("[[volume]]\nname = 'bad'\n{keys}\n")
}

fn start(site: Site) -> Servers {
    Servers::start(Wire::Shm, site, &["ann", "bob"], ["", ""])
}

fn is_up(servers: &Servers, volume: &str) -> bool {
    servers.target.metric(&format!("zcstore_target_volume_up{{volume=\"{volume}\"}}")).unwrap()
        == 1.0
}

fn problem(servers: &Servers, volume: &str) -> Option<String> {
    let status = servers.site.status("ann", "--interval 1ms --output-format json").json();
    let volumes = status["volumes"].as_array().unwrap();
    let volume = volumes.iter().find(|listed| listed["name"] == volume).unwrap();
    volume["paths"][0]["problem"].as_str().map(String::from)
}

#[test]
fn each_trouble_stays_with_its_volume_and_shows() {
    for (keys, why) in [
        ("file = 'missing.img'", "does not exist"),
        ("file = 'unmounted/a.img'\ncapacity = 4096", "unmounted"),
        ("file = 'small.img'\ncapacity = 8192", "lower the capacity"),
        ("file = 'locked.img'", "locked"),
        ("file = '.'", "neither a file"),
        ("memory = '900TiB'", "memory"),
    ] {
        let site = Site::calibrated(&with_bad(keys));
        site.write("small.img", [0; 4096]);
        let locked = File::open(site.write("locked.img", [0; 4096])).unwrap();
        locked.lock().unwrap();
        let servers = start(site);
        assert_works(&mut servers.connect("ann", "disk"));

        let error = servers.site.connect("ann", "bad").unwrap_err();
        assert_eq!(error.cause(), Cause::Unavailable);
        let reloaded = servers.reload(&with_bad(keys).replace("'bad']\n", "'bad']\nweight = 2"));
        let reloaded = reloaded.exited(0).stdout;
        assert!(reloaded.contains("changed weight"), "{reloaded}");
        let released = servers.admin("target", "release bad").exited(1).stderr;
        let logged = servers.target.logs("volume 'bad' is unavailable");
        for text in
            [error.to_string(), problem(&servers, "bad").unwrap(), logged, reloaded, released]
        {
            assert!(text.contains(why), "{text}");
        }
        assert_eq!(servers.target.log().matches("'bad' is unavailable").count(), 1);
        assert_eq!((is_up(&servers, "bad"), is_up(&servers, "disk")), (false, true));
    }
}

#[test]
fn a_disk_waits_for_a_late_mount_and_goes_on() {
    let site = Site::calibrated(&with_bad("file = 'mount/a.img'"));
    let [mount, away] = ["mount", "away"].map(|name| site.path(name));
    fs::create_dir(&mount).unwrap();
    site.write("mount/a.img", [7; 4096]);
    let mut servers = start(site);
    let disk = servers.open_disk("ann", "bad", Access::Exclusive).unwrap();
    let mut file = DiskFile::new(&disk).unwrap();

    servers.target.freeze();
    fs::rename(&mount, &away).unwrap();
    servers.restart_target();
    servers.target.logs("cannot serve the volume now");
    fs::rename(&away, &mount).unwrap();
    let mut data = [0; 4];
    file.read_at(&mut data, 0).unwrap();
    assert_eq!(data, [7; 4]);
    servers.target.logs("volume 'bad' is available again");
    assert!(is_up(&servers, "bad") && problem(&servers, "bad").is_none());
}

#[test]
fn only_a_start_or_a_reload_creates_a_file() {
    let servers = start(Site::calibrated(&with_bad("file = 'late/a.img'\ncapacity = '1MiB'")));
    fs::create_dir(servers.site.path("late")).unwrap();
    servers.target.logs("reload to create it");
    assert!(!fs::exists(servers.site.path("late/a.img")).unwrap());
    servers.admin("target", "reload").exited(0);
    assert_works(&mut servers.connect("ann", "bad"));
}

#[test]
fn a_lost_file_stops_no_reload_but_a_typo_does() {
    let servers = Servers::new();
    for typo in [with_bad("file = 'typo.img'"), CONFIG.replace("disk.img", "typo/disk.img")] {
        servers.reload(&typo).exited(2).logged("typo");
        servers.admin("target", "reload --force").exited(2).logged("typo");
        servers.admin("target", "reload --dry-run").exited(2).logged("typo");
    }
    assert_works(&mut servers.connect("ann", "disk"));

    fs::remove_file(servers.site.path("disk.img")).unwrap();
    let printed = servers.reload(&format!("{CONFIG}weight = 2\n")).exited(0).stdout;
    assert!(printed.contains("changed weight") && printed.contains("does not exist"), "{printed}");
    assert!(!fs::exists(servers.site.path("disk.img")).unwrap());
}

#[test]
fn a_file_that_is_replaced_under_a_client_is_served_only_after_a_reload() {
    let servers = Servers::new();
    let mut user = servers.connect("ann", "disk");
    fs::rename(servers.site.write("new.img", vec![9; 2 << 20]), servers.site.path("disk.img"))
        .unwrap();
    let error = end_of(&mut user);
    assert!(
        error.cause() == Cause::Unavailable && error.to_string().contains("replaced"),
        "{error}"
    );
    assert_eq!(servers.site.connect("ann", "disk").unwrap_err().cause(), Cause::Unavailable);
    assert!(!is_up(&servers, "disk"));
    servers.admin("target", "reload").exited(0);
    assert_eq!(servers.connect("ann", "disk").read(0, 4096).unwrap(), [9; 4096]);

    servers.site.write("disk.img", vec![8; 2 << 20]);
    wait_for("the overwriting to be noticed", || problem(&servers, "disk"));
    assert!(!servers.admin("target", "reload").exited(0).stdout.contains("unavailable"));
    assert_eq!(servers.connect("ann", "disk").read(0, 4096).unwrap(), [8; 4096]);
}

#[test]
fn a_reload_and_a_writer_find_out_at_once_what_has_been_done_to_a_file() {
    let servers = Servers::new();
    servers.site.write("disk.img", vec![8; 2 << 20]);
    let reloaded = servers.admin("target", "reload");
    assert_prints(reloaded, &["volume 'disk': closed, to be opened as it is now"]);
    assert_eq!(servers.connect("ann", "disk").read(0, 4096).unwrap(), [8; 4096]);

    fs::remove_file(servers.site.path("disk.img")).unwrap();
    let error = servers.open_disk("ann", "disk", Access::Exclusive).unwrap_err();
    assert!(error.to_string().contains("deleted"), "{error}");
}

#[test]
fn a_device_that_cannot_meet_an_slo_keeps_no_other_from_starting() {
    let greedy = "[[tenant]]\nname = 'cat'\nvolumes = ['disk']\n\
                  slo = { iops = 900000000, p95_latency_us = 1 }\n";
    let site = Site::calibrated(&format!("{CONFIG}{greedy}"));
    fs::write(site.path("disk.img"), vec![0; 2 << 20]).unwrap();
    let servers = start(site);
    assert_works(&mut servers.connect("ann", "db"));
    assert!(problem(&servers, "disk").unwrap().contains("cannot be met"));
    servers.reload(CONFIG).exited(0);
    assert_works(&mut servers.connect("ann", "disk"));
}

#[test]
fn a_key_file_that_the_target_lacks_keeps_only_its_tenant_out() {
    let site = Site::calibrated(&format!("{CONFIG}psk_file = 'late.key'\n"));
    keygen(&site, "bob.key");
    let servers = Servers::start(Wire::Shm, site, &["ann", "bob,psk-file=bob.key"], ["", ""]);
    assert_works(&mut servers.connect("ann", "db"));
    assert!(servers.target.logs("tenant 'bob': a key is unavailable").contains("late.key"));
    servers.reload_relay(&["ann", "bob"]).exited(0);
    assert_eq!(servers.site.connect("bob", "db").unwrap_err().cause(), Cause::Denied);

    servers.reload_relay(&["ann", "bob,psk-file=bob.key"]).exited(0);
    fs::copy(servers.site.path("bob.key"), servers.site.path("late.key")).unwrap();
    wait_for("the key to be read", || servers.site.connect("bob", "db").ok());
}

#[test]
fn a_key_file_that_the_relay_lacks_closes_only_its_channel() {
    let site = Site::calibrated(&format!("{CONFIG}psk_file = 'bob.key'\n"));
    keygen(&site, "bob.key");
    let servers = Servers::start(Wire::Shm, site, &["ann", "bob,psk-file=late.key"], ["", ""]);
    assert_works(&mut servers.connect("ann", "db"));
    assert!(servers.relay.logs("stays closed").contains("late.key"));
    assert!(servers.admin("relay", "reload").exited(0).stdout.contains("unavailable"));
    fs::copy(servers.site.path("bob.key"), servers.site.path("late.key")).unwrap();
    servers.admin("relay", "reload").exited(0);
    assert_works(&mut servers.connect("bob", "db"));
}
