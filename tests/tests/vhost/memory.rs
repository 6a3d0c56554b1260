//! The guest's memory, in each form that it comes in.

use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals};
use vhost::VhostUserMemoryRegionInfo;
use vhost::vhost_user::VhostUserFrontend;
use zcstore_harness::virtio::Ram;
use zcstore_harness::{Route, Wire, in_guest, noise, wait_for};

use crate::load::Load;
use crate::rig::{FILE, MEMORY};
use crate::vm::{DATA, Export, IO_ERROR, OK, RAM_BYTES, READ, Vm, WRITE};

const MIB: u64 = 1 << 20;

fn memory_of_every_kind_works_and_a_buffer_may_span_regions(route: Route) {
    let export = Export::new(route, FILE, "");
    let mut vm = Vm::boot(&export);
    let sealed = Ram::memfd(MemfdFlags::ALLOW_SEALING, MIB);
    fcntl_add_seals(&sealed, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL).unwrap();
    let on_tmpfs = Arc::new(tempfile::tempfile_in("/dev/shm").unwrap());
    on_tmpfs.set_len(4 * MIB).unwrap();
    // The last two are neighbours in the guest, and the other way round in their file.
    let [sealed, low, high] =
        [(sealed, 0, 8), (on_tmpfs.clone(), 2 * MIB + 4096, 9), (on_tmpfs, 8192, 10)]
            .map(|(file, offset, start)| Ram::in_file(file, offset, start * MIB, MIB));
    vm.frontend.set_memory(&[&vm.ram, &sealed, &low, &high]);
    for (from, to) in [(&sealed, &low), (&low, &high), (&high, &sealed)] {
        vm.round_trip((from, from.start), (to, to.start + MIB - 4096));
    }
    let data = noise(1, 8192);
    vm.write(0, &data);
    assert_eq!(vm.queue.run(READ, 0, &[(high.start - 4096, 8192)]), OK);
    assert_eq!([low.read(high.start - 4096, 4096), high.read(high.start, 4096)].concat(), data);
    assert_eq!(export.counter("copied_requests"), 0);
}

#[test]
fn a_guest_can_have_509_regions() {
    for route in [Wire::Shm.relayed(), Wire::Tcp.direct()] {
        let mut export = Export::new(route, FILE, "");
        let (mut vm, file) = (Vm::boot(&export), Ram::memfd(MemfdFlags::empty(), 509 * MIB));
        assert_eq!(vm.frontend.socket.get_max_mem_slots().unwrap(), 509);
        // They come in no order.
        let slot = |number: u64| {
            Ram::in_file(file.clone(), number * MIB, (16 + number * 100 % 509 * 2) * MIB, MIB)
        };
        for number in 0..508 {
            vm.frontend.socket.add_mem_region(&slot(number).description()).unwrap();
        }
        assert!(vm.frontend.socket.add_mem_region(&slot(508).description()).is_err());
        export.restart_target();
        for [from, to] in (0..507).step_by(23).map(|number| [number, number + 1].map(slot)) {
            vm.round_trip((&from, from.start), (&to, to.start + MIB - 4096));
        }
    }
}

#[test]
fn memory_in_an_ordinary_file_fails_only_the_requests_that_use_it() {
    let export = Export::new(Wire::Shm, MEMORY, "");
    let (mut vm, other) = (Vm::boot(&export), Ram::new(16 * MIB, MIB));
    let file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    file.set_len(MIB).unwrap();
    let region = VhostUserMemoryRegionInfo { mmap_handle: file.as_raw_fd(), ..other.description() };
    vm.frontend.socket.add_mem_region(&region).unwrap();
    export.process.logs("in an ordinary file");
    assert_eq!(vm.queue.run(READ, 0, &[(other.start, 4096)]), IO_ERROR);
    vm.assert_works();
    vm.frontend.socket.remove_mem_region(&region).unwrap();
}

fn memory_comes_and_goes_under_load(route: Route) {
    let export = Export::new(route, FILE, "");
    let (mut vm, mut load) = (Vm::boot(&export), Load::new(2));
    // More than a disk can have at a time.
    for round in 0..80 {
        let added = Ram::new((16 + round % 3) * MIB, 64 << 10);
        load.run(&mut vm, 2);
        vm.frontend.socket.add_mem_region(&added.description()).unwrap();
        vm.frontend.socket.remove_mem_region(&added.description()).unwrap();
    }
    // QEMU changes a region in this way.
    vm.frontend.socket.remove_mem_region(&vm.ram.description()).unwrap();
    vm.frontend.socket.add_mem_region(&vm.ram.description()).unwrap();
    load.finish(&mut vm);

    let [old, new] = [(); 2].map(|()| Ram::new(16 * MIB, MIB));
    for added in [&old, &new] {
        vm.frontend.socket.add_mem_region(&added.description()).unwrap();
        vm.round_trip((added, added.start), (added, added.start + 4096));
        vm.frontend.socket.remove_mem_region(&added.description()).unwrap();
    }
    wait_for("the region to go", || {
        (vm.queue.run(READ, 0, &[(new.start, 512)]) == IO_ERROR).then_some(())
    });
    let inode = format!(" {} ", new.file.metadata().unwrap().ino());
    let programs = [vec![&export.process], export.rig.servers.servers()].concat();
    wait_for("every program to unmap it", || {
        let maps = String::from_iter(programs.iter().map(|program| program.proc_file("maps")));
        (!maps.lines().any(|it| it.contains(&inode) && it.contains("memfd:guest"))).then_some(())
    });
}

crate::on_fabrics!([
    memory_of_every_kind_works_and_a_buffer_may_span_regions,
    memory_comes_and_goes_under_load
]);

#[test]
fn memory_is_neither_allocated_nor_pinned_for_being_lent() {
    // The second is more than one region of the protocol holds.
    for (wire, bytes) in [(Wire::Shm, 64 << 30), (Wire::Tcp, 64 << 30), (Wire::Shm, 300 << 30)] {
        let export = Export::new(wire, FILE, "");
        let (mut vm, large) = (Vm::boot(&export), Ram::new(4 << 30, bytes));
        vm.frontend.socket.add_mem_region(&large.description()).unwrap();
        assert_eq!(large.file.metadata().unwrap().blocks(), 0);
        vm.round_trip((&large, large.start), (&large, large.start + bytes - 4096));
        // Two pages, which may be huge ones.
        assert!(large.file.metadata().unwrap().blocks() * 512 <= 4 * MIB);
    }
    // A queue that opens later pins the regions that it finds, if they are small.
    let mut export = Export::new(Wire::Shm, FILE, "");
    let mut vm = Vm::boot_with(&export, Ram::new(0, 64 * MIB), &[]);
    export.restart_target();
    vm.assert_works();
    assert!(vm.ram.file.metadata().unwrap().blocks() * 512 <= 4 * MIB);
}

#[test]
fn a_region_that_cannot_be_used_is_refused_and_the_device_goes_on() {
    let export = Export::new(Wire::Shm, MEMORY, "");
    let (mut vm, other) = (Vm::boot(&export), Ram::new(16 * MIB, MIB));
    let (good, not_memory) = (other.description(), std::fs::File::open("/dev/zero").unwrap());
    for (region, why) in [
        (
            VhostUserMemoryRegionInfo { mmap_handle: not_memory.as_raw_fd(), ..good },
            "neither a memfd nor a file on tmpfs or hugetlbfs",
        ),
        (VhostUserMemoryRegionInfo { mmap_offset: 4096, ..good }, "reach outside their file"),
        (VhostUserMemoryRegionInfo { guest_phys_addr: RAM_BYTES - 1, ..good }, "overlaps another"),
        (VhostUserMemoryRegionInfo { guest_phys_addr: u64::MAX, ..good }, "wraps round"),
    ] {
        assert!(vm.frontend.socket.add_mem_region(&region).is_err());
        export.process.logs(why);
    }
    vm.assert_works();
}

#[test]
#[ignore = "needs root in a guest, to reserve huge pages: tests/scripts/verbs"]
fn in_guest_huge_pages_work_and_one_that_cannot_be_allocated_fails_only_its_request() {
    in_guest("echo 1 >/proc/sys/vm/nr_hugepages").exited(0);
    let file = Ram::memfd(MemfdFlags::HUGETLB, 8 * MIB);
    for wire in [Wire::Shm, Wire::Tcp] {
        let export = Export::new(wire, MEMORY, "");
        // As on a PC, the region does not start on a huge page's boundary.
        let (mut vm, huge) =
            (Vm::boot(&export), Ram::in_file(file.clone(), 0xC_0000, 16 * MIB, 4 * MIB));
        vm.frontend.socket.add_mem_region(&huge.description()).unwrap();
        vm.round_trip((&huge, huge.start), (&huge, huge.start + 4096));
        assert_eq!(vm.queue.run(WRITE, 0, &[(huge.start + 3 * MIB, 4096)]), IO_ERROR);
        export.process.logs("a huge page could not be allocated");

        drop(vm);
        let mut next = Vm::boot(&export);
        assert_eq!(next.queue.run(READ, 0, &[(DATA, 4096)]), OK);
    }
    in_guest("echo 0 >/proc/sys/vm/nr_hugepages").exited(0);
}
