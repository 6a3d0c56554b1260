//! `zcstore demo`.

use std::process::Command;

use rustix::process::Signal;
use zcstore_harness::{Process, Wire, binary, wait_for};

/// The processes that were started as children of the demo with this id.
fn children_of(demo: u32) -> usize {
    let marks = ["target", "relay", "initiator"].map(|role| format!("run-role\0{role}\0{demo}\0"));
    let commands = std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|process| std::fs::read_to_string(process.ok()?.path().join("cmdline")).ok());
    commands.filter(|command| marks.iter().any(|mark| command.contains(mark))).count()
}

pub fn the_demo_runs_and_leaves_nothing_behind(wire: Wire) {
    // As after `cargo install`: with none of the other programs beside it.
    let folder = zcstore_harness::tempdir().unwrap();
    let installed = folder.path().join("zcstore");
    // A copy made here would be open for writing in any child that another test forks meanwhile.
    assert!(Command::new("cp").arg(binary("zcstore")).arg(&installed).status().unwrap().success());
    let flags = format!("demo --output-format json {}", wire.flags());
    let mut demo =
        Process::spawn(Command::new(&installed).args(flags.split(' ')).current_dir(&folder));

    let results = demo.wait().exited(0).json();
    for run in ["write", "read"] {
        assert_eq!(results[run]["transport"], wire.name());
        assert!(results[run][run]["operations"].as_u64().unwrap() > 0);
    }
    assert!(results["write"]["blocks_checked"].as_u64().unwrap() > 0);
    assert_eq!(children_of(demo.id()), 0);
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn a_killed_demo_takes_its_children_along() {
    let demo = Process::start("zcstore", ["demo"]);
    wait_for("both servers", || (children_of(demo.id()) >= 2).then_some(()));
    demo.signal(Signal::KILL);
    wait_for("the children to end", || (children_of(demo.id()) == 0).then_some(()));
}
