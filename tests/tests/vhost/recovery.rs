//! The guest outlives the export, the relay and the target, and they outlive the guest.

use std::os::unix::net::UnixStream;

use rustix::process::Signal;
use zcstore_harness::{Route, Wire, wait_for};

use crate::load::Load;
use crate::rig::{FILE, MEMORY};
use crate::vm::{DATA, Export, IO_ERROR, OK, READ, Vm, WRITE};

fn a_load_notices_no_kill_of_any_program(route: Route) {
    let mut export = Export::new(route, FILE, "");
    let (mut vm, mut load) = (Vm::boot(&export), Load::new(3));
    for round in 0..if zcstore_harness::is_guest() { 4 } else { 16 } {
        load.run(&mut vm, 40);
        match round % 4 {
            0 if !route.is_direct => export.rig.restart_relay(),
            0 | 1 => export.restart_target(),
            2 => {
                export.replace(Signal::KILL);
                vm.reconnect(&export);
            }
            _ => {
                export.replace(Signal::TERM).exited(0);
                vm.reconnect(&export);
            }
        }
    }
    load.finish(&mut vm);
}

crate::on_fabrics!([a_load_notices_no_kill_of_any_program]);

/// Takes writes of ones and twos to the first two blocks, and leaves them unanswered.
fn write_to_a_frozen_target(export: &Export, vm: &mut Vm) {
    vm.assert_works();
    export.rig.servers.target.freeze();
    for (block, byte) in [(0, 1), (1, 2)] {
        vm.ram.write(DATA + block * 4096, &[byte; 4096]);
        vm.queue.submit(WRITE, block * 4096, &[(DATA + block * 4096, 4096)]);
    }
    // The device answers this by itself, once it has taken those.
    assert_eq!(vm.queue.run(99, 0, &[]), virtio_bindings::virtio_blk::VIRTIO_BLK_S_UNSUPP);
}

#[track_caller]
fn assert_both_writes_land(vm: &mut Vm) {
    assert_eq!([(); 2].map(|()| u32::from(vm.queue.wait().status)), [OK; 2]);
    assert_eq!(vm.read(0, 8192), [[1; 4096], [2; 4096]].concat());
}

/// The used index alone would have the successor skip the first write, and answer the third twice.
fn a_successor_sends_exactly_the_requests_that_were_in_flight(route: Route) {
    let mut export = Export::new(route, FILE, "");
    let mut vm = Vm::boot(&export);
    write_to_a_frozen_target(&export, &mut vm);
    export.replace(Signal::KILL);
    export.restart_target();
    vm.reconnect(&export);
    assert_both_writes_land(&mut vm);
}

mod absent_target {
    use super::*;

    fn a_queue_stops_at_once_and_keeps_its_requests_in_flight(route: Route) {
        // No timeout comes to the rescue.
        let mut export = Export::new(route, FILE, "--io-timeout 1h --control-timeout 1h");
        if !route.is_direct {
            export.rig.restart_relay_with("--control-timeout 1h");
        }
        let mut vm = Vm::boot(&export);
        write_to_a_frozen_target(&export, &mut vm);
        let stop = std::thread::spawn(move || (vm.stop(), vm));
        wait_for("the queue to stop", || stop.is_finished().then_some(()));
        let (taken, mut vm) = stop.join().unwrap();
        assert_eq!((taken, vm.queue.reap()), (5, None));
        vm.start();
        export.rig.servers.target.signal(Signal::CONT);
        assert_both_writes_land(&mut vm);
    }

    crate::on_fabrics!(tcp[a_queue_stops_at_once_and_keeps_its_requests_in_flight]);
    crate::on_fabrics!(tcp_direct[a_queue_stops_at_once_and_keeps_its_requests_in_flight]);
    crate::on_fabrics!(verbs_direct[a_queue_stops_at_once_and_keeps_its_requests_in_flight]);
    crate::on_fabrics!(verbs[a_queue_stops_at_once_and_keeps_its_requests_in_flight]);
}

#[test]
fn a_guest_reboots_while_the_target_is_away_and_its_old_writes_do_not_follow_its_new_ones() {
    let export = Export::new(Wire::Tcp, FILE, "");
    let mut vm = Vm::boot(&export);
    write_to_a_frozen_target(&export, &mut vm);
    vm.reboot();
    export.rig.servers.target.signal(Signal::CONT);
    vm.write(0, &[3; 8192]);
    assert_eq!(vm.read(0, 8192), [3; 8192]);
}

#[test]
fn a_second_guest_is_served_only_after_the_first_has_gone() {
    let mut export = Export::new(Wire::Shm, MEMORY, "");
    let mut first = Vm::boot(&export);
    first.write(4096, &[1; 4096]);
    let _second = UnixStream::connect(export.socket()).unwrap();
    export.process.logs("a second front end was refused");
    first.assert_works();
    // Each has memory of its own, and together they have more regions than a disk takes.
    drop(first);
    for _ in 0..70 {
        assert_eq!(Vm::boot(&export).read(4096, 4096), [1; 4096]);
    }

    wait_for("the last to leave", || {
        (export.process.log().matches("has left").count() == 71).then_some(())
    });
    export.process.signal(Signal::TERM);
    export.process.wait().exited(0);
    assert!(!export.has_state_file() && !export.socket().exists());
}

fn a_successor_keeps_the_claim_and_refuses_a_volume_that_has_been_taken_over(route: Route) {
    let mut export = Export::new(route, FILE, "");
    let mut vm = Vm::boot(&export);
    vm.assert_works();
    // The guest has not come back to the first successor when that is stopped too.
    for _ in 0..2 {
        export.replace(Signal::TERM).exited(0);
        export.process.prints("ready");
    }
    export.process.signal(Signal::TERM);
    export.process.wait().exited(0);
    assert!(export.has_state_file());

    export.rig.folder.write("image", &[9; 512]);
    export.rig.run("put image").exited(1).logged("claimed");
    export.rig.run("put image --take-over").exited(0);
    export.start_successor();
    export.process.wait().exited(1).logged("cannot resume").logged(".state");
}

fn requests_fail_once_the_volume_has_been_replaced(route: Route) {
    let mut export = Export::new(route, MEMORY, "");
    let mut vm = Vm::boot(&export);
    vm.assert_works();
    export.restart_target();
    assert_eq!(vm.queue.run(READ, 0, &[(DATA, 512)]), IO_ERROR);
    export.process.signal(Signal::TERM);
    export.process.wait().exited(1).logged("the volume was given up");
}

#[test]
fn a_successor_does_not_run_without_its_predecessors_state_file() {
    let mut export = Export::new(Wire::Shm, MEMORY, "");
    export.process.signal(Signal::KILL);
    export.process.wait();
    std::fs::write(export.state_file().unwrap(), "something else").unwrap();
    export.start_successor();
    export.process.wait().exited(1).logged("it is not a state file");
}

zcstore_harness::both_ways!(
    Shm,
    Shm,
    [
        a_successor_sends_exactly_the_requests_that_were_in_flight,
        a_successor_keeps_the_claim_and_refuses_a_volume_that_has_been_taken_over,
        requests_fail_once_the_volume_has_been_replaced,
    ]
);
