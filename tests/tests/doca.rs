//! The real programs with the DOCA back end, on the SDK's test double. `tests/scripts/doca` runs this.

#![cfg(feature = "doca")]

use std::process::Command;

use rustix::process::Signal;
use zcstore_harness::doca::{DPU, HOST, STORAGE};
use zcstore_harness::{
    Deployment, FREE_PORT, Process, Programs, any_cpu, binary, file_flag, unique_channel,
};

const LOAD: &str = "--operation write --validate-writes --pattern random --output-format json";

/// With `orderly`, the double aborts if a map is destroyed before its imports.
fn start(program: &str, flags: &str, orderly: bool) -> Process {
    let mut command = Command::new(binary(program));
    command.args(flags.split_whitespace()).envs(orderly.then_some(("DOCA_DOUBLE_ORDERLY", "1")));
    Process::spawn(&mut command)
}

/// No flag names the transport: it follows from the devices.
fn deploy(orderly: bool) -> Deployment {
    let flags = format!("-d {STORAGE} {FREE_PORT} --capacity 16M");
    let target = start("target_rdma", &flags, orderly);
    let (address, channel) = (target.address(), unique_channel());
    let flags =
        format!("-d {DPU} -r {HOST} --storage-server {address} --command-channel-name {channel}");
    let relay = start("comch_to_rdma", &flags, orderly);
    relay.prints("transport doca");
    Deployment { relay, target, address, channel }
}

#[test]
fn three_processes_run_validated_loads_and_tear_down_in_order() {
    let mut deployment = deploy(true);
    let cpu = any_cpu();
    let shapes = [
        (format!("-d {HOST} --cpu {cpu} --cpu {cpu}"), 5000),
        ("-d mlx5_0 --buffer-size 192 --queue-depth 300".into(), 2000),
        ("-d ens1f0 --buffer-size 1M --queue-depth 8".into(), 40),
    ];
    for (shape, count) in shapes {
        let channel = &deployment.channel;
        let flags = format!(
            "{LOAD} {shape} --run-limit-operation-count {count} --command-channel-name {channel}"
        );
        let result = start("initiator_comch", &flags, true).wait().exited(0).json();
        assert_eq!((&result["transport"], &result["operations"]), (&"doca".into(), &count.into()));
        assert!(result["blocks_checked"].as_u64().unwrap() > 0);
    }
    // The double aborts at exit if anything was leaked.
    for server in [&mut deployment.relay, &mut deployment.target] {
        server.signal(Signal::TERM);
        server.wait().exited(0);
    }
}

#[test]
fn each_lost_peer_is_survived_or_named() {
    let endless = format!("{LOAD} -d {HOST} --duration 1h");
    let mut deployment = deploy(false);
    let doomed = deployment.initiator(&endless);
    doomed.logs("connected");
    drop(doomed);
    deployment.relay.logs("ended: the ");
    deployment.benchmark(&format!("-d {HOST} --run-limit-operation-count 100"));

    let mut initiator = deployment.initiator(&endless);
    initiator.logs("connected");
    deployment.target.signal(Signal::KILL);
    initiator.wait().exited(1).logged("the target ");
    deployment.relay.signal(Signal::TERM);
    deployment.relay.wait().exited(0);

    let deployment = deploy(false);
    let mut initiator = deployment.initiator(&endless);
    initiator.logs("connected");
    deployment.relay.signal(Signal::KILL);
    initiator.wait().exited(1).logged("the relay ");
}

#[test]
fn tenants_are_served_on_a_representor_and_warned_that_they_share_it() {
    let text = r#"
        volume = [{ name = "db", memory = "1MiB" }, { name = "logs", memory = "1MiB" }]
        tenant = [{ name = "ann", volumes = ["db"] }, { name = "bob", volumes = ["logs"] }]
    "#;
    let (_file, config) = file_flag("--config", text);
    let (_target, address) =
        Deployment::start_target(&format!("-d {STORAGE} {FREE_PORT} {config}"));
    let [ann, bob] = [unique_channel(), unique_channel()];
    let tenants = format!(
        "--tenant ann,representor={HOST},channel={ann} --tenant bob,representor={HOST},channel={bob}"
    );
    let relay =
        start("comch_to_rdma", &format!("-d {DPU} --storage-server {address} {tenants}"), false);
    relay.prints("transport doca");
    relay.logs(&format!("share representor {HOST}"));
    let run = |channel: &str| {
        let flags = format!("{LOAD} -d {HOST} --volume logs --run-limit-operation-count 200");
        Deployment::start_initiator(channel, &flags).wait()
    };
    assert_eq!(run(&bob).exited(0).json()["transport"], "doca");
    run(&ann).exited(1).logged("no volume 'logs' for this tenant");
}

#[test]
fn a_wrong_device_or_representor_lists_the_candidates() {
    let cases = [
        (
            format!("-d 99:00.0 -r {HOST}"),
            1,
            "mlx5_2 (enp3s0f0s0, 0000:03:00.0), for a relay's RDMA or a target",
        ),
        (format!("-d {DPU} -r 99:00.0"), 1, "--representor one of: 0000:3b:00.0; 0000:3b:00.1"),
        (format!("-d {HOST} -r {HOST}"), 1, "does not support a Comch server"),
        (format!("-d {DPU}"), 2, "--representor one of: 0000:3b:00.0; 0000:3b:00.1"),
        (format!("-r {HOST}"), 2, "needs --device"),
        (format!("-d {DPU} -r {HOST} --transport tcp"), 2, "--representor"),
        (format!("-d {DPU} -r {HOST} --mtu 1024"), 2, "--mtu"),
        (format!("-d {DPU} -r {HOST} --pkey 0x8001"), 2, "--pkey"),
        (
            format!("-d p0 -r {HOST}"),
            1,
            "p0 does not support a GID; give --rdma-device a scalable function",
        ),
        (
            format!("-d p0 -r {HOST} --rdma-device {STORAGE}"),
            1,
            "does not support importing memory over PCI",
        ),
    ];
    for (flags, status, message) in cases {
        start("comch_to_rdma", &flags, false).wait().exited(status).logged(message);
    }
}

#[test]
fn an_initiator_says_why_it_falls_back_to_the_software_channel() {
    let flags = format!("-d {STORAGE} --control-timeout 50ms --sdk-log-level 60");
    Deployment::start_initiator(&unique_channel(), &flags)
        .wait()
        .exited(1)
        .logged("DOCA double: log level 60")
        .logged("error: 81:00.0 does not support a Comch client");
}

#[test]
fn the_doctor_reports_capabilities_and_the_version_says_doca() {
    let report = start("zcstore", "doctor --require doca", false).wait().exited(0).stdout;
    for line in [
        "doca   ok",
        "for a relay's Comch it lacks a Comch server",
        "for a relay's RDMA it lacks a GID",
        "8 sends and 32 receives of 512 bytes",
        "representors: 0000:3b:00.0",
    ] {
        assert!(report.contains(line), "{report}");
    }
    assert!(start("comch_to_rdma", "-v", false).wait().stdout.contains("(with DOCA)"));
}

#[test]
fn a_relay_waits_for_its_dying_predecessors_channel() {
    let Deployment { relay, target: _target, address, channel } = deploy(false);
    let flags =
        format!("-d {DPU} -r {HOST} --storage-server {address} --command-channel-name {channel}");
    let successor = start("comch_to_rdma", &flags, false);
    successor.logs("DOCA test double");
    drop(relay);
    successor.prints("ready");
}

#[test]
fn a_relay_reaches_two_targets_through_its_scalable_function_and_idle_ones_sleep() {
    let targets = ["first", "second"].map(|name| {
        let (file, config) =
            file_flag("--config", format!("volume = [{{ name = '{name}', memory = '4MiB' }}]"));
        (name, Deployment::start_target(&format!("-d {STORAGE} {FREE_PORT} {config}")), file)
    });
    let (channel, [(_, (_, first), _), (_, (_, second), _)]) = (unique_channel(), &targets);
    let flags = format!(
        "-d p0 --rdma-device mlx5_2 -r {HOST} --target {first} --target {second} --command-channel-name {channel}"
    );
    let relay = start("comch_to_rdma", &flags, false);
    relay.logs("DOCA RDMA on mlx5_2");
    for (name, (target, _), _) in &targets {
        let flags = format!("{LOAD} -d {HOST} --volume {name} --run-limit-operation-count 500");
        assert_eq!(
            Deployment::start_initiator(&channel, &flags).wait().exited(0).json()["transport"],
            "doca"
        );

        let mut options = Deployment::options(&channel);
        (options.device, options.volume) = (Some(HOST.into()), Some((*name).into()));
        let _idle = zcstore_client::Volume::open(&options).unwrap();
        // A worker that polled would wake at least once in each of these pauses.
        let wakeups = || {
            std::thread::sleep(std::time::Duration::from_millis(20));
            target.context_switches()
        };
        zcstore_harness::wait_for("the target to sleep", || (wakeups() == wakeups()).then_some(()));
    }
}

#[test]
fn a_queue_beyond_the_devices_limit_is_refused_with_the_limit() {
    let deployment = deploy(false);
    let mut options = Deployment::options(&deployment.channel);
    options.device = Some(HOST.into());
    let connection = zcstore_client::Connection::open(&options).unwrap();
    let _queues: Vec<_> = (0..8).map(|_| connection.open_queue(4).unwrap()).collect();
    let refusal = connection.open_queue(4).unwrap_err().to_string();
    assert!(refusal.contains("allows a connection 8 queues"), "{refusal}");
    deployment.benchmark(&format!("-d {HOST} --run-limit-operation-count 100"));
}

/// Servers of one build on a double with only the quirk that is named.
fn with_quirk(programs: &Programs, quirk: &str) -> (Deployment, impl Fn(&str, &str) -> Process) {
    let (quirk, programs) = (quirk.to_owned(), programs.clone());
    let start = move |name: &str, flags: &str| {
        Process::spawn(programs.command(name, flags).env("DOCA_DOUBLE_QUIRKS", &quirk))
    };
    let target = start("target_rdma", &format!("-d {STORAGE} {FREE_PORT} --capacity 16M"));
    let (address, channel) = (target.address(), unique_channel());
    let relay = start(
        "comch_to_rdma",
        &format!("-d {DPU} -r {HOST} --storage-server {address} --command-channel-name {channel}"),
    );
    relay.prints("transport doca");
    let place = format!("-d {HOST} --command-channel-name {channel}");
    (Deployment { relay, target, address, channel }, move |name: &str, flags: &str| {
        start(name, &format!("{flags} {place}"))
    })
}

fn first_release() -> Programs {
    Programs::In(
        std::env::var_os("ZCSTORE_TEST_RELEASE").expect("run this with tests/scripts/doca").into(),
    )
}

/// Kills one initiator, and has the next run a validated load. Returns all that was logged, if that fails.
fn survives(programs: &Programs, quirk: &str) -> Result<(), String> {
    let (deployment, start) = with_quirk(programs, quirk);
    if quirk == "reused-connections" || quirk == "none" {
        // A target without a queue sleeps.
        let (idle, _doomed) =
            (deployment.target.cpu_seconds(), start("initiator_comch", "--duration 1h"));
        zcstore_harness::wait_for("a load", || {
            (deployment.target.cpu_seconds() > idle + 0.1).then_some(())
        });
    }
    let ended = start(
        "initiator_comch",
        &format!("{LOAD} --control-timeout 3s --run-limit-operation-count 3000"),
    )
    .wait();
    if ended.code == Some(0) { Ok(()) } else { Err(ended.stderr + &deployment.relay.log()) }
}

#[test]
fn each_quirk_breaks_the_first_release_and_not_this_one() {
    let symptoms = [
        ("switchdev", "doca_ctx_start: DOCA_ERROR_NOT_SUPPORTED"),
        ("small-limits", "DOCA_ERROR_INVALID_VALUE"),
        ("late-payload", "the buffer was left as it was"),
        ("reused-connections", "reused under its producer or consumer"),
    ];
    survives(&first_release(), "none").unwrap();
    for (quirk, symptom) in symptoms {
        let log = survives(&first_release(), quirk).expect_err(quirk);
        assert!(log.contains(symptom), "{quirk}: {log}");
        survives(&Programs::Current, quirk).unwrap();
    }
}

#[test]
fn the_acceptance_test_passes_and_catches_the_first_releases_early_replies() {
    let test = |deployment: &Deployment| {
        let flags = format!(
            "doctor --test --capacity 16M -d {HOST} --command-channel-name {}",
            deployment.channel
        );
        start("zcstore", &flags, false).wait()
    };
    assert!(test(&deploy(false)).exited(0).stdout.contains("over doca"));
    let printed = test(&with_quirk(&first_release(), "late-payload").0).exited(1).stdout;
    let line = printed.lines().find(|it| it.contains("FAIL  order of payload and reply"));
    assert!(
        line.is_some_and(|it| it.ends_with("completed before its data had arrived")),
        "{printed}"
    );
}
