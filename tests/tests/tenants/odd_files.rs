//! Files that are huge, endless, pipes or of the wrong kind.

use std::fs;
use std::process::Command;

use rustix::fs::{CWD, FileType, Mode, mknodat};
use zcstore_harness::{Ended, FREE_PORT, Process, binary};

use crate::rig::Site;

const VOLUME: &str = "[[volume]]\nname = 'db'\nmemory = '1M'\n";

const FILES: [(&str, &str); 5] = [
    ("target_rdma", "--config"),
    ("target_rdma", "--json"),
    ("target_rdma", "--psk-file"),
    ("comch_to_rdma", "--tenant-file"),
    ("comch_to_rdma", "--target-file"),
];

fn target_with_admin_socket(site: &Site, flags: &str) -> Process {
    let script = format!("exec \"$0\" {FREE_PORT} --admin-socket admin {flags}");
    let mut command = Command::new("bash");
    command.args(["-c", &script]).arg(binary("target_rdma")).current_dir(site.path(""));
    let target = Process::spawn(&mut command);
    target.address();
    target
}

fn reload(site: &Site) -> Ended {
    Process::start("zcstore", ["admin", "--socket", &site.path("admin"), "reload"]).wait()
}

#[test]
fn no_configuration_takes_a_running_targets_memory() {
    let site = Site::new(VOLUME);
    let target = target_with_admin_socket(&site, "--config tenants.toml");
    target.limit_growth(512 << 20);
    let numbered = |count, line: &str| {
        String::from_iter((0..count).map(|number: u32| line.replace('N', &number.to_string())))
    };
    for (text, why) in [
        (numbered(60_000, &format!("kN{}=1\n", ".a".repeat(60))), "tables, lists and dotted keys"),
        (numbered(1_000_000, "[kN]\na=1\n"), "tables, lists and dotted keys"),
        (format!("a=[{}]", "{a=1},".repeat(2_000_000)), "tables, lists and dotted keys"),
        (format!("a={}", "[".repeat(100_000)), "recurs"),
        (format!("a=[{}]", "1,".repeat(8_000_000)), "words, spaces and signs"),
        (format!("{}=1", "a".repeat(16_000_000)), "at most 8192 bytes"),
    ] {
        site.write("tenants.toml", text);
        assert!(reload(&site).exited(2).logged(why).stderr.len() < 1000);
    }
    site.write("tenants.toml", VOLUME);
    reload(&site).exited(0);
}

#[test]
fn the_most_volumes_and_tenants_are_within_the_limits() {
    let pair = r#"
[[volume]]
name = "vN"
memory = 4096
block_size = 4096
read_only = false

[[tenant]]
name = "tN"
volumes = ["vN"]
read_only_volumes = []
slo.iops = 1
slo.p95_latency_us = 1000
slo.read_percent = 100
slo.request_size = 4096
slo.burst_ms = 100
max_connections = 1
max_queues = 1
max_lent_memory = "1GiB"
"#;
    let pairs = (0..16_384).map(|number: u32| pair.replace('N', &number.to_string()));
    Site::new(&String::from_iter(pairs)).run_target("--check --no-scheduler").exited(0);
}

#[test]
fn a_device_a_folder_and_a_long_line_are_refused_in_few_words() {
    let site = Site::new("");
    let long = site.write("long", format!("ann,{}", "a".repeat(60_000)));
    fs::set_permissions(&long, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
    for (program, flag) in FILES {
        for (path, why) in [("/dev/zero", "larger than"), ("/", "directory"), (&long, "")] {
            let ended = Process::start(program, ["--check", flag, path]).wait();
            assert!(ended.exited(2).logged(why).stderr.len() < 1000, "{flag} {path}");
        }
    }
}

#[test]
fn a_key_that_is_given_as_another_file_is_not_shown() {
    let site = Site::new("");
    let key = site.path("key");
    Process::start("zcstore", ["keygen", &key]).wait().exited(0);
    let text = fs::read_to_string(&key).unwrap();
    let digits = &text.rsplit(':').next().unwrap()[..16];
    for (program, flag) in FILES.into_iter().filter(|(_, flag)| *flag != "--psk-file") {
        let ended = Process::start(program, ["--check", flag, &key]).wait().exited(2);
        assert!(!ended.stderr.contains(digits), "{flag}");
    }
}

#[test]
fn a_pipe_without_a_writer_fails_one_reload_and_not_the_next() {
    let site = Site::new(VOLUME);
    let _target = target_with_admin_socket(&site, "--config tenants.toml");
    let config = site.path("tenants.toml");
    fs::remove_file(&config).unwrap();
    mknodat(CWD, &config, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).unwrap();
    reload(&site).exited(2).logged("it is a pipe");
    fs::remove_file(&config).unwrap();
    site.write("tenants.toml", VOLUME);
    reload(&site).exited(0);
}

#[test]
fn a_key_from_a_command_lasts_through_a_reload() {
    let site = Site::new(VOLUME);
    Process::start("zcstore", ["keygen", &site.path("key")]).wait().exited(0);
    let _target = target_with_admin_socket(&site, "--config tenants.toml --psk-file <(cat key)");
    site.write("tenants.toml", format!("{VOLUME}{}", VOLUME.replace("db", "logs")));
    let changes = reload(&site).exited(0).stdout;
    assert!(changes.contains("volume 'logs': added") && !changes.contains("key"), "{changes}");
}

#[test]
fn a_limit_on_file_sizes_is_an_error_and_not_a_death() {
    let site = Site::new(&format!("{VOLUME}[[tenant]]\nname = 'ann'\nvolumes = ['db']"));
    let (_servers, file) = (site.serve(&["ann"], ""), site.path("file"));
    for (program, flags) in [
        ("target_rdma", format!("{FREE_PORT} --backing-file {file} --capacity 1M")),
        ("zcstore", format!("get {file} --command-channel-name {}", site.channel("ann"))),
        ("zcstore", format!("keygen {file}")),
        ("initiator_comch", format!("--command-channel-name {}", site.channel("ann"))),
    ] {
        let mut command = Command::new("prlimit");
        command.arg("--fsize=10").arg(binary(program)).args(flags.split(' '));
        Process::spawn(command.env("STATE_DIRECTORY", site.path(""))).wait().exited(1);
        assert!(fs::metadata(&file).is_err(), "{flags}");
    }
}
