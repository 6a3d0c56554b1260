//! The benchmark at several depths and sizes in one run.

use rustix::process::Signal;
use zcstore_harness::{Deployment, Wire};

const GRID: &str = "--sweep-depths 1,4 --sweep-sizes 4k,128k --run-limit-operation-count 50";

#[test]
fn a_sweep_runs_the_load_at_every_point() {
    let flags = format!("{GRID} --operation write --validate-writes");
    let result = Deployment::new(Wire::Shm).benchmark(&flags);
    let points = result["points"].as_array().unwrap();
    let settings = points.iter().map(|point| {
        assert_eq!(point["operations"], 50);
        assert!(point["blocks_checked"].as_u64().unwrap() > 0);
        ["buffer_size", "queue_depth"].map(|name| point["settings"][name].as_u64().unwrap())
    });
    assert_eq!(settings.collect::<Vec<_>>(), [[4096, 1], [4096, 4], [131072, 1], [131072, 4]]);
}

#[test]
fn the_table_and_the_plot_have_every_point() {
    let (deployment, folder) = (Deployment::new(Wire::Shm), zcstore_harness::tempdir().unwrap());
    let plot = folder.path().join("plot.svg");
    let ended = deployment.initiator(&format!("{GRID} --plot {}", plot.display())).wait().exited(0);
    let start = |line: &str| line.split_whitespace().take(3).collect::<Vec<_>>().join(" ");
    let rows: Vec<_> = ended.stdout.lines().map(start).collect();
    assert_eq!(rows, ["Size Depth IOPS", "4 KiB 1", "4 KiB 4", "128 KiB 1", "128 KiB 4"]);

    let svg = std::fs::read_to_string(plot).unwrap();
    assert!(svg.contains(">4 KiB<") && svg.contains(">128 KiB<") && svg.ends_with("</svg>\n"));
    assert_eq!(svg.matches("<circle").count(), 4 + 2, "the points and the legend");
}

#[test]
fn mistakes_are_refused_before_any_point_runs() {
    let deployment = Deployment::new(Wire::Shm);
    for (flags, blamed) in [
        ("--sweep-sizes 4k,1G", "--sweep-sizes"),
        ("--sweep-depths 1,0", "--sweep-depths"),
        ("--sweep-depths 1 --queue-depth 2", "--sweep-depths"),
        ("--plot plot.svg", "--sweep-depths"),
        ("--sweep-depths 1 --plot /dev/null/plot.svg", "--plot"),
    ] {
        deployment.initiator(&format!("{flags} --duration 1h")).wait().exited(2).logged(blamed);
    }
}

#[test]
fn a_signal_ends_the_sweep_with_its_results() {
    let deployment = Deployment::new(Wire::Shm);
    let mut initiator =
        deployment.initiator("--sweep-depths 1,2 --duration 1h --output-format json");
    initiator.logs("point 1 of 2");
    initiator.signal(Signal::INT);
    let result = initiator.wait().exited(0).json();
    assert_eq!(result["interrupted"], true);
    assert_eq!(result["points"].as_array().unwrap().len(), 1);
}
