//! A virtual machine runs on while its export, its relay and its target are upgraded, and while its
//! export changes between a relay and a direct connection.

use rustix::process::Signal;
use virtio_bindings::virtio_blk::VIRTIO_BLK_S_UNSUPP;
use zcstore_harness::{Process, Wire};

use crate::guest_load::Load;
use crate::rig::Release::{New, Old};
use crate::rig::{FILE, Mix, Release, Rig, Role, end};
use crate::vm::{DATA, OK, Vm, WRITE};

crate::on_shm_and_tcp![
    a_guests_load_outlives_an_upgrade_in_each_order,
    a_guests_load_outlives_a_move_to_a_direct_export_and_back,
    a_new_export_sends_exactly_the_requests_that_the_old_one_had_in_flight,
];

const EXPORT: &str = "vhost --socket socket";

#[derive(Clone, Copy)]
enum Program {
    Export,
    Server(Role),
}

fn start_export(rig: &Rig, release: Release) -> Process {
    let export = rig.client(release, "zcstore", EXPORT);
    export.prints("ready");
    export
}

fn a_guests_load_outlives_an_upgrade_in_each_order(wire: Wire) {
    let [export, relay, target] =
        [Program::Export, Program::Server(Role::Relay), Program::Server(Role::Target)];
    for order in [
        [export, relay, target],
        [export, target, relay],
        [relay, export, target],
        [relay, target, export],
        [target, export, relay],
        [target, relay, export],
    ] {
        upgrade(wire, order, Signal::TERM);
        upgrade(wire, order, Signal::KILL);
    }
}

fn upgrade(wire: Wire, order: [Program; 3], signal: Signal) {
    let mut rig = Rig::new(Mix::only(Old), wire, FILE);
    let (mut export, socket) = (start_export(&rig, Old), rig.folder.path("socket"));
    let (mut vm, mut load) = (Vm::boot(&socket), Load::new(1));
    // The second time round, each program reads what today's programs have stored.
    for program in order.repeat(2) {
        load.run(&mut vm, 100);
        match program {
            Program::Server(role) => rig.replace(role, signal, New),
            Program::Export => {
                end(&mut export, signal);
                export = start_export(&rig, New);
                vm.reconnect(&socket);
            }
        }
    }
    load.run(&mut vm, 100);
    load.finish(&mut vm);
}

/// Every export has the same state file. The target is upgraded under a direct one.
fn a_guests_load_outlives_a_move_to_a_direct_export_and_back(wire: Wire) {
    for signal in [Signal::TERM, Signal::KILL] {
        let mut rig = Rig::new(Mix::only(Old), wire, FILE);
        let (mut export, socket) = (start_export(&rig, Old), rig.folder.path("socket"));
        let (mut vm, mut load) = (Vm::boot(&socket), Load::new(2));
        load.run(&mut vm, 100);
        for (is_direct, next_target) in
            [(true, Old), (false, Old), (true, New), (false, New), (true, New)]
        {
            end(&mut export, signal);
            export = match is_direct {
                true => rig.direct_client("zcstore", EXPORT),
                false => rig.client(New, "zcstore", EXPORT),
            };
            export.prints("ready");
            vm.reconnect(&socket);
            load.run(&mut vm, 100);
            rig.replace(Role::Target, signal, next_target);
            load.run(&mut vm, 100);
        }
        load.finish(&mut vm);
    }
}

/// The used index alone would have the successor skip the first write, and answer the third request
/// twice. Only the old export's in-flight area says otherwise.
fn a_new_export_sends_exactly_the_requests_that_the_old_one_had_in_flight(wire: Wire) {
    let mut rig = Rig::new(Mix::only(Old), wire, FILE);
    let (mut export, socket) = (start_export(&rig, Old), rig.folder.path("socket"));
    let mut vm = Vm::boot(&socket);
    assert_eq!(vm.read(0, 8192), [0; 8192]);
    rig.target.freeze();
    for (offset, byte) in [(0, 1), (4096, 2)] {
        vm.ram.write(DATA + offset, &[byte; 4096]);
        vm.queue.submit(WRITE, offset, &[(DATA + offset, 4096)]);
    }
    // The export answers an unknown request by itself, once it has taken those.
    assert_eq!(vm.queue.run(99, 0, &[]), VIRTIO_BLK_S_UNSUPP);
    end(&mut export, Signal::KILL);
    rig.replace(Role::Target, Signal::KILL, Old);

    let _export = start_export(&rig, New);
    vm.reconnect(&socket);
    assert_eq!([(); 2].map(|()| u32::from(vm.queue.wait().status)), [OK; 2]);
    assert_eq!(vm.read(0, 8192), [[1; 4096], [2; 4096]].concat());
}
