//! A guest whose command line has a balloon.

use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use zcstore_harness::virtio::Frontend;
use zcstore_harness::{PATIENCE, Process, Wire, wait_for};

use crate::rig::MEMORY;
use crate::vm::Export;

const SOCKET: &str = "ZCSTORE_TEST_BALLOONED_FRONT_END_OF";

/// Another test runs this in a process of its own. It reconnects once, to a new export.
#[test]
fn front_end() {
    let Some(socket) = std::env::var_os(SOCKET) else { return };
    let _first = Frontend::connect(Path::new(&socket), &[]);
    println!("attached");
    wait_for("a new export", || Path::new(&socket).with_extension("next").exists().then_some(()));
    let _second = Frontend::connect(Path::new(&socket), &[]);
    println!("is back");
    std::thread::sleep(PATIENCE);
}

fn start_guest(export: &Export) -> Process {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--nocapture", "balloon::front_end", "--", "-device", "virtio-balloon-pci"]);
    Process::spawn(command.env(SOCKET, export.socket()))
}

fn is_served_where_nothing_is_pinned(wire: Wire) {
    let export = Export::new(wire, MEMORY, "");
    start_guest(&export).prints("attached");
}

fn is_refused_on_rdma_unless_it_is_allowed_or_already_running(wire: Wire) {
    let mut export = Export::new(wire, MEMORY, "");
    assert!(!start_guest(&export).wait().stdout.contains("attached"));
    assert!(export.process.logs("a guest was refused").contains("--allow-balloon"));

    export.process.stop().exited(0);
    export.process = Process::spawn(export.command().arg("--allow-balloon"));
    export.process.prints("ready");
    let guest = start_guest(&export);
    guest.prints("attached");

    export.replace(Signal::KILL);
    export.process.prints("ready");
    std::fs::write(export.socket().with_extension("next"), "").unwrap();
    guest.prints("is back");
    export.process.logs("a running guest is at risk");
}

fn is_refused_by_an_export_that_stands_by(wire: Wire) {
    let export = Export::new(wire, MEMORY, "--migratable");
    assert!(!start_guest(&export).wait().stdout.contains("attached"));
    export.process.logs("a guest was refused");
}

crate::on_fabrics!(shm[is_served_where_nothing_is_pinned]);
crate::on_fabrics!(tcp[is_served_where_nothing_is_pinned]);
crate::on_fabrics!(verbs[is_refused_on_rdma_unless_it_is_allowed_or_already_running, is_refused_by_an_export_that_stands_by]);
