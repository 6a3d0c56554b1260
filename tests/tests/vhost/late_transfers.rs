//! A request is answered only once nothing can still touch its memory.

use std::process::Command;

use rustix::process::Signal;
use zcstore_harness::{Process, Route, Wire, in_guest, wait_for};

use crate::rig::{FILE, MEMORY};
use crate::vm::{DATA, Export, IO_ERROR, OK, READ, Vm};

/// Requests fail as soon as they can.
const IMPATIENT: &str = "--io-timeout 2s --reconnect-timeout 10ms";
const STILL_REACHABLE: &str = "can still reach the lent memory";

/// Starts a read of ones.
fn start_read(vm: &mut Vm) {
    vm.ram.write(DATA, &[0; 4096]);
    vm.queue.submit(READ, 0, &[(DATA, 4096)]);
    vm.queue.publish();
}

/// Takes the read's answer, reuses its buffer, and asserts that this stays so after `wake`.
#[track_caller]
fn assert_nothing_lands_after_the_answer(vm: &mut Vm, wake: impl FnOnce()) {
    assert_eq!(u32::from(vm.queue.wait().status), IO_ERROR);
    vm.ram.write(DATA, &[0xAA; 4096]);
    wake();
    wait_for("the device to work again", || {
        (vm.queue.run(READ, 0, &[(DATA + 4096, 4096)]) == OK).then_some(())
    });
    assert_eq!([DATA, DATA + 4096].map(|it| vm.ram.read(it, 4096)), [[0xAA; 4096], [1; 4096]]);
}

fn a_request_waits_for_a_frozen_peer_that_has_its_memory(route: Route) {
    let export = Export::new(route, MEMORY, IMPATIENT);
    let servers = &export.rig.servers;
    waits_for(&export, if route.wire == Wire::Shm { &servers.target } else { &servers.relay });
}

fn waits_for(export: &Export, holder: &Process) {
    let mut vm = Vm::boot(export);
    vm.write(0, &[1; 4096]);
    holder.freeze();
    start_read(&mut vm);
    export.process.logs(STILL_REACHABLE);
    assert_eq!(vm.queue.reap(), None);
    holder.signal(Signal::CONT);
    assert_nothing_lands_after_the_answer(&mut vm, || ());
}

fn a_successor_waits_for_the_frozen_peer_of_its_predecessor(route: Route) {
    let mut export = Export::new(route, MEMORY, "--reconnect-timeout 10ms");
    let mut vm = Vm::boot(&export);
    vm.write(0, &[1; 4096]);
    let holder = |export: &Export, act: fn(&Process)| {
        act(if route.wire == Wire::Shm {
            &export.rig.servers.target
        } else {
            &export.rig.servers.relay
        })
    };
    holder(&export, Process::freeze);
    start_read(&mut vm);
    export.replace(Signal::KILL);
    export.process.wait().exited(1).logged(STILL_REACHABLE);

    holder(&export, |it| it.signal(Signal::CONT));
    export.start_successor();
    vm.reconnect(&export);
    assert_eq!((u32::from(vm.queue.wait().status), vm.ram.read(DATA, 4096)), (OK, vec![1; 4096]));
}

crate::on_fabrics!(shm [a_request_waits_for_a_frozen_peer_that_has_its_memory, a_successor_waits_for_the_frozen_peer_of_its_predecessor]);
crate::on_fabrics!(tcp [a_request_waits_for_a_frozen_peer_that_has_its_memory, a_successor_waits_for_the_frozen_peer_of_its_predecessor]);
crate::on_fabrics!(shm_direct [a_request_waits_for_a_frozen_peer_that_has_its_memory, a_successor_waits_for_the_frozen_peer_of_its_predecessor]);
crate::on_fabrics!(verbs[a_request_waits_for_a_frozen_peer_that_has_its_memory]);

mod frozen_target {
    use super::*;

    fn loses_its_access(route: Route) {
        let export = Export::new(route, FILE, IMPATIENT);
        let (mut vm, target) = (Vm::boot(&export), &export.rig.servers.target);
        vm.write(0, &[1; 4096]);
        target.freeze();
        start_read(&mut vm);
        assert_nothing_lands_after_the_answer(&mut vm, || target.signal(Signal::CONT));
    }

    crate::on_fabrics!(tcp[loses_its_access]);
    crate::on_fabrics!(tcp_direct[loses_its_access]);
    crate::on_fabrics!(verbs_direct[loses_its_access]);
    crate::on_fabrics!(verbs[loses_its_access]);
}

/// A device-mapper device, which holds all I/O while it is suspended.
struct Suspendable;

impl Suspendable {
    const PATH: &str = "/dev/mapper/zcstore-test";

    fn new() -> Self {
        in_guest("head -c 1M /dev/zero | tr '\\0' '\\1' >/tmp/ones
dmsetup create zcstore-test --noudevsync --table \"0 2048 linear $(losetup --find --show /tmp/ones) 0\"
dmsetup mknodes").exited(0);
        Self
    }

    fn run(&self, verb: &str) {
        Process::spawn(Command::new("dmsetup").args([verb, "--noudevsync", "zcstore-test"]))
            .wait()
            .exited(0);
    }
}

#[test]
#[ignore = "needs root in a guest, for device-mapper: tests/scripts/verbs"]
fn in_guest_a_request_waits_for_a_killed_targets_last_direct_read() {
    let device = Suspendable::new();
    let volume = format!("--backing-file {} --read-only", Suspendable::PATH);
    let mut export = Export::new(Wire::Shm, &volume, "--io-timeout 60s --reconnect-timeout 10ms");
    let mut vm = Vm::boot(&export);
    export.rig.servers.target.logs("io_uring and O_DIRECT");
    assert_eq!(vm.read(0, 4096), [1; 4096]);
    device.run("suspend");
    start_read(&mut vm);
    export.rig.servers.target.comes_to_rest();
    export.rig.servers.target.signal(Signal::KILL);
    export.rig.servers.target.wait();

    export.process.logs(STILL_REACHABLE);
    assert_eq!((vm.queue.reap(), vm.ram.read(DATA, 4096)), (None, vec![0; 4096]));
    device.run("resume");
    assert_eq!(u32::from(vm.queue.wait().status), IO_ERROR);
    assert_eq!(
        vm.ram.read(DATA, 4096),
        [1; 4096],
        "the dead target's read has not landed, so this proves nothing"
    );
}

#[test]
#[ignore = "needs root, for a process namespace: tests/scripts/verbs"]
fn as_root_an_export_that_cannot_see_its_relays_process_waits_too() {
    let mut export = Export::new(Wire::Shm, MEMORY, IMPATIENT);
    export.process.signal(Signal::TERM);
    export.process.wait().exited(0);
    let plain = export.command();
    let mut contained = Command::new("unshare");
    contained
        .args(["--pid", "--kill-child", "--mount-proc"])
        .arg(plain.get_program())
        .args(plain.get_args());
    export.process = Process::spawn(&mut contained);
    export.process.prints("ready");
    waits_for(&export, &export.rig.servers.target);
}
