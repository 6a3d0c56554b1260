//! The target's `--config` and `--calibrate`.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use zcstore_harness::{BlockingIo, FREE_PORT, Process, binary, noise};

use crate::rig::{BRIEF, CALIBRATION, NEIGHBOURS, Site};

const EXAMPLE: &str = r#"[[volume]]
name = "db"
file = "db.img"        # or: memory = "256MiB"

[[tenant]]
name = "oltp"
volumes = ["db"]       # also: read_only_volumes
slo = { iops = 10000, read_percent = 100, p95_latency_us = 500 }

[[tenant]]
name = "batch"         # no slo: best effort; optional weight and max_iops
volumes = ["db"]
"#;

/// The example with a file that has yet to be created, on the same lines.
fn creating() -> String {
    EXAMPLE.replacen("\n\n", "\ncapacity = \"1MiB\"\n", 1) + CALIBRATION
}

#[test]
fn the_example_serves_the_file_beside_it() {
    let site = Site::calibrated(EXAMPLE);
    let image = site.write("db.img", vec![5; 1 << 20]);
    let _servers = site.serve(&["oltp", "batch"], "");
    BlockingIo::new(site.connect("batch", "db").unwrap(), 4096).write(4096, &[6; 4096]).unwrap();
    let expected = [[5; 4096], [6; 4096]].concat();
    assert!(
        BlockingIo::new(site.connect("oltp", "").unwrap(), 8192).read(0, 8192).unwrap() == expected
    );
    assert!(fs::read(image).unwrap().starts_with(&expected));
}

#[test]
fn a_mistake_names_its_line_and_key_and_nothing_is_created() {
    let last = "volumes = [\"db\"]\n";
    let and = |line| format!("{last}{line}\n");
    let mistakes = [
        ("file =", "flie =", 3, "flie", "unknown key"),
        ("\"db.img\"", "db.img", 3, "file", ""),
        ("1MiB", "1 parsec", 4, "capacity", ""),
        ("capacity", "memory", 4, "memory", "not both"),
        ("name = ", "name =\u{a0}", 2, "name", "U+00A0 only looks like a space"),
        ("\"db\"", "“db”", 2, "name", "U+201C only looks like"),
        ("[[volume]]", "[volume]", 1, "volume", "[[volume]], in double brackets"),
        ("[[volume]]", "[volume.db]", 1, "volume", "[[volume]], in double brackets"),
        ("[[tenant]]\nname = \"b", "[tenant]\nname = \"b", 10, "tenant", "[[tenant]], in double"),
        ("capacity = \"1MiB\"", "read_only = \"true\"", 4, "read_only", "true or false"),
        ("[[tenant]]", "[[tenants]]", 5, "tenants", "unknown key"),
        ("\"oltp\"", "\"\"", 6, "name", "1 to 99 bytes"),
        ("[\"db\"]", "[\"bd\"]", 7, "volumes", "no [[volume]] named 'bd'"),
        ("[\"db\"]", "\"db\"", 7, "volumes", "a list in square brackets"),
        ("[\"db\"]", "[\n  \"db\",\n  5,\n]", 9, "volumes", "invalid type"),
        ("10000", "0", 8, "iops", "outside the allowed range"),
        ("10000", "\"10000\"", 8, "iops", "expected a whole number"),
        ("= 100,", "= 101,", 8, "read_percent", "0 to 100"),
        (", p95_latency_us = 500", "", 8, "slo", "missing key `p95_latency_us`"),
        ("500 }\n", "500 }\nweight = 2", 9, "weight", "best-effort"),
        ("\"batch\"", "\"oltp\"", 11, "name", "another tenant 'oltp'"),
        (last, "", 11, "name", "needs `volumes`"),
        (last, &and("weight = -1"), 13, "weight", "1 to 10000"),
        (last, &and("max_iops = 0"), 13, "max_iops", "outside the allowed range"),
        (last, &and("read_only_volumes = [\"db\"]"), 13, "read_only_volumes", "already"),
        (last, &and("psk_file = \"absent\""), 13, "psk_file", "absent"),
        ("window_us = 30", "window_us = nan", 18, "curve", "run --calibrate again"),
    ];
    for (right, wrong, line, key, why) in mistakes {
        let site = Site::new(&creating().replacen(right, wrong, 1));
        let place = format!("tenants.toml, line {line}, key `{key}`: ");
        site.run_target("--check").exited(2).logged(&place).logged(why);
        assert_eq!(site.files(), ["tenants.toml"], "{wrong}");
    }
}

#[test]
fn an_objective_that_cannot_be_met_is_refused_with_an_offer_that_can() {
    for (key, usual, greedy, words) in
        [("iops", 10_000, 9_000_000, "can offer "), ("p95_latency_us", 500, 5, "can offer is ")]
    {
        let asking = |value: u64| {
            Site::new(&creating().replace(&format!("{key} = {usual}"), &format!("{key} = {value}")))
        };
        let site = asking(greedy);
        let refusal = site.run_target("").exited(2).logged(&format!("line 8, key `{key}`"));
        assert_eq!(site.files(), ["tenants.toml"]);
        let (_, offer) = refusal.stderr.split_once(words).unwrap();
        let offer = offer.split_whitespace().next().unwrap().parse().unwrap();
        asking(offer).target("");
        asking(if greedy > offer { offer + 1 } else { offer - 1 }).run_target("").exited(2);
        site.target("--no-scheduler");
    }
}

#[test]
fn config_excludes_the_volume_flags_under_every_name_and_in_a_flag_file() {
    let site = Site::calibrated(NEIGHBOURS);
    let json = serde_json::json!({ "doca_program_flags": { "config": site.path("tenants.toml") } });
    let json = format!("-j {}", site.write("flags.json", json.to_string()));
    for name in ["target_rdma", "doca_storage_zero_copy_target_rdma", "doca_storage_target_rdma"] {
        let start = |flags: &str| {
            let mut command = Command::new(binary("target_rdma"));
            Process::spawn(
                command.arg0(name).args(format!("{FREE_PORT} {flags}").split_whitespace()),
            )
        };
        for config in [&site.config_flag(), &json] {
            let target = start(config);
            let address = target.address();
            let _relay = site.relay(&address, &["ann"], "");
            site.initiator("ann", &format!("{BRIEF} --volume db")).wait().exited(0);
        }
        let file = format!("--backing-file {}", site.path("other.img"));
        for flag in ["--capacity 1M", "--block-size 512", "--block-count 8", "--read-only", &file] {
            let flags = format!("{} {flag}", site.config_flag());
            start(&flags).wait().exited(2).logged("cannot be used with");
        }
    }
}

#[test]
fn calibration_changes_nothing_and_its_output_completes_the_file() {
    // What a busy machine measures must not decide whether the objective is met.
    let config = EXAMPLE.replace("10000", "1").replace("= 500", "= 60000000");
    let site = Site::new(&config);
    let bytes = noise(1, 1 << 20);
    let image = site.write("db.img", &bytes);
    let tables = site.run_target("--calibrate").exited(0).stdout;
    assert!(fs::read(image).unwrap() == bytes);
    assert_eq!(site.files(), ["db.img", "tenants.toml"]);
    assert_eq!(fs::read_to_string(site.path("tenants.toml")).unwrap(), config);

    site.write("tenants.toml", config + &tables);
    let [_relay, target] = site.serve(&["oltp"], "");
    site.initiator("oltp", "--run-limit-operation-count 1").wait().exited(0);
    assert!(!target.log().contains("measuring"));
}
