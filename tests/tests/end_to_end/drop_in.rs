//! The programs under NVIDIA's names.

use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::{Value, json};
use zcstore_harness::{Ended, FREE_PORT, Process, any_cpu, binary, file_flag, unique_channel};

/// A release's names for target, relay and initiator.
type Names = [&'static str; 3];

const OURS: Names = ["target_rdma", "comch_to_rdma", "initiator_comch"];
const DOCA_2: Names = [
    "doca_storage_zero_copy_target_rdma",
    "doca_storage_zero_copy_comch_to_rdma",
    "doca_storage_zero_copy_initiator_comch",
];
const DOCA_3: Names = [
    "doca_storage_target_rdma",
    "doca_storage_comch_to_rdma_zero_copy",
    "doca_storage_initiator_comch",
];

const RULE: &str = "+================================================+";

fn start(names: Names, role: usize, flags: &str) -> Process {
    let mut command = Command::new(binary(OURS[role]));
    Process::spawn(
        command.arg0(format!("./storage/{}", names[role])).args(flags.split_whitespace()),
    )
}

/// One run, after which both servers must exit by themselves. Returns target, relay and initiator.
fn run(names: Names, target_flags: &str, flags: &str) -> [Ended; 3] {
    let mut target = start(names, 0, &format!("{FREE_PORT} {target_flags}"));
    let address = target.address();
    let channel = format!("--command-channel-name {}", unique_channel());
    let mut relay = start(names, 1, &format!("{channel} --storage-server {address}"));
    relay.prints("ready on");
    let initiator = start(names, 2, &format!("{channel} {flags}")).wait();
    assert_ne!(initiator.code, Some(2), "{}", initiator.stderr);
    [target.wait().exited(0), relay.wait().exited(0), initiator]
}

fn result(names: Names, target_flags: &str, flags: &str) -> Value {
    let [.., initiator] = run(names, target_flags, &format!("--output-format json {flags}"));
    initiator.exited(0).json()
}

fn two_workers() -> String {
    format!("--cpu {0} --cpu {0}", any_cpu())
}

/// The labels of the stats block.
fn labels(ended: &Ended) -> Vec<&str> {
    let block = ended.stdout.lines().filter(|line| line.starts_with(['|', '+']));
    block.map(|line| line.split(':').next().unwrap()).collect()
}

#[test]
fn the_name_selects_the_channel_and_the_timeout() {
    for (names, channel, timeout) in [
        (OURS, "storage_zero_copy_comch", "10s"),
        (DOCA_2, "storage_zero_copy_comch", "10s"),
        (DOCA_3, "doca_storage_comch", "5s"),
    ] {
        for role in [1, 2] {
            let help = start(names, role, "--help").wait().exited(0).stdout;
            let help = help.split_whitespace().collect::<Vec<_>>().join(" ");
            assert!(help.contains(&format!("[default: {channel}]")), "{help}");
            assert!(help.contains(&format!("teardown [default: {timeout}]")), "{help}");
            assert!(start(names, role, "-v").wait().stdout.starts_with(names[role]));
        }
    }
}

#[test]
fn a_2_10_run_keeps_its_layout() {
    let flags = "-l 50 --sdk-log-level 40 --operation read --run-limit-operation-count 1001";
    let ended = run(DOCA_2, "", &format!("{flags} {}", two_workers()));
    for (ended, name) in ended.iter().zip(DOCA_2) {
        let opening = format!("{name}: v{}\n{{\n\t", env!("CARGO_PKG_VERSION"));
        assert!(ended.stdout.starts_with(&opening), "{}", ended.stdout);
    }
    let [target, relay, initiator] = ended;
    let thin = RULE.replace('=', "-");
    for server in [target, relay] {
        let expected = [RULE, "| Stats", RULE, "| Thread[0]", "| PE hit rate", &thin, RULE];
        assert_eq!(labels(&server), expected);
    }
    let printed = initiator.exited(0).stdout;
    assert!(printed.contains("\tsdk-log-level : 40\n"), "{printed}");
    assert!(printed.contains("| Operation count: 1001\n"), "{printed}");
}

#[test]
fn in_2_10_each_buffer_has_its_own_slot() {
    let flags = "--operation write --validate-writes --per-cpu-buffer-count 12 --buffer-size 4160";
    let flags = format!("{flags} {} --run-limit-operation-count 480", two_workers());
    let result = result(DOCA_2, "", &flags);
    assert_eq!(result["settings"]["size"], 2 * 12 * 4160);
    assert_eq!(result["settings"]["batch_size"], 3);
    assert_eq!(result["operations"], 480);
    assert!(result["blocks_checked"].as_u64().unwrap() >= 240);
}

#[test]
fn in_2_10_buffers_may_be_of_any_size_and_number() {
    // More than a queue holds, more than the volume holds, and longer than a request.
    for (capacity, buffers, size, count, parts) in
        [("1M", 5000, 64, 12_000, 1), ("1M", 64, 65_536, 200, 1), ("64M", 1, (16 << 20) + 64, 4, 2)]
    {
        let flags = format!(
            "--operation write --validate-writes {} --per-cpu-buffer-count {buffers} \
             --buffer-size {size} --run-limit-operation-count {count}",
            two_workers()
        );
        let result = result(DOCA_2, &format!("--capacity {capacity}"), &flags);
        assert_eq!(result["operations"], count);
        assert_eq!(result["settings"]["requests_per_operation"], parts);
        let each = result["bytes_per_second"].as_f64().unwrap() / result["iops"].as_f64().unwrap();
        assert!((each - f64::from(size)).abs() < 65.0, "{each}");
    }
}

#[test]
fn each_3_3_strategy_counts_for_each_thread() {
    for (strategy, reads, writes, checked) in [
        ("read_throughput_test", 600, 0, 0),
        ("write_throughput_test", 0, 600, 0),
        ("read_write_data_validity_test", 0, 600, 600),
    ] {
        let flags = format!("--execution-strategy {strategy} --run-limit-operation-count 300");
        let result = result(DOCA_3, "", &format!("{flags} {}", two_workers()));
        let counts = ["/read/operations", "/write/operations", "/blocks_checked"];
        assert_eq!(json!(counts.map(|it| result.pointer(it))), json!([reads, writes, checked]));
        assert_eq!(result["settings"]["size"], 128 * 4096);
    }
}

#[test]
fn the_3_3_flags_shape_the_load() {
    // The request size, the depth and the buffers, on 128 blocks of 1 KiB.
    for (flags, expected) in [
        ("--transaction-count 4", [1024, 4, 128]),
        ("--blocks-per-io 8", [8192, 16, 16]),
        ("--local-io-region-size 10240", [1024, 10, 10]),
        ("--local-io-region-size 1048576", [1024, 64, 1024]),
    ] {
        let load =
            "--execution-strategy read_write_data_validity_test --run-limit-operation-count 2000";
        let settings = &result(DOCA_3, "--block-size 1024", &format!("{load} {flags}"))["settings"];
        let found = ["buffer_size", "queue_depth", "buffers_per_worker"].map(|it| &settings[it]);
        assert_eq!(json!(found), json!(expected), "{flags}");
        assert_eq!(settings["size"], 128 * 1024);
    }
}

#[test]
fn a_3_3_run_is_a_million_operations_and_keeps_its_layout() {
    let [target, relay, _] =
        run(DOCA_3, "--block-size 64", "--execution-strategy read_throughput_test");
    for server in [target, relay] {
        assert_eq!(labels(&server), [RULE, "| Core", "| Operation count", "| PE hit rate"]);
        assert!(server.stdout.contains("| Operation count: 1000000\n"), "{}", server.stdout);
    }
}

#[test]
fn a_check_with_nothing_to_check_is_refused() {
    let (_file, plain) = file_flag("--storage-plain-content", [1; 4096]);
    for (names, flags) in [
        (DOCA_2, "--operation read --validate-writes".into()),
        (DOCA_3, format!("--execution-strategy read_throughput_test {plain}")),
    ] {
        let flags = format!("--command-channel-name {} {flags}", unique_channel());
        start(names, 2, &flags).wait().exited(2).logged("leave it out");
    }
}

#[test]
fn a_failed_3_3_run_prints_a_verdict_and_no_stats() {
    let (_file, plain) = file_flag("--storage-plain-content", vec![1; 128 * 4096]);
    let flags = format!("--execution-strategy read_only_data_validity_test {plain}");
    let [.., initiator] = run(DOCA_3, "", &flags);
    assert!(labels(&initiator).is_empty());
    let verdict = format!("{RULE}\n| Test failed!!\n{RULE}\nEXCEPTION: mismatch at offset");
    initiator.exited(1).logged(&verdict);
}

#[test]
#[ignore = "needs network namespaces: .ci/run"]
fn in_namespaces_another_machine_gets_only_a_blank_scratch_volume_without_a_key() {
    // The script is the target's machine, and its `sleep` holds the relay's.
    let script = r#"unshare --net sleep 1000 &
        until [ "$(readlink /proc/$!/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.01; done
        there="nsenter --net --target $!"
        ip link add near type veth peer name far netns $!
        ip address add 192.0.2.1/24 dev near; ip link set near up
        $there sh -c 'ip address add 192.0.2.2/24 dev far; ip link set far up'
        (exec -a doca_storage_zero_copy_target_rdma "$0" --listen-address 192.0.2.1 $3) &
        $there "$2" --run-limit-operation-count 10 --control-timeout 1m &
        $there "$1" --storage-server 192.0.2.1:7420 --once"#;
    let (content, folder) =
        (tempfile::NamedTempFile::new().unwrap(), zcstore_harness::tempdir().unwrap());
    content.as_file().set_len(1 << 20).unwrap();
    for (volume, is_served) in [
        ("--capacity 1M".into(), true),
        (format!("--capacity 1M --binary-content {}", content.path().display()), false),
        ("--memory 1M".into(), false),
        (
            format!(
                "--backing-file {} --state-dir {}",
                content.path().display(),
                folder.path().display()
            ),
            false,
        ),
    ] {
        let mut command = Command::new("unshare");
        command.args("--map-root-user --net --pid --mount-proc --kill-child bash -ec".split(' '));
        let ended = Process::spawn(command.arg(script).args(OURS.map(binary)).arg(&volume)).wait();
        match is_served {
            true => ended.exited(0),
            false => ended.exited(1).logged("is on another machine and has no key"),
        };
    }
}
