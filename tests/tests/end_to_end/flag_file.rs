//! `--json`.

use serde_json::{Value, json};
use zcstore_harness::{Deployment, Process, Wire, any_cpu, file_flag, unique_channel};

const SAMPLE: &str = r#"{
    // The flags of every program.
    "doca_general_flags": { "log-level": 40, "sdk-log-level": 30 },
    "doca_program_flags": {
        /* No machine has these. */
        "cpu": [99998, 99999],
        "operation": "Write", // a comment after a value
        "validate-writes": true,
        "buffer-size": 1.92E+2,
        "transaction-count": 5.0,
        "run-limit-operation-count": 770e-1
    }
}"#;

fn settings(deployment: &Deployment, bytes: impl AsRef<[u8]>, flags: &str) -> Value {
    let (_file, json) = file_flag("-j", bytes);
    let cpu = any_cpu();
    let settings = &deployment.benchmark(&format!("{json} --cpu {cpu} {flags}"))["settings"];
    assert_eq!(settings["cpus"], json!([cpu]));
    let keys = ["operation", "validate_writes", "buffer_size", "queue_depth", "operation_count"];
    json!(keys.map(|key| &settings[key]))
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let deployment = Deployment::new(Wire::Shm);
    let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    let utf16 = [u16::to_le_bytes, u16::to_be_bytes]
        .map(|order| windows.encode_utf16().flat_map(order).collect());
    let utf8 = [SAMPLE.into(), SAMPLE.replace('\n', "\r"), windows].map(String::into_bytes);
    for bytes in utf8.into_iter().chain(utf16) {
        assert_eq!(settings(&deployment, bytes, ""), json!(["write", true, 192, 5, 77]));
    }
}

#[test]
fn the_command_line_wins() {
    let deployment = Deployment::new(Wire::Shm);
    for (flags, expected) in [
        ("--queue-depth 9 --buffer-size 64", json!(["write", true, 64, 9, 77])),
        ("--duration 10ms --blocks-per-io 2", json!(["write", true, 8192, 5, null])),
        ("--execution-strategy read_throughput_test", json!(["read", false, 192, 5, 77])),
    ] {
        assert_eq!(settings(&deployment, SAMPLE, flags), expected, "{flags}");
    }
}

#[test]
fn the_servers_take_files_and_the_last_storage_server_counts() {
    let (_file, json) = file_flag(
        "-j",
        r#"{"doca_program_flags": {"listen-port": 0, "block-count": 3, "device": "no_such_nic"}}"#,
    );
    let (target, address) =
        Deployment::start_target(&format!("{json} --capacity 1M --transport tcp"));
    target.logs("volume of 1 MiB");
    let flags = json!({"doca_program_flags": {
        "storage-server": ["127.0.0.1:1", address],
        "command-channel-name": unique_channel(),
    }});
    let (_file, json) = file_flag("-j", flags.to_string());
    Process::start("comch_to_rdma", json.split(' '))
        .prints(&format!("target {address}, transport tcp"));
}

#[test]
fn the_command_line_does_not_cancel_read_only() {
    let (_file, json) = file_flag("-j", r#"{"doca_program_flags": {"read-only": true}}"#);
    let (_config, config) = file_flag("--config", "[[volume]]\nname = 'db'\nmemory = '1M'");
    let check = |flags| Process::start("target_rdma", format!("--check {json} {flags}").split(' '));
    check(config.as_str()).wait().exited(2).logged("--read-only");
    check("--read-only").wait().exited(0);
}

#[test]
fn a_bad_file_is_explained() {
    let flags = |members: &str| format!(r#"{{"doca_program_flags": {{{members}}}}}"#);
    for (text, message) in [
        (
            flags(r#""bufer-size": 64"#),
            "unknown key 'bufer-size'; initiator_comch takes operation,",
        ),
        (flags(r#""json": "other.json""#), "unknown key 'json'"),
        (r#"{"cpu": [0]}"#.into(), "unknown key 'cpu'; flags belong inside"),
        (flags(r#""queue-depth": 1, "transaction-count": 2"#), "'transaction-count' is set twice"),
        (flags(r#""operation": "erase""#), "invalid value 'erase' for '--operation"),
        (flags(r#""batch-size": -1"#), "invalid value '-1' for '--batch-size"),
        (flags(r#""buffer-size": [64, 128]"#), "cannot be used multiple times"),
        (flags(r#""validate-writes": "no""#), "'validate-writes' must be true or false"),
        (flags(r#""volume": []"#), "'volume' is an empty list"),
        (flags(r#""queue-depth": 15e-1"#), "invalid value '1.5'"),
        (flags(&format!(r#""cpu": [{}]"#, "0,".repeat(500_000))), "more than the 16384 values"),
        (flags(r#""cpu": true"#), "'cpu' takes a value"),
        (flags(r#""cpu": null"#), "'cpu' must be a string, a number"),
        ("{\n\"doca_program_flags\": ?}".into(), "line 2"),
        (String::new(), "expected one object"),
        ("[".repeat(500_000), "not valid JSON"),
        (" ".repeat((1 << 20) + 1), "larger than the 1048576 bytes allowed"),
    ] {
        let (file, json) = file_flag("-j", text);
        let ended = Process::start("initiator_comch", json.split(' ')).wait().exited(2);
        ended.logged(&format!("--json {}: ", file.path().display())).logged(message);
    }
    // Latin-1, UTF-16 without its mark, and UTF-16 that ends in half a character.
    for bytes in [&b"// caf\xE9\n{}"[..], b"{\0}\0", b"\xFF\xFE{\0}"] {
        let (_file, json) = file_flag("-j", bytes);
        Process::start("initiator_comch", json.split(' ')).wait().exited(2).logged("not UTF-8");
    }
    Process::start("target_rdma", ["-j", "no-such-file"]).wait().exited(2).logged("No such file");
}
