//! The real programs with the DOCA back end, on the SDK's test double. `tests/scripts/doca` runs this.

#![cfg(feature = "doca")]

use rustix::process::Signal;
use zcstore_harness::doca::{DPU, HOST, STORAGE};
use zcstore_harness::{
    Deployment, FREE_PORT, Process, Programs, any_cpu, file_flag, unique_channel, wait_for,
};

const LOAD: &str =
    "--operation write --validate-writes --allow-overwrite --pattern random --output-format json";

/// Has the double abort if a map is destroyed before its imports.
const ORDERLY: Option<(&str, &str)> = Some(("DOCA_DOUBLE_ORDERLY", "1"));

/// `setting` is one of the double's environment variables.
fn start(program: &str, flags: &str, setting: Option<(&str, &str)>) -> Process {
    Process::spawn(Programs::Current.command(program, flags).envs(setting))
}

/// No flag names the transport: it follows from the devices.
fn deploy(setting: Option<(&str, &str)>) -> Deployment {
    let flags = format!("-d {STORAGE} {FREE_PORT} --capacity 16M");
    let target = start("target_rdma", &flags, setting);
    let (address, channel) = (target.address(), unique_channel());
    let flags =
        format!("-d {DPU} -r {HOST} --storage-server {address} --command-channel-name {channel}");
    let relay = start("comch_to_rdma", &flags, setting);
    relay.prints("transport doca");
    Deployment { relay: zcstore_harness::RelayRole::of(relay, &channel), target, address, channel }
}

#[test]
fn three_processes_run_validated_loads_and_tear_down_in_order() {
    let mut deployment = deploy(ORDERLY);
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
        let result = start("initiator_comch", &flags, ORDERLY).wait().exited(0).json();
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
    let mut deployment = deploy(None);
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

    let deployment = deploy(None);
    let mut initiator = deployment.initiator(&endless);
    initiator.logs("connected");
    deployment.relay.signal(Signal::KILL);
    initiator.wait().exited(1).logged("the relay ");
}

#[test]
fn tenants_share_a_representor_only_if_that_is_allowed() {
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
    let flags = format!("-d {DPU} --storage-server {address} {tenants}");
    let refusal = start("comch_to_rdma", &flags, None).wait().exited(2);
    refusal.logged(&format!("share representor {HOST}"));
    let relay = start("comch_to_rdma", &format!("{flags} --allow-shared-tenants"), None);
    relay.prints("transport doca");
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
        start("comch_to_rdma", &flags, None).wait().exited(status).logged(message);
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
    let report = start("zcstore", "doctor --require doca", None).wait().exited(0).stdout;
    for line in [
        "doca   ok",
        "for a relay's Comch it lacks a Comch server",
        "for a relay's RDMA it lacks a GID",
        "8 sends and 32 receives of 512 bytes",
        "representors: 0000:3b:00.0",
    ] {
        assert!(report.contains(line), "{report}");
    }
    assert!(start("comch_to_rdma", "-v", None).wait().stdout.contains("(with DOCA)"));
}

#[test]
fn a_relay_waits_for_its_dying_predecessors_channel() {
    let Deployment { relay, target: _target, address, channel } = deploy(None);
    let flags =
        format!("-d {DPU} -r {HOST} --storage-server {address} --command-channel-name {channel}");
    let successor = start("comch_to_rdma", &flags, None);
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
    let relay = start("comch_to_rdma", &flags, None);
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
        wait_for("the target to sleep", || (wakeups() == wakeups()).then_some(()));
    }
}

#[test]
fn a_queue_beyond_the_devices_limit_is_refused_with_the_limit() {
    let deployment = deploy(None);
    let mut options = Deployment::options(&deployment.channel);
    options.device = Some(HOST.into());
    let connection = zcstore_client::Connection::open(&options).unwrap();
    let _queues: Vec<_> = (0..8).map(|_| connection.open_queue(4).unwrap()).collect();
    let refusal = connection.open_queue(4).unwrap_err().to_string();
    assert!(refusal.contains("allows a connection 8 queues"), "{refusal}");
    deployment.benchmark(&format!("-d {HOST} --run-limit-operation-count 100"));
}

/// The other tests have all the quirks at once, and one might hide what another does.
#[test]
fn with_each_quirk_alone_a_load_passes_after_an_initiator_was_killed() {
    for quirk in
        ["none", "switchdev", "small-limits", "late-payload", "reused-connections", "strict-stop"]
    {
        println!("{quirk}");
        let setting = Some(("DOCA_DOUBLE_QUIRKS", quirk));
        let deployment = deploy(setting);
        let load = |length: &str| {
            let channel = &deployment.channel;
            let flags = format!("{LOAD} {length} -d {HOST} --command-channel-name {channel}");
            start("initiator_comch", &flags, setting)
        };
        // A target without a queue sleeps.
        let (idle, doomed) = (deployment.target.cpu_seconds(), load("--duration 1h"));
        wait_for("a load", || (deployment.target.cpu_seconds() > idle + 0.1).then_some(()));
        drop(doomed);
        load("--run-limit-operation-count 3000").wait().exited(0);
    }
}

#[test]
fn the_acceptance_test_passes_and_catches_a_device_that_completes_writes_early() {
    let test = |deployment: Deployment| {
        let flags = format!(
            "doctor --test --capacity 16M -d {HOST} --command-channel-name {}",
            deployment.channel
        );
        start("zcstore", &flags, None).wait()
    };
    assert!(test(deploy(None)).exited(0).stdout.contains("over doca"));
    let printed = test(deploy(Some(("DOCA_DOUBLE_EARLY_COMPLETIONS", "1")))).exited(1).stdout;
    let line = printed.lines().find(|line| line.contains("FAIL  order of payload and reply"));
    assert!(
        line.is_some_and(|line| line.ends_with("completed before its data had arrived")),
        "{printed}"
    );
}
