//! What a host can do with a volume.

use std::os::unix::fs::MetadataExt;

use zcstore_harness::nvme::{Command, Digests, Host, Pdu, status};
use zcstore_harness::{FREE_PORT, Process, noise, private_host};

use crate::rig::{MIB, Target, ann};

const WRITE: u8 = 0x01;
const READ: u8 = 0x02;
const WRITE_ZEROES: u8 = 0x08;
const FORCE_UNIT_ACCESS: u32 = 1 << 30;
const MAY_DEALLOCATE: u32 = 1 << 25;

#[test]
fn data_of_any_size_comes_back_with_and_without_digests() {
    let target = Target::new();
    for (volume, has_digests) in
        [("memory", false), ("memory", true), ("file", false), ("file", true)]
    {
        let mut controller =
            target.connect(&Host { digests: Digests(has_digests), ..ann() }, 0, volume);
        assert_eq!(controller.bytes(), 40 * MIB as u64);
        for bytes in [controller.block_bytes, 8192, 12288, 128 << 10, MIB] {
            let data = noise(bytes as u64 + u64::from(has_digests), bytes);
            controller.write(40 * MIB - bytes, &data);
            assert!(controller.read(40 * MIB - bytes, bytes) == data, "{volume}: {bytes}");
        }
        controller.shut_down();
    }
}

#[test]
fn a_full_queue_of_mixed_sizes_keeps_each_commands_data_apart() {
    let target = Target::new();
    for volume in ["memory", "file"] {
        let mut controller = target.connect(&ann(), 0, volume);
        let (io, block) = (&mut controller.io, controller.block_bytes);
        let place = |id: u16| (usize::from(id) * (512 << 10) / block) as u64;
        for round in 0..4 {
            let data = |id: u16| {
                noise(
                    u64::from(id) + 100 * round,
                    [4096, 8192, 8192, 64 << 10, 300 << 10][(usize::from(id) + round as usize) % 5],
                )
            };
            (0..63).for_each(|id| io.submit(&Command::write(place(id), &data(id), block), id));
            (0..63).for_each(|_| assert_eq!(io.finish().unwrap().status, 0));
            (0..63).for_each(|id| io.submit(&Command::read(place(id), data(id).len(), block), id));
            for outcome in (0..63).map(|_| io.finish().unwrap()) {
                assert!(outcome.data == data(outcome.id), "{volume}: command {}", outcome.id);
            }
        }
    }
}

#[test]
fn a_host_that_follows_the_queues_head_hears_of_it_while_it_only_reads() {
    let target = Target::new();
    let mut controller = target.connect(&ann(), 0, "memory");
    let (io, mut heads) = (&mut controller.io, Vec::new());
    for id in 0..63 {
        io.submit(&Command::read(0, 512, 512), id);
        if let Some(Pdu::Data { is_success: false, .. }) = io.next_pdu()
            && let Some(Pdu::Response { head, .. }) = io.next_pdu()
        {
            heads.push(head);
        }
    }
    assert_eq!(heads, [18, 35, 52]);
}

#[test]
fn zeroes_and_deallocations_reach_exactly_their_ranges() {
    let target = Target::new();
    for volume in ["memory", "file"] {
        let mut controller = target.connect(&ann(), 0, volume);
        let per_mib = MIB / controller.block_bytes;
        (0..40).for_each(|index| controller.write(index * MIB, &vec![1; MIB]));
        let at = |mib: usize| (mib * per_mib) as u64;
        // The first is longer than a memory volume takes at once.
        for command in [
            Command::for_blocks(WRITE_ZEROES, at(1), 20 * per_mib, FORCE_UNIT_ACCESS),
            Command::for_blocks(WRITE_ZEROES, at(22), per_mib, MAY_DEALLOCATE),
            Command::deallocate(&[
                (at(24), per_mib as u32),
                (at(30), 0),
                (at(26), 2 * per_mib as u32),
            ]),
            Command::flush(),
        ] {
            controller.io.expect(&command);
        }
        let unsound = Command::deallocate(&[(0, per_mib as u32), (at(39), u32::MAX)]);
        assert_eq!(controller.io.status_of(&unsound), status::LBA_OUT_OF_RANGE);
        for index in 0..40 {
            let is_zero = matches!(index, 1..=20 | 22 | 24 | 26 | 27);
            assert!(
                controller.read(index * MIB, MIB) == vec![u8::from(!is_zero); MIB],
                "{volume}: {index}"
            );
        }
    }
    let allocated =
        std::fs::metadata(target.site.path("disk.img")).unwrap().blocks() as usize * 512;
    assert_eq!((allocated + MIB / 2) / MIB, 36);
}

#[test]
fn a_wrong_command_fails_by_itself() {
    let target = Target::new();
    let mut controller = target.connect(&ann(), 0, "memory");
    let mut fused = Command::write(0, &[1; 512], 512);
    fused.entry[1] |= 1;
    for (command, expected) in [
        (Command::read(40 * 2048 - 1, 1024, 512), status::LBA_OUT_OF_RANGE),
        (Command::write(u64::MAX, &[1; 1024], 512), status::LBA_OUT_OF_RANGE),
        (Command::write(1 << 55, &[1; 512], 512), status::LBA_OUT_OF_RANGE),
        (Command::read(0, 2 * MIB, 512), status::INVALID_FIELD),
        (Command::for_blocks(WRITE, 0, 2, 0).sending(&[1; 512]), status::SGL_LENGTH_INVALID),
        (Command::for_blocks(READ, 0, 1, 0).expecting(4096), status::SGL_LENGTH_INVALID),
        (Command::new(WRITE, 2, &[]).sending(&[1; 512]), status::INVALID_NAMESPACE),
        (Command::new(0x0D, 1, &[]), status::INVALID_OPCODE),
        (fused, status::INVALID_FIELD),
    ] {
        let outcome = controller.io.call(&command).unwrap();
        assert_eq!((outcome.status, outcome.may_retry), (expected, false));
    }
    assert_eq!(controller.admin.status_of(&Command::new(0x80, 1, &[])), status::INVALID_OPCODE);
    assert_eq!(controller.admin.status_of(&Command::log(0x02, 0, 8 * MIB)), status::INVALID_FIELD);
    assert_eq!(
        controller.admin.status_of(&ann().connect_command("nqn.x")),
        status::COMMAND_SEQUENCE_ERROR
    );
    assert_eq!(controller.read(0, 1024), [0; 1024]);
}

#[test]
fn a_scratch_volume_can_only_be_read() {
    let port = format!("{}:4420", private_host());
    let flags = format!("{FREE_PORT} --capacity 1M --nvme-no-auth --nvme-tcp {port}");
    let target = Process::start("target_rdma", flags.split(' '));
    target.address();
    target.logs("can only read a scratch volume");
    let mut controller = ann().connect(&port, &ann().find(&port, "default")).unwrap();
    assert_eq!(controller.admin.expect(&Command::identify(0, 1)).data[99], 1);
    assert_eq!(controller.try_write(0, &[1; 512]), Some(status::WRITE_PROTECTED));
    assert_eq!(controller.read(0, 512), [0; 512]);
}

#[test]
fn a_silent_host_is_dropped_and_an_idle_one_lets_the_target_sleep() {
    let target = Target::new();
    let mut idle = target.connect(&ann(), 0, "file");
    idle.write(0, &[1; 4096]);
    target.connect(&Host { keep_alive_ms: 3000, ..ann() }, 0, "memory").assert_ends();
    target.process.logs("sent no keep-alive for 3s");
    target.process.comes_to_rest();
    assert_eq!(idle.read(0, 4096), [1; 4096]);
}
