//! A guest that breaks the rules fails its own requests or its own device, and nothing else.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::process::Signal;
use vhost::vhost_user::VhostUserFrontend;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_T_FLUSH};
use zcstore_client::{Access, Request};
use zcstore_harness::virtio::{Descriptor, Queue, Ram};
use zcstore_harness::{BlockingIo, Wire, complete, wait_for};
use zerocopy::IntoBytes;

use crate::rig::{CAPACITY, FILE, MEMORY};
use crate::vm::{DATA, Export, IO_ERROR, OK, QUEUE_SIZE, RAM_BYTES, READ, Vm, WRITE};

const NEXT: u16 = Descriptor::NEXT;
const WRITABLE: u16 = Descriptor::WRITE;
const INDIRECT: u16 = Descriptor::INDIRECT;

/// An export that shares its volume with another connection, which must notice nothing.
fn beside_a_bystander(wire: Wire, volume: &str, act: impl FnOnce(&Export)) {
    let mut export = Export::new(wire, volume, "--shared");
    let mut bystander = BlockingIo::new(export.rig.connect(Access::ReadWrite), 4096);
    let last_block = CAPACITY as u64 - 4096;
    bystander.write(last_block, &[5; 4096]).unwrap();
    act(&export);
    assert_eq!(bystander.read(last_block, 4096).unwrap(), [5; 4096]);
    let mut queue = bystander.connection.open_queue(1).unwrap();
    queue.submit(Request::flush()).unwrap();
    assert_eq!(complete(&mut queue)[0].result, Ok(()));
    Vm::boot(&export).assert_works();
    for program in
        [&mut export.process, &mut export.rig.servers.relay, &mut export.rig.servers.target]
    {
        program.signal(Signal::TERM);
        assert!(!program.wait().exited(0).stderr.contains("panicked"));
    }
}

/// Offers a chain of the queue's own descriptors from 0 on, each of which leads to the next.
fn offer(queue: &mut Queue, chain: &[((u64, u32), u16)]) {
    for (index, &(buffer, flags)) in (0..).zip(chain) {
        queue.set_descriptor(index, Descriptor::new(buffer, flags, index + 1));
    }
    assert_eq!(queue.offer(), 0);
}

#[test]
fn a_request_that_makes_no_sense_fails_by_itself() {
    beside_a_bystander(Wire::Shm, MEMORY, |export| {
        let mut vm = Vm::boot(export);
        let (header, status) = (vm.queue.prepare(READ, 0), (vm.queue.status_of(0), WRITABLE));
        let data = |buffer| (buffer, WRITABLE | NEXT);
        for chain in [
            &[((header.0, 15), NEXT), data((DATA, 512)), status][..],
            &[status],
            &[((RAM_BYTES - 8, 16), NEXT), status],
            &[(header, NEXT), data((RAM_BYTES - 256, 512)), status],
            &[(header, NEXT), data((1 << 60, 512)), status],
            &[(header, NEXT), data((DATA, 511)), status],
            &[(header, NEXT), data((0, 1 << 31)), data((0, 1 << 31)), status],
            &[(header, NEXT), ((DATA, 512), NEXT), status],
        ] {
            vm.queue.prepare(READ, 0);
            offer(&mut vm.queue, chain);
            assert_eq!(u32::from(vm.queue.wait().status), IO_ERROR, "{chain:?}");
        }
        for offset in [CAPACITY as u64, u64::MAX] {
            assert_eq!(vm.queue.run(WRITE, offset, &[(DATA, 512)]), IO_ERROR);
        }
        vm.assert_works();
        assert_eq!(export.process.log().matches("a request failed").count(), 1);
    });
}

#[test]
fn a_chain_that_cannot_be_answered_stops_its_queue_until_a_reset() {
    type Offer = fn(&mut Vm);
    let cases: [(Offer, _); 9] = [
        (
            |vm| {
                vm.queue.set_descriptor(0, Descriptor::new((DATA, 16), NEXT, 0));
                vm.queue.offer();
            },
            "a chain loops",
        ),
        (
            |vm| {
                vm.ram.write(DATA, Descriptor::new((DATA, 16), NEXT, 0).as_bytes());
                offer(&mut vm.queue, &[((DATA, 16), INDIRECT)]);
            },
            "a chain loops",
        ),
        (|vm| vm.queue.offer_any(QUEUE_SIZE), "outside its table"),
        (
            |vm| {
                vm.ram.write(DATA, Descriptor::new((DATA, 16), INDIRECT, 0).as_bytes());
                offer(&mut vm.queue, &[((DATA, 16), INDIRECT)]);
            },
            "nested",
        ),
        (|vm| offer(&mut vm.queue, &[((RAM_BYTES, 16), INDIRECT)]), "outside the guest's memory"),
        (|vm| offer(&mut vm.queue, &[((u64::MAX, 16), WRITABLE)]), "wraps round"),
        (
            |vm| offer(&mut vm.queue, &[((DATA, 16), NEXT), ((RAM_BYTES, 1), WRITABLE)]),
            "no status byte",
        ),
        (|vm| (0..=QUEUE_SIZE).for_each(|_| vm.queue.offer_any(0)), "more requests than"),
        (
            |vm| {
                let head = vm.queue.submit(READ, 0, &[(DATA, 512)]);
                vm.queue.offer_any(head);
            },
            "in flight already",
        ),
    ];
    beside_a_bystander(Wire::Shm, MEMORY, |export| {
        let mut vm = Vm::boot(export);
        for (index, (offer, why)) in cases.into_iter().enumerate() {
            offer(&mut vm);
            vm.queue.publish();
            wait_for(why, || vm.queue.error.read().ok());
            let line = wait_for("its message", || {
                export
                    .process
                    .log()
                    .lines()
                    .filter(|it| it.contains("has stopped"))
                    .nth(index)
                    .map(String::from)
            });
            assert!(line.contains(why), "{line}");
            vm.reboot();
            vm.assert_works();
        }
    });
}

#[test]
fn a_descriptor_that_changes_while_it_is_read_is_taken_one_way_or_the_other() {
    beside_a_bystander(Wire::Shm, MEMORY, |export| {
        let (mut vm, is_done) = (Vm::boot(export), AtomicBool::new(false));
        let (ram, table) = (vm.ram.clone(), vm.queue.table_of(0));
        let change = || {
            for buffer in [(DATA, 512), (RAM_BYTES - 512, 1 << 20), (1 << 40, 512)]
                .into_iter()
                .cycle()
                .take_while(|_| !is_done.load(Relaxed))
            {
                ram.write(table + 16, Descriptor::new(buffer, WRITABLE | NEXT, 2).as_bytes());
            }
        };
        let seen = std::thread::scope(|scope| {
            scope.spawn(change);
            let seen = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                let mut seen = [0; 2];
                wait_for("both outcomes", || {
                    seen[vm.queue.run(READ, 0, &[(DATA, 512)]) as usize] += 1;
                    (seen[0].min(seen[1]) >= 50).then_some(())
                });
            }));
            is_done.store(true, Relaxed);
            seen
        });
        seen.unwrap();
    });
}

fn truncated_memory_fails_the_requests_that_name_it(wire: Wire) {
    for volume in [MEMORY, FILE] {
        beside_a_bystander(wire, volume, |export| {
            // Without a flush, each write is forced. One that fails must not fail others' flushes.
            let mut vm = Vm::boot_with(export, Ram::new(0, RAM_BYTES), &[VIRTIO_BLK_F_FLUSH]);
            // The last two are copied by the export, if the volume is a file.
            for (round, (kind, offset)) in
                (16..).zip([(READ, 0), (WRITE, 0), (READ, 512), (WRITE, 512)])
            {
                let truncated = Ram::new(round << 20, 1 << 20);
                vm.frontend.socket.add_mem_region(&truncated.description()).unwrap();
                truncated.file.set_len(0).unwrap();
                assert_eq!(vm.queue.run(kind, offset, &[(truncated.start, 4096)]), IO_ERROR);
                vm.assert_works();
                assert_eq!(vm.queue.run(VIRTIO_BLK_T_FLUSH, 0, &[]), OK);
            }
            vm.ram.file.set_len(0).unwrap();
            vm.queue.kick.write(1).unwrap();
            export.process.logs("the queue's memory has vanished");
        });
    }
}

/// Drivers leave an old status in place, which is usually a success.
#[test]
fn a_request_that_fails_in_the_region_of_its_status_byte_says_so() {
    let export = Export::new(Wire::Shm, FILE, "");
    let mut vm = Vm::boot(&export);
    vm.ram.file.set_len(DATA).unwrap();
    let head = vm.queue.submit(READ, 512, &[(DATA, 512)]);
    vm.ram.write(vm.queue.status_of(head).0, &[OK as u8]);
    assert_eq!(u32::from(vm.queue.wait().status), IO_ERROR);
}

crate::on_fabrics!(shm[truncated_memory_fails_the_requests_that_name_it]);
crate::on_fabrics!(tcp[truncated_memory_fails_the_requests_that_name_it]);
