//! What a client that has no relay refuses, and what it tells its user.

use std::fs;

use rustix::process::{Resource, Signal};
use zcstore_client::{Cause, Connection, Direct, Error, Key, Options, Peer};
use zcstore_harness::{Deployment, Ended, FREE_PORT, Process, unique_channel};

use crate::keys::KeyFile;

/// The command is refused before it dials.
const NOWHERE: &str = "--target 127.0.0.1:1";

fn start(command: &str) -> Process {
    let (program, flags) = command.split_once(' ').unwrap();
    Process::start(program, flags.split_whitespace())
}

fn run(command: &str) -> Ended {
    start(command).wait()
}

fn start_target(flags: &str) -> (Process, String) {
    Deployment::start_target(&format!("{FREE_PORT} --memory 1M {flags}"))
}

fn direct(address: &str) -> Options {
    let mut options = Options::default();
    options.direct = Some(Direct::to([address]));
    options
}

#[test]
fn a_flag_that_would_be_ignored_is_refused_with_its_fix() {
    let relayed = format!("--command-channel-name {} --control-timeout 10ms", unique_channel());
    let (too_long, relays_job) = (format!("--tenant {}", "x".repeat(2000)), "to comch_to_rdma");
    let cases = [
        (&*relayed, "--plaintext", "--plaintext needs --target"),
        (&relayed, "--write-mode auto", "--write-mode needs --target"),
        (&relayed, "--psk-file key", "--psk-file needs --target"),
        (&relayed, "--tenant oltp", "channel as --command-channel-name"),
        (&relayed, "--ib-port 1", relays_job),
        (&relayed, "--gid-index 1", relays_job),
        (&relayed, "--pkey 0x8001", relays_job),
        (&relayed, "--mtu 1024", relays_job),
        (&relayed, "--traffic-class 0", relays_job),
        (&relayed, "--service-level 0", relays_job),
        (NOWHERE, "--command-channel-name storage_zero_copy_comch", "a tenant with --tenant"),
        (NOWHERE, "--relay-user root", "leave out --relay-user"),
        (NOWHERE, "--transport doca", "needs a relay on the BlueField"),
        (NOWHERE, "--rdma-device mlx5_0", "give --device"),
        (NOWHERE, "--tenant a,psk-file=key", "give --tenant a, and its key as --psk-file"),
        ("--storage-server 127.0.0.1:1", "--relay-user root", "--target uses no relay"),
        (NOWHERE, "--tenant=", "the tenant's name is empty"),
        (NOWHERE, &too_long, "the tenant's name is too long"),
    ];
    for (way, flag, fix) in cases {
        for program in ["initiator_comch", "zcstore status"] {
            run(&format!("{program} {way} {flag}")).exited(2).logged(fix);
        }
    }
    let transport = run(&format!("zcstore status {relayed} --transport tcp"));
    transport.exited(2).logged("--transport needs --target");
    run(&format!("zcstore doctor {NOWHERE}")).exited(2).logged("add --test");
    run(&format!("zcstore status {relayed}")).exited(1).logged("--target HOST:PORT");
}

#[test]
fn the_library_refuses_what_a_direct_client_would_ignore() {
    let (_target, address) = start_target("");
    let refuses = |change: fn(&mut Options), field: &str| {
        let mut options = direct(&address);
        change(&mut options);
        let error = Connection::open(&options).unwrap_err();
        assert!(matches!(&error, Error::Invalid(why) if why.contains(field)), "{error}");
    };
    refuses(|options| options.device = Some("mlx5_0".into()), "Options::device");
    refuses(|options| options.channel = "oltp".into(), "Options::channel");
    refuses(|options| options.relay_user = Some("root".into()), "Options::relay_user");
}

#[test]
fn printed_options_hold_no_key() {
    let key = Key::generate().unwrap();
    let mut direct = Direct::to(["storage:7420"]);
    direct.key = Some(key.clone());
    assert!(format!("{direct:?}").contains(&format!("key: Some(<{}>)", key.name())));
}

#[test]
fn a_flag_file_names_targets() {
    let ((_target, address), folder) = (start_target(""), zcstore_harness::tempdir().unwrap());
    let file = folder.path().join("flags.json");
    fs::write(&file, format!(r#"{{"doca_program_flags": {{"target": ["{address}"]}}}}"#)).unwrap();
    let flags = "--transport tcp --write-mode pull --run-limit-operation-count 1";
    let ended = run(&format!("initiator_comch --json {} {flags}", file.display())).exited(0);
    let ended = ended.logged(&format!("connected to the target at {address}, transport tcp"));
    assert_eq!(ended.stderr.lines().count(), 1, "{}", ended.stderr);
}

#[test]
fn a_short_command_is_quiet_and_says_once_why_it_fails() {
    let (key, other) = (KeyFile::new(), KeyFile::new());
    let (mut target, address) = start_target(&key.flag());
    let status = |flags: &str| start(&format!("zcstore status --target {address} {flags}"));
    assert_eq!(status(&format!("{} --interval 1ms", key.flag())).wait().exited(0).stderr, "");

    let stranger = format!("{} --tenant nobody", key.flag());
    for (flags, why) in [("", "--psk-file"), (&other.flag(), "--psk-file"), (&stranger, "nobody")] {
        let log = status(flags).wait().exited(1).logged(why).stderr;
        assert!(log.lines().count() == 1 && !log.contains("relay"), "{log}");
    }

    target.freeze();
    let late = status(&format!("{} --control-timeout 300ms", key.flag())).wait().exited(1);
    assert!(
        late.stderr.contains("the target") && !late.stderr.contains("relay"),
        "{}",
        late.stderr
    );
    target.signal(Signal::KILL);
    target.wait();
}

#[test]
fn status_says_why_one_of_several_targets_is_down() {
    let ((_open, open), (_keyed, keyed)) = (start_target(""), start_target(&KeyFile::new().flag()));
    let flags = format!("--target {open} --target {keyed} --interval 1ms --output-format json");
    let ended = run(&format!("zcstore status {flags}")).exited(0);
    assert_eq!(ended.stderr, "");
    let targets = &ended.json()["targets"];
    assert!(targets[0]["up"] == true && targets[0]["problem"].is_null(), "{targets}");
    let problem = targets[1]["problem"].as_str().unwrap();
    assert!(targets[1]["up"] == false && problem.contains("--psk-file"), "{targets}");
}

#[test]
fn what_a_relay_would_be_blamed_for_is_the_clients_own() {
    let ((_first, first), (_second, second)) = (start_target(""), start_target(""));
    let mut options = Options::default();
    options.direct = Some(Direct::to([first, second]));
    let error = Connection::open(&options).unwrap_err();
    let is_ours =
        matches!(error, Error::Ended { peer: Peer::Initiator, cause: Cause::Invalid, .. });
    assert!(is_ours, "{error}");
}

#[test]
fn a_client_that_is_short_of_descriptors_does_not_blame_its_target() {
    let (target, address) = start_target("");
    target.freeze();
    let mut status = start(&format!("zcstore status --target {address} --control-timeout 5s"));
    status.comes_to_rest();
    status.limit(Resource::Nofile, 8);
    target.signal(Signal::CONT);
    status.wait().exited(1).logged("the initiator cannot link to the target").logged("open files");
}

#[test]
fn an_export_whose_key_is_withdrawn_says_that_it_needs_a_restart() {
    let (old, new, folder) = (KeyFile::new(), KeyFile::new(), zcstore_harness::tempdir().unwrap());
    let target =
        format!("target_rdma --listen-address {} --memory 1M", zcstore_harness::private_host());
    let mut first = start(&format!("{target} --listen-port 0 {}", old.flag()));
    let (address, folder) = (first.address(), folder.path().display());
    let files = format!("--socket {folder}/socket --state {folder}/state");
    let export = start(&format!("zcstore nbd {files} --target {address} {}", old.flag()));
    export.prints("ready");
    first.stop();
    let (_, port) = address.split_once(':').unwrap();
    let _second = start(&format!("{target} --listen-port {port} {}", new.flag()));
    export.logs("restart it with the new one");
}
