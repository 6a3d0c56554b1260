//! Scratch volumes are for load generators, and all others are for data.

use std::fs;

use zcstore_client::{Access, Cause, Connection, Disk, DiskOptions, Options};
use zcstore_harness::{Deployment, Ended, Process, Wire};

fn tool(servers: &Deployment, flags: &str) -> Ended {
    let flags = format!("{flags} --command-channel-name {}", servers.channel);
    Process::start("zcstore", flags.split_whitespace()).wait()
}

#[test]
fn nothing_that_stores_data_uses_a_scratch_volume() {
    let (servers, folder) = (Deployment::new(Wire::Shm), zcstore_harness::tempdir().unwrap());
    let path = |name| format!("{}/{name}", folder.path().display());
    fs::write(path("data"), [1; 4096]).unwrap();
    for flags in [
        format!("put {}", path("data")),
        format!("put {} --shared", path("data")),
        format!("put {} --take-over", path("data")),
        format!("nbd --socket {} --state {}", path("nbd"), path("nbd.state")),
        format!("nbd --read-only --socket {} --state {}", path("nbd"), path("nbd.state")),
        format!("vhost --socket {} --state {}", path("vhost"), path("vhost.state")),
    ] {
        tool(&servers, &flags).exited(1).logged("scratch volume").logged("--memory SIZE");
    }
    let mut options = DiskOptions::default();
    options.connection.channel = servers.channel.clone();
    assert_eq!(Disk::open(&options).err().unwrap().cause(), Cause::Denied);
    let mut options = Options::default();
    options.channel = servers.channel.clone();
    assert_eq!(Connection::open(&options).err().unwrap().cause(), Cause::Denied);

    // None has left a claim behind, and a program may read.
    servers.benchmark("--operation write --run-limit-operation-count 10");
    options.access = Access::ReadOnly;
    assert!(Connection::open(&options).unwrap().geometry().scratch);
    assert!(tool(&servers, "status --interval 1ms").exited(0).stdout.contains(" scratch "));
}

#[test]
fn no_load_generator_overwrites_data_in_memory_unless_it_is_told_to() {
    let folder = zcstore_harness::tempdir().unwrap();
    let path = |name| format!("{}/{name}", folder.path().display());
    fs::write(path("data"), vec![1; 8 << 20]).unwrap();
    fs::write(path("config"), "[[volume]]\nname = 'm'\nmemory = '8MiB'\n").unwrap();
    for volume in ["--memory 8M".into(), format!("--config {}", path("config"))] {
        let servers = Deployment::with_flags(Wire::Shm, &volume, "");
        let is_intact = || {
            tool(&servers, &format!("get {}", path("copy"))).exited(0);
            fs::read(path("copy")).unwrap() == fs::read(path("data")).unwrap()
        };
        tool(&servers, &format!("put {}", path("data"))).exited(0);
        tool(&servers, "doctor --test --capacity 8M --io-timeout 1m").exited(0);
        let load = "--operation write --run-limit-operation-count 10";
        for load in [load, "--execution-strategy read_write_data_validity_test"] {
            servers.initiator(load).wait().exited(2).logged("--allow-overwrite");
        }
        assert!(is_intact());
        servers.benchmark(&format!("{load} --allow-overwrite"));
        assert!(!is_intact());
    }
}
