//! What the device offers a guest.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rustix::process::Signal;
use vhost::vhost_user::VhostUserFrontend;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_S_UNSUPP,
    VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_WRITE_ZEROES,
};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use zcstore_harness::virtio::{Descriptor, Frontend, Queue, Ram};
use zcstore_harness::{Backend, Process, Route, Stack, Store, Wire, any_cpu, wait_for};
use zcstore_volume::Tuning;
use zerocopy::IntoBytes;

use crate::load::Load;
use crate::rig::{CAPACITY, FILE, Folder, MEMORY, Rig};
use crate::vm::{DATA, Export, IO_ERROR, OK, QUEUE_SIZE, RAM_BYTES, READ, Vm, WRITE};

const SECTORS: u64 = CAPACITY as u64 / 512;

#[test]
fn the_configuration_follows_the_volume_and_the_flags() {
    // Capacity, logical block, physical block's exponent, smallest good request, queues, discard unit.
    let fields = [(0, 8), (20, 4), (24, 1), (26, 2), (34, 2), (44, 4)];
    for (flags, expected, serial) in [
        ("", [SECTORS, 512, 3, 8, 256, 8], ""),
        (
            "--logical-block-size 4K --queues 3 --serial disk-7",
            [SECTORS, 4096, 0, 1, 3, 8],
            "disk-7",
        ),
        ("--shared", [SECTORS, 4096, 0, 1, 256, 8], ""),
    ] {
        let export = Export::new(Wire::Shm, FILE, flags);
        let mut vm = Vm::boot(&export);
        assert_eq!(fields.map(|(offset, bytes)| vm.frontend.config(offset, bytes)), expected);
        assert_eq!(vm.frontend.socket.get_queue_num().unwrap(), expected[4]);
        vm.ram.write(DATA, &[0xEE; 21]);
        assert_eq!(vm.queue.run(VIRTIO_BLK_T_GET_ID, 0, &[(DATA, 3), (DATA + 3, 18)]), OK);
        assert_eq!(vm.ram.read(DATA, 21), [format!("{serial:\0<20}").as_bytes(), &[0xEE]].concat());
    }
}

#[test]
fn a_serial_number_that_two_volumes_would_have_is_refused_unless_a_guest_has_it() {
    const START: &str = "customer-database-vo";
    let mut export = Export::new(Wire::Shm, FILE, "");
    export.process.stop().exited(0);
    let serve = |rig: &mut Rig, endings: &[&str]| {
        let volume = |end| format!("[[volume]]\nname = '{START}{end}'\nfile = '{end}.img'\n");
        endings.iter().for_each(|end| {
            let image = rig.folder.path(&format!("{end}.img"));
            std::fs::File::options()
                .append(true)
                .create(true)
                .open(image)
                .unwrap()
                .set_len(1 << 20)
                .unwrap();
        });
        rig.folder.write("target.toml", String::from_iter(endings.iter().map(volume)).as_bytes());
        rig.restart_target("--config target.toml");
        let volume = format!("status --interval 1ms --volume {START}{}", endings[0]);
        wait_for("the target", || rig.run(&volume).stdout.contains(START).then_some(()));
    };
    serve(&mut export.rig, &["lume-1"]);
    export.flags += &format!(" --volume {START}lume-1");
    export.start_successor();
    export.process.prints("ready");
    let mut vm = Vm::boot(&export);

    serve(&mut export.rig, &["lume-1", "lume-2"]);
    export.replace(Signal::KILL);
    vm.reconnect(&export);
    assert_eq!(vm.queue.run(VIRTIO_BLK_T_GET_ID, 0, &[(DATA, 20)]), OK);
    assert_eq!(vm.ram.read(DATA, 20), START.as_bytes());

    let second = format!("vhost --socket second --volume {START}lume-2");
    export.rig.run(&second).exited(2).logged("--serial").logged("lume-1");
    assert!(!export.rig.folder.path("second.state").exists());
    Process::spawn(&mut export.rig.tool(&format!("{second} --serial two"))).prints("ready");
}

#[test]
fn a_shared_export_offers_no_sector_that_is_part_of_a_block() {
    for (block, flags, fix) in [
        ("4K", "--logical-block-size 2K", "leave --logical-block-size out"),
        ("8K", "", "leave --shared out, or give the volume a block size of 4096"),
    ] {
        let rig = Rig::new(&format!("{FILE} --block-size {block}"));
        rig.run(&format!("vhost --socket socket --shared {flags}")).exited(2).logged(fix);
        assert!(!rig.folder.names().iter().any(|name| name.starts_with("socket")));
    }
    for volume in [MEMORY, &format!("{FILE} --block-size 512")] {
        let export = Export::new(Wire::Shm, volume, "--shared");
        let mut vm = Vm::boot(&export);
        assert_eq!(vm.frontend.config(20, 4), 512);
        vm.write(512, &[1; 512]);
    }
}

#[test]
fn a_mistake_in_the_flags_is_named() {
    for (flags, why) in [
        ("--serial 123456789012345678901", "up to 20 printable ASCII"),
        ("--serial dïsk", "up to 20 printable ASCII"),
        ("--logical-block-size 8K", "512, 1024, 2048 or 4096"),
        ("--queues 0", "1..=256"),
    ] {
        Process::start("zcstore", format!("vhost --socket unused {flags}").split(' '))
            .wait()
            .exited(2)
            .logged(why);
    }
}

#[test]
fn zeroes_and_discards_reach_their_sectors_and_no_others() {
    let export = Export::new(Wire::Shm, FILE, "");
    let mut vm = Vm::boot(&export);
    let mut expected = vec![1; 64 << 10];
    vm.write(0, &expected);
    let mut change = |kind, sector: u64, sectors: u64, flags: u64| {
        vm.ram.write(DATA, [sector, sectors | flags << 32].as_bytes());
        vm.queue.run(kind, 0, &[(DATA, 16)])
    };
    assert_eq!(change(VIRTIO_BLK_T_WRITE_ZEROES, 3, 18, 0), OK);
    assert_eq!(change(VIRTIO_BLK_T_WRITE_ZEROES, 32, 8, 1), OK);
    assert_eq!(change(VIRTIO_BLK_T_DISCARD, 63, 18, 0), OK);
    assert_eq!(change(VIRTIO_BLK_T_DISCARD, 0, 8, 1), VIRTIO_BLK_S_UNSUPP);
    assert_eq!(change(VIRTIO_BLK_T_WRITE_ZEROES, 0, 8, 2), VIRTIO_BLK_S_UNSUPP);
    assert_eq!(change(VIRTIO_BLK_T_WRITE_ZEROES, SECTORS - 1, 2, 0), IO_ERROR);
    assert_eq!(change(99, 0, 0, 0), VIRTIO_BLK_S_UNSUPP);
    for sectors in [3..21, 32..40, 64..80] {
        expected[sectors.start * 512..sectors.end * 512].fill(0);
    }
    assert!(vm.read(0, expected.len()) == expected);
}

#[test]
fn a_read_only_device_says_so_and_changes_nothing() {
    let export = Export::new(Wire::Shm, MEMORY, "--read-only");
    let mut vm = Vm::boot(&export);
    assert_eq!(
        [VIRTIO_BLK_F_RO, VIRTIO_BLK_F_DISCARD].map(|bit| vm.frontend.offered >> bit & 1),
        [1, 0]
    );
    vm.ram.write(DATA, &[1; 512]);
    assert_eq!(vm.queue.run(WRITE, 0, &[(DATA, 512)]), IO_ERROR);
    assert_eq!(vm.read(0, 512), [0; 512]);
}

#[test]
fn a_write_is_synced_by_a_flush_or_at_once_if_the_driver_has_no_flush() {
    let syncs = Arc::new(AtomicUsize::new(0));
    let counter = syncs.clone();
    let sync = Arc::new(move |_: &_| {
        counter.fetch_add(1, SeqCst);
        Ok(())
    });
    let stack = Stack::on_file(
        Backend::plain(Wire::Shm).on(Store::FileByThreads),
        Tuning { sync, ..Tuning::default() },
    );
    let folder = Folder::under(std::env::temp_dir());
    let export = Process::spawn(&mut folder.command(
        "zcstore",
        &format!("vhost --socket socket --command-channel-name {}", stack.channel),
    ));
    export.prints("ready");
    for (declined, of_write) in [(&[][..], 0), (&[VIRTIO_BLK_F_FLUSH], 1)] {
        let (mut frontend, ram) =
            (Frontend::connect(&folder.path("socket"), declined), Ram::new(0, RAM_BYTES));
        let mut queue = Queue::new(&ram, 0, QUEUE_SIZE);
        frontend.set_memory(&[&ram]);
        frontend.start(0, &mut queue);
        syncs.store(0, SeqCst);
        assert_eq!((queue.run(WRITE, 0, &[(DATA, 512)]), syncs.load(SeqCst)), (OK, of_write));
        assert_eq!((queue.run(VIRTIO_BLK_T_FLUSH, 0, &[]), syncs.load(SeqCst)), (OK, of_write + 1));
    }
}

#[test]
fn only_requests_that_are_not_aligned_are_copied() {
    let export = Export::new(Wire::Shm, FILE, "");
    let mut vm = Vm::boot(&export);
    let mut copies_after = |offset, buffers: &[_]| {
        assert_eq!([WRITE, READ].map(|kind| vm.queue.run(kind, offset, buffers)), [OK; 2]);
        export.counter("copied_requests")
    };
    assert_eq!(copies_after(4096, &[(DATA + 8192, 4096), (DATA, 8192)]), 0);
    assert_eq!(copies_after(0, &[(DATA, 3 << 20)]), 0);
    assert_eq!(copies_after(512, &[(DATA, 4096)]), 2);
    assert_eq!(copies_after(0, &[(DATA + 1, 4096)]), 4);
    assert_eq!(copies_after(0, &[(DATA, 512), (DATA + 4096, 3584)]), 6);
    assert_eq!([export.counter("requests"), export.counter("errors")], [10, 0]);
}

#[test]
fn the_target_counts_a_request_with_segments_once() {
    let export = Export::new(Wire::Tcp, FILE, "");
    let mut vm = Vm::boot(&export);
    assert_eq!(
        [WRITE, READ].map(|kind| vm.queue.run(kind, 0, &[(DATA + 8192, 4096), (DATA, 8192)])),
        [OK; 2]
    );
    let status = export.rig.run("status --interval 1ms --output-format json").exited(0).json();
    let counts = ["writes", "written_bytes", "reads", "read_bytes"]
        .map(|it| status["volumes"][0][it].as_u64().unwrap());
    assert_eq!(counts, [1, 12_288, 1, 12_288]);
}

#[test]
fn header_data_and_status_may_be_cut_in_any_way() {
    let export = Export::new(Wire::Shm, MEMORY, "");
    let mut vm = Vm::boot(&export);
    let (next, write) = (Descriptor::NEXT, Descriptor::WRITE);
    let mut run = |kind: u32, chain: &[(u64, u32, u16)], status| {
        vm.ram.write(DATA, [kind.into(), 2u64].as_bytes());
        for (index, &(offset, length, flags)) in (0..).zip(chain) {
            vm.queue
                .set_descriptor(index, Descriptor::new((DATA + offset, length), flags, index + 1));
        }
        vm.ram.write(DATA + 16, &[7; 512]);
        vm.ram.write(DATA + status, &[0xFF]);
        assert_eq!(vm.queue.offer(), 0);
        (vm.queue.wait().length, vm.ram.read(DATA + status, 1)[0])
    };
    assert_eq!(
        run(
            WRITE,
            &[(0, 5, next), (5, 0, next), (5, 111, next), (116, 412, next), (1000, 1, write)],
            1000
        ),
        (1, 0)
    );
    assert_eq!(run(READ, &[(0, 16, next), (2048, 513, write)], 2560), (513, 0));
    assert_eq!(vm.ram.read(DATA + 2048, 512), [7; 512]);
    assert_eq!(vm.read(512, 1536), [[0; 512], [7; 512], [0; 512]].concat());
}

#[test]
fn queues_on_several_workers_change_sectors_of_the_same_blocks() {
    let export = Export::new(Wire::Shm, FILE, &format!("--cpu {0} --cpu {0}", any_cpu()));
    let mut vm = Vm::boot(&export);
    let mut second = Queue::new(&vm.ram, 2 * Queue::BYTES, QUEUE_SIZE);
    vm.frontend.start(1, &mut second);
    let expected = Vec::from_iter((0..256).flat_map(|sector| [sector as u8; 512]));
    vm.ram.write(DATA, &expected);
    let mut queues = [&mut vm.queue, &mut second];
    for sector in 0..256 {
        queues[sector % 2].submit(WRITE, sector as u64 * 512, &[(DATA + sector as u64 * 512, 512)]);
    }
    queues.iter_mut().for_each(|it| _ = it.publish());
    assert!((0..256).all(|sector| u32::from(queues[sector % 2].wait().status) == OK));
    assert!(vm.read(0, expected.len()) == expected);
}

#[test]
fn an_idle_device_sleeps_and_interrupts_only_when_asked_to() {
    let export = Export::new(Wire::Shm, MEMORY, "");
    for declined in [&[][..], &[VIRTIO_RING_F_EVENT_IDX]] {
        let mut vm = Vm::boot_with(&export, Ram::new(0, RAM_BYTES), declined);
        for wants in [false, true, false, true] {
            export.process.comes_to_rest();
            let _earlier = vm.queue.call.read();
            vm.queue.want_interrupt(wants);
            vm.queue.submit(READ, 0, &[(DATA, 512)]);
            assert!(vm.queue.publish(), "a sleeping device asks for a kick");
            vm.queue.wait();
            export.process.comes_to_rest();
            assert_eq!(vm.queue.call.read().is_ok(), wants);
        }
        // While it polls, it does without kicks.
        wait_for("a request that needs no kick", || {
            let kicks = [(); 20].map(|()| {
                vm.queue.submit(READ, 0, &[(DATA, 512)]);
                std::thread::yield_now();
                vm.queue.publish()
            });
            kicks.iter().for_each(|_| _ = vm.queue.wait());
            kicks.contains(&false).then_some(())
        });
    }
}

#[test]
fn the_guest_is_told_when_the_volume_has_grown() {
    let mut export = Export::new(Wire::Tcp, FILE, "");
    let mut vm = Vm::boot(&export);
    vm.frontend.await_announcement();
    assert_eq!(vm.frontend.config(0, 8), SECTORS);
    assert_eq!(vm.queue.run(READ, CAPACITY as u64, &[(DATA, 512)]), IO_ERROR);

    let file = std::fs::File::options().write(true).open(export.rig.folder.path("disk.img"));
    file.unwrap().set_len(2 * CAPACITY as u64).unwrap();
    export.rig.restart_target("--backing-file disk.img");
    vm.frontend.await_announcement();
    assert_eq!(vm.frontend.config(0, 8), 2 * SECTORS);
    vm.write(CAPACITY as u64, &[1; 512]);

    // A successor cannot know which size the front end has.
    export.replace(Signal::KILL);
    vm.reconnect(&export);
    vm.frontend.await_announcement();
}

fn a_load_matches_its_model(route: Route) {
    for volume in [MEMORY, FILE] {
        let export = Export::new(route, volume, "");
        let (mut vm, mut load) = (Vm::boot(&export), Load::new(1));
        load.run(&mut vm, 300);
        load.finish(&mut vm);
    }
}

crate::on_fabrics!([a_load_matches_its_model]);

#[test]
fn a_discard_may_be_longer_than_was_advertised() {
    let export = Export::new(Wire::Shm, "--capacity 9G --backing-file disk.img", "");
    let (mut vm, last) = (Vm::boot(&export), (8 << 30) - 4096);
    vm.write(last, &[1; 8192]);
    vm.ram.write(DATA, [0, (8u64 << 30) / 512].as_bytes());
    assert_eq!(vm.queue.run(VIRTIO_BLK_T_DISCARD, 0, &[(DATA, 16)]), OK);
    assert!(vm.read(last, 8192) == [[0; 4096], [1; 4096]].concat());
}

#[test]
fn a_group_can_be_given_the_socket_whatever_the_umask() {
    use std::os::unix::fs::MetadataExt;
    let is_root = rustix::process::geteuid().is_root();
    let group = if is_root { 4242 } else { rustix::process::getegid().as_raw() };
    let export = Export::new(Wire::Shm, MEMORY, &format!("--socket-group {group}"));
    let socket = export.socket().metadata().unwrap();
    assert_eq!((socket.gid(), socket.mode() & 0o777), (group, 0o660));
    export
        .rig
        .run("nbd --socket other --socket-group no-such-group")
        .exited(2)
        .logged("there is no group");
}
