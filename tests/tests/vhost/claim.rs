//! An export keeps its state file and its claim for as long as its guest needs them, and no longer.

use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::process::Signal;
use zcstore_harness::virtio::Frontend;
use zcstore_harness::{PATIENCE, Process, Route, Wire, wait_for};

use crate::rig::{FILE, MEMORY, REBOOTED};
use crate::vm::{Export, Vm};

/// Stops the export, which must leave nothing that keeps the next writer out.
#[track_caller]
fn assert_stop_frees_volume(export: &mut Export) {
    export.process.prints("ready");
    export.process.stop().exited(0);
    assert_volume_is_free(export);
}

#[track_caller]
fn assert_volume_is_free(export: &Export) {
    assert!(!export.rig.folder.names().iter().any(|name| name.contains(".state")));
    assert!(!export.socket().with_extension("state").exists());
    export.rig.folder.write("image", b"image");
    export.rig.run("put image").exited(0);
}

fn the_successor_of_an_export_that_had_no_guest_stops_cleanly(route: Route) {
    for has_had_guest in [false, true] {
        let mut export = Export::new(route, FILE, "");
        if has_had_guest {
            Vm::boot(&export).assert_works();
            export.process.logs("the front end has left");
            export.process.comes_to_rest();
        }
        export.replace(Signal::KILL);
        assert_stop_frees_volume(&mut export);
    }
}

#[test]
fn a_guest_that_exits_while_no_export_runs_is_not_waited_for() {
    const SOCKET: &str = "ZCSTORE_TEST_FRONT_END_OF";
    // The front end is this test again, in a process of its own.
    if let Some(socket) = std::env::var_os(SOCKET) {
        let _frontend = Frontend::connect(Path::new(&socket), &[]);
        println!("attached");
        return std::thread::sleep(PATIENCE);
    }
    let mut export = Export::new(Wire::Shm, MEMORY, "");
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command.args(["--nocapture", "a_guest_that_exits_while"]).env(SOCKET, export.socket());
    let guest = Process::spawn(&mut command);
    guest.prints("attached");
    export.process.stop().exited(0);
    export.restart_target();
    export.rig.contents();
    export.start_successor();
    export.process.wait().exited(1).logged("another volume").logged("--start-afresh");

    drop(guest);
    export.start_successor();
    export.process.logs("starting as a new client");
    assert_stop_frees_volume(&mut export);
}

#[test]
fn a_guest_that_does_not_come_back_is_reported_until_it_does() {
    let mut export = Export::new(Wire::Shm, FILE, "--control-timeout 3s");
    let shows = |export: &Export, value| {
        let gauge = || export.process.metric("zcstore_export_guest_missing");
        wait_for("the gauge", || (gauge() == Some(value)).then_some(()))
    };
    shows(&export, 0.0);
    let mut vm = Vm::boot(&export);
    export.replace(Signal::TERM).exited(0);
    assert!(export.process.logs("has not reconnected").contains("ERROR"));
    shows(&export, 1.0);
    vm.reconnect(&export);
    shows(&export, 0.0);
}

#[test]
fn an_operator_can_give_a_guest_up() {
    let mut export = Export::new(Wire::Shm, FILE, "");
    let _hung = Vm::boot(&export);
    export.flags += " --start-afresh";
    export.replace(Signal::TERM).exited(0);
    assert_stop_frees_volume(&mut export);
}

#[test]
#[ignore = "needs root: tests/scripts/verbs"]
fn as_root_no_guest_outlasts_a_reboot_and_the_claim_does() {
    let mut export = Export::new(Wire::Tcp, FILE, "");
    let mut vm = Vm::boot(&export);
    vm.assert_works();
    export.process.stop().exited(0);
    let Export { rig, flags, .. } = &export;
    rig.folder.choose_boot_id();
    rig.run("put boot_id").exited(1).logged("claimed");
    let flags = format!("{flags} --command-channel-name {}", rig.servers.channel);
    export.process = Process::spawn(&mut rig.folder.command_under(REBOOTED, "zcstore", &flags));
    assert_stop_frees_volume(&mut export);
}

#[test]
fn an_export_that_fails_to_start_keeps_its_state_only_for_a_guest() {
    let mut export = Export::new(Wire::Shm, FILE, "");
    let state = export.state_file().unwrap();
    let fail = |export: &Export| {
        let flags = format!("vhost --socket missing/socket --state {}", state.display());
        export.rig.run(&flags).exited(1).logged("cannot listen");
    };
    export.process.stop().exited(0);
    fail(&export);
    assert_volume_is_free(&export);

    export.start_successor();
    export.process.prints("ready");
    let mut vm = Vm::boot(&export);
    export.process.stop().exited(0);
    fail(&export);
    assert!(export.has_state_file());
    export.start_successor();
    vm.reconnect(&export);
    vm.assert_works();
}

#[test]
fn a_state_file_beside_the_socket_is_moved_once_nothing_can_reach_the_guests_memory() {
    let mut export = Export::new(Wire::Shm, FILE, "");
    export.process.stop().exited(0);
    // As an earlier release leaves it: beside the socket, and with no memo of the guest.
    let old = export.socket().with_extension("state");
    export.process = Process::spawn(export.command().arg("--state").arg(&old));
    export.process.prints("ready");
    let mut vm = Vm::boot(&export);
    vm.write(0, &[1; 4096]);
    export.rig.servers.target.freeze();
    export.process.signal(Signal::KILL);
    export.process.wait();
    std::fs::File::options().write(true).open(&old).unwrap().write_all_at(&[0; 8], 80).unwrap();

    let mut impatient = Process::spawn(export.command().args(["--control-timeout", "100ms"]));
    impatient.wait().exited(1).logged("can still reach its memory");
    assert!(old.exists() && !export.has_state_file());

    export.rig.servers.target.signal(Signal::CONT);
    export.start_successor();
    export.process.prints("ready");
    export.process.stop().exited(0);
    assert!(!old.exists() && export.has_state_file());
    export.start_successor();
    vm.reconnect(&export);
    assert_eq!(vm.read(0, 4096), [1; 4096]);
}

zcstore_harness::both_ways!(
    Shm,
    Tcp,
    [the_successor_of_an_export_that_had_no_guest_stops_cleanly,]
);
