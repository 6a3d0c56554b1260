//! Every page that the export or the target writes is in the log before the guest learns of it.

use std::collections::BTreeSet;

use rustix::process::Signal;
use zcstore_harness::virtio::Ram;
use zcstore_harness::{Route, Wire, noise};

use crate::rig::{CAPACITY, FILE};
use crate::vm::{DATA, Export, IO_ERROR, OK, RAM_BYTES, READ, Vm};

const PAGE: u64 = 4096;

fn new_log() -> Ram {
    Ram::new(0, RAM_BYTES / PAGE / 8)
}

/// Empties it.
fn take_pages(log: &Ram) -> BTreeSet<u64> {
    let bits = log.read(0, log.bytes as usize);
    log.write(0, &vec![0; bits.len()]);
    (0..RAM_BYTES / PAGE).filter(|page| bits[*page as usize / 8] >> (page % 8) & 1 == 1).collect()
}

/// Runs the requests that have been submitted, once `start` has been done. Returns the pages that have
/// changed and are not in the log.
fn unlogged(vm: &mut Vm, log: &Ram, start: impl FnOnce(&mut Vm)) -> BTreeSet<u64> {
    vm.queue.publish();
    let before = vm.ram.read(0, RAM_BYTES as usize);
    start(vm);
    while vm.queue.in_flight() > 0 {
        vm.queue.wait();
    }
    vm.stop();
    let (after, logged) = (vm.ram.read(0, RAM_BYTES as usize), take_pages(log));
    let pages = (0..).zip(before.chunks(PAGE as usize).zip(after.chunks(PAGE as usize)));
    let changed =
        BTreeSet::from_iter(pages.filter(|(_, (old, new))| old != new).map(|(page, _)| page));
    assert!(changed.len() > 2, "{changed:?}");
    &changed - &logged
}

fn reads_that_began_before_the_log_are_in_it(route: Route) {
    let mut export = Export::new(route, FILE, "--migratable");
    let (mut vm, log) = (Vm::boot(&export), new_log());
    vm.write(0, &noise(1, 300 << 10));
    export.rig.servers.target.signal(Signal::KILL);
    export.process.logs("holding requests");
    // One spans a word of the log, and one is copied.
    vm.queue.submit(READ, 0, &[(DATA + (1 << 20) - PAGE, 256 << 10), (DATA + (2 << 20), 4096)]);
    vm.queue.submit(READ, 512, &[(DATA + (2 << 20) + 3 * PAGE - 1, 512)]);
    vm.queue.publish();
    export.process.comes_to_rest();
    let start = |vm: &mut Vm| {
        vm.frontend.set_log(&log);
        vm.frontend.want_log(true);
        export.restart_target();
    };
    assert_eq!(unlogged(&mut vm, &log, start), [].into());
}

#[test]
fn no_request_is_taken_until_a_log_that_is_late_has_come() {
    let export = Export::new(Wire::Shm, FILE, "--migratable");
    let (mut vm, [old, log]) = (Vm::boot(&export), [(); 2].map(|()| new_log()));
    vm.write(0, &noise(1, 8192));
    vm.frontend.set_log(&old);
    vm.frontend.want_log(true);
    // QEMU gives a log up when it stops the device.
    vm.reboot();
    vm.queue.submit(READ, 0, &[(DATA + (1 << 20), 8192)]);
    let start = |vm: &mut Vm| {
        export.process.comes_to_rest();
        assert!(!vm.queue.has_answer());
        vm.frontend.set_log(&log);
    };
    assert_eq!(unlogged(&mut vm, &log, start), [].into());
}

#[test]
fn a_log_can_be_replaced_or_ended_and_has_failed_reads_but_no_writes() {
    let export = Export::new(Wire::Shm, FILE, "--migratable");
    let (mut vm, [first, second]) = (Vm::boot(&export), [(); 2].map(|()| new_log()));
    vm.frontend.set_log(&first);
    vm.frontend.want_log(true);
    vm.write(0, &[1; 4096]);
    vm.frontend.set_log(&second);
    assert!(!take_pages(&first).contains(&(DATA / PAGE)));
    assert_eq!(vm.queue.run(READ, CAPACITY as u64, &[(DATA, 4096)]), IO_ERROR);
    // Beyond the log, and beyond the memory.
    assert_eq!(vm.queue.run(READ, 0, &[(RAM_BYTES - PAGE, 1 << 30)]), IO_ERROR);
    vm.frontend.want_log(false);
    assert!(take_pages(&second).contains(&(DATA / PAGE)));
    assert_eq!(vm.queue.run(READ, 0, &[(DATA, 4096)]), OK);
    assert_eq!([take_pages(&first), take_pages(&second)], [[].into(), [].into()]);
}

#[test]
fn a_log_that_vanishes_ends_no_export() {
    let export = Export::new(Wire::Shm, FILE, "--migratable");
    let (mut vm, log) = (Vm::boot(&export), new_log());
    vm.frontend.set_log(&log);
    vm.frontend.want_log(true);
    log.file.set_len(0).unwrap();
    vm.assert_works();
}

zcstore_harness::both_ways!(Shm, Tcp, [reads_that_began_before_the_log_are_in_it,]);
