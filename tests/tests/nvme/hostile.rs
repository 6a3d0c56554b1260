//! Whatever one host sends ends at most its own queue.

use std::net::TcpStream;

use zcstore_harness::nvme::{Command, Controller, Digests, Host, Pdu, Queue};
use zcstore_harness::wait_for;

use crate::rig::{CONFIG, MIB, Site, Target, ann, bob};

#[test]
fn a_broken_pdu_ends_its_controller_and_lands_nowhere() {
    let target = Target::new();
    let (host, digests) = (Host { digests: Digests(true), ..ann() }, Digests(true));
    let mut bystander = target.connect(&bob(), 0, "file");
    let capsule = digests.capsule(&Command::write(0, &[1; 512], 512), 1, true);
    let changed =
        |pdu: &[u8], index: usize| [&pdu[..index], &[pdu[index] ^ 1], &pdu[index + 1..]].concat();
    let part = |tag, offset, bytes| digests.data(9, tag, offset, &vec![1; bytes]);
    type ForTag<'a> = &'a dyn Fn(u16) -> Vec<u8>;
    let cases: [(ForTag<'_>, u8); 9] = [
        (&|_| b"GET / HTTP/1.1\r\n\r\n".into(), 1),
        (&|_| digests.greeting(), 2),
        (&|_| changed(&capsule, 50), 3),
        (&|_| changed(&capsule, 100), 3),
        (&|tag| changed(&part(tag, 0, 1024), 100), 3),
        (&|tag| part(tag + 1, 0, 512), 2),
        (&|tag| part(tag, 512, 512), 4),
        (&|tag| part(tag, 0, 1536), 4),
        (&|_| digests.capsule(&Command::write(0, &[1; 32768], 512), 1, true), 5),
    ];
    for (broken, expected) in cases {
        let mut controller = target.connect(&host, 0, "memory");
        controller.write(4096, &[1; 512]);
        controller.io.send(&digests.capsule(&Command::write(0, &[1; 1024], 512), 9, false));
        let Some(Pdu::ReadyToTransfer { tag, .. }) = controller.io.next_pdu() else { panic!() };
        controller.io.send(&broken(tag));
        assert!(
            matches!(controller.io.next_pdu(), Some(Pdu::Termination(why)) if why == expected),
            "{expected}"
        );
        controller.assert_ends();
    }
    assert_eq!(target.connect(&host, 0, "memory").read(0, 2048), [0; 2048]);
    bystander.write(0, &[1; 4096]);
}

#[test]
fn random_commands_are_all_answered() {
    let target = Target::new();
    let (mut controller, mut random) =
        (target.connect(&ann(), 0, "memory"), fastrand::Rng::with_seed(27));
    for _ in 0..4000 {
        let mut dword = || [0, 1, 2, 0x70, u32::MAX, random.u32(..)][random.usize(..6)];
        let (namespace, dwords) = (dword(), [(); 6].map(|()| dword()));
        // An event request is not answered, and a property could stop the controller.
        let opcode = random.choice([0, 1, 2, 4, 6, 8, 9, 0x0A, 0x18]).unwrap();
        let command = Command::new(opcode, namespace, &dwords);
        let bytes = random.choice([0, 16, 512, 4096]).unwrap();
        let command = if opcode & 1 == 1 {
            command.sending(&vec![0xFF; bytes])
        } else {
            command.expecting(bytes)
        };
        assert!(
            controller.io.call(&command).is_some() && controller.admin.call(&command).is_some()
        );
    }
}

#[test]
fn a_host_that_reads_no_answer_holds_up_only_itself() {
    let target = Target::new();
    let (mut greedy, mut other) =
        (target.connect(&ann(), 0, "memory"), target.connect(&bob(), 0, "file"));
    let before = target.process.memory("RssAnon:");
    // Far more than its queues have entries.
    for id in 0..400 {
        greedy.io.submit(&Command::read(0, MIB, 512), id);
        greedy.admin.submit(&Command::log(0x02, 0, MIB), id);
    }
    other.write(0, &[1; 4096]);
    target.process.comes_to_rest();
    assert!(target.process.memory("RssAnon:") < before + 8 * MIB as u64);
    for _ in 0..400 {
        assert_eq!(
            [&mut greedy.io, &mut greedy.admin].map(|queue| queue.finish().unwrap().data.len()),
            [MIB; 2]
        );
    }
}

#[test]
fn strangers_are_limited_in_number_and_in_time() {
    let target = Target::start(Site::new(CONFIG), "--control-timeout 5s");
    let descriptors =
        || std::fs::read_dir(format!("/proc/{}/fd", target.process.id())).unwrap().count();
    let before = descriptors();
    let _flood = Vec::from_iter((0..400).map(|_| TcpStream::connect(&target.ports[0]).unwrap()));
    let mut last = Queue::dial(&target.ports[0], Digests(false)).greet().unwrap();
    assert!(descriptors() <= before + 257);
    target.connect(&ann(), 0, "memory").write(0, &[1; 512]);
    assert!(last.next_pdu().is_none());
}

#[test]
fn a_write_that_is_cut_off_tears_no_sector() {
    let (target, digests) = (Target::new(), Digests(false));
    for sent in [100, 5000, 70_001] {
        let mut controller = target.connect(&ann(), 0, "memory");
        controller.write(0, &[1; 128 << 10]);
        let write = Command::write(0, &[2; 128 << 10], 512);
        controller.io.send(&digests.capsule(&write, 9, false));
        let Some(Pdu::ReadyToTransfer { tag, .. }) = controller.io.next_pdu() else { panic!() };
        let pdu = digests.data(9, tag, 0, &write.data);
        controller.io.send(&pdu[..pdu.len() - write.data.len() + sent]);
        let Controller { io, admin: _admin, .. } = controller;
        drop(io);
        wait_for("the queue's end", || (target.connections(1)[0]["queues"] == 0).then_some(()));
        let data = target.connect(&ann(), 0, "memory").read(0, 128 << 10);
        assert!(data.chunks(512).all(|sector| sector == [sector[0]; 512]), "{sent}");
    }
}
