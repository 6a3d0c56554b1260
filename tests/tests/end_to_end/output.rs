//! What the benchmark measures and prints.

use std::process::Command;
use std::time::Duration;

use zcstore_harness::{Backend, Deployment, Stack, Wire, binary, on_a_terminal, wait_for};

use crate::lifecycle::operation_count;

#[test]
fn the_text_result_has_the_layout_that_scripts_parse() {
    let deployment = Deployment::new(Wire::Shm);
    let ended = deployment.initiator("--run-limit-operation-count 1234").wait().exited(0);
    assert!(ended.stdout.contains("| Operation count: 1234\n"));

    // Each whole number becomes N, and each decimal digit d.
    let mut shape = String::new();
    for c in ended.stdout.chars() {
        match (c.is_ascii_digit(), shape.ends_with(['.', 'd']), shape.ends_with('N')) {
            (false, ..) => shape.push(c),
            (true, true, _) => shape.push('d'),
            (true, false, false) => shape.push('N'),
            (true, false, true) => {}
        }
    }
    let rule = format!("+{}+", "=".repeat(48));
    let expected = format!(
        "{rule}\n| Stats\n{rule}\n| Duration (seconds): N.dddddd\n| Operation count: N\n\
         | Data rate: N.ddd GiB/s\n| IO rate: N.ddd MIOP/s\n| PE hit rate: N.ddd% (N:N)\n\
         | Latency:\n| \tMin: Nus\n| \tMax: Nus\n| \tMean: Nus\n{rule}\n| Percentiles:\n"
    );
    assert!(shape.starts_with(&expected), "{shape}");
    assert!(ended.stdout.contains("| Transport: shm\n"));
}

#[test]
fn the_json_result_adds_up() {
    let deployment = Deployment::new(Wire::Shm);
    let flags =
        "--operation mixed --read-percent 25 --buffer-size 8K --run-limit-operation-count 4000";
    let result = deployment.benchmark(flags);
    let number = |pointer: &str| result.pointer(pointer).unwrap().as_f64().unwrap();

    assert_eq!(number("/read/operations") + number("/write/operations"), 4000.0);
    assert!((850.0..1150.0).contains(&number("/read/operations")));
    assert!((number("/iops") * number("/seconds") - 4000.0).abs() < 0.01);
    assert!((number("/bytes_per_second") / number("/iops") - 8192.0).abs() < 0.01);
    for part in ["", "/read", "/write"] {
        let at = |name| number(&format!("{part}/latency_ns/{name}"));
        assert!(at("min") > 0.0 && ["min", "mean", "max"].map(at).is_sorted());
        assert!(["min", "p50", "p95", "p99", "p999", "max"].map(at).is_sorted());
    }
    assert!(number("/cpu_seconds") > 0.0);
    assert_eq!(number("/settings/size"), f64::from(16 << 20));
    assert_eq!(result["version"], env!("CARGO_PKG_VERSION"));
}

#[test]
fn the_warm_up_runs_but_is_not_counted() {
    let mut deployment = Deployment::with_flags(Wire::Shm, "--capacity 1M --once", "");
    let result = deployment.benchmark("--warmup 300ms --run-limit-operation-count 5");
    assert_eq!(result["operations"], 5);
    assert!(operation_count(&deployment.target.wait().exited(0)) > 5);
}

#[test]
fn an_open_load_never_runs_ahead_of_its_rate() {
    let deployment = Deployment::new(Wire::Shm);
    let by_time = deployment.benchmark("--rate 1000 --duration 500ms");
    assert!((1..=500).contains(&by_time["operations"].as_u64().unwrap()));
    assert!(by_time["seconds"].as_f64().unwrap() >= 0.5);
    let by_count = deployment.benchmark("--rate 1000 --run-limit-operation-count 201");
    assert!(by_count["seconds"].as_f64().unwrap() >= 0.201);
}

#[test]
fn an_open_load_charges_a_stall_to_every_request_that_was_due() {
    let (stack, volume) = Stack::late(Backend::plain(Wire::Shm));
    volume.set_stalled(true);
    let load = "--queue-depth 1 --rate 1000 --run-limit-operation-count 100 --output-format json";
    let mut initiator = Deployment::start_initiator(&stack.channel, load);
    wait_for("the first request", || (volume.jobs() == 1).then_some(()));
    std::thread::sleep(Duration::from_millis(300));
    volume.set_stalled(false);
    // Even the last was due 200 ms before the stall ended.
    assert!(
        initiator.wait().exited(0).json()["latency_ns"]["min"].as_u64().unwrap() >= 200_000_000
    );
}

#[test]
fn the_progress_bar_shows_on_a_terminal_only() {
    let deployment = Deployment::new(Wire::Shm);
    assert!(!deployment.initiator("--duration 500ms").wait().exited(0).stderr.contains("IOPS"));

    let mut initiator = Command::new(binary("initiator_comch"));
    initiator.args(["--command-channel-name", &deployment.channel, "--duration", "1s"]);
    assert!(on_a_terminal(initiator).contains(" IOPS, "));
}
