//! Bad input that several programs must refuse, each with a part of the reason to be given.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixStream};

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use zcstore_harness::Wire;
use zcstore_protocol::control::{Preamble, Purpose, encode};
use zcstore_protocol::limits::MAX_CONTROL_BYTES;
use zcstore_protocol::{
    Operation, RegionId, RegionOffset, Reply, Request, Status, Tag, VolumeOffset,
};
use zerocopy::transmute;

use crate::mock::{BLOCK, CREDITS, Frame, Lent, Queue, READ, Rings, depth, greetings};
use crate::rig::CAPACITY;

/// Counts that cannot be on a ring of which `taken` messages have been consumed.
pub fn ring_counts(taken: u64) -> [u64; 4] {
    [taken + CREDITS as u64 + 1, taken - 1, 1 << 63, u64::MAX]
}

pub fn preambles(purpose: Purpose) -> [(Vec<u8>, &'static str); 4] {
    let with = |offset: usize, byte| {
        let mut preamble = greetings::preamble(purpose);
        preamble[offset] = byte;
        preamble.into()
    };
    [
        (vec![b'?'; Preamble::BYTES], "does not speak zcstore's protocol"),
        (with(8, 99), "speaks protocol version 99"),
        (with(10, 99), "malformed"),
        (with(11, 99), "authentication mode 99"),
    ]
}

fn memfd(bytes: usize, seals: SealFlags) -> OwnedFd {
    let file = File::from(memfd_create("unsound", MemfdFlags::ALLOW_SEALING).unwrap());
    file.set_len(bytes as u64).unwrap();
    fcntl_add_seals(&file, seals).unwrap();
    file.into()
}

/// What cannot be mapped for `bytes`.
fn memories(bytes: usize) -> [(OwnedFd, &'static str); 6] {
    [
        (memfd(bytes, SealFlags::empty()), "sealed against shrinking"),
        (memfd(bytes, SealFlags::GROW), "sealed against shrinking"),
        (memfd(bytes - 1, SealFlags::SHRINK), "bytes as one of"),
        (memfd(bytes, SealFlags::SHRINK | SealFlags::WRITE), "cannot be written"),
        (tempfile::tempfile().unwrap().into(), "not a memfd"),
        (std::io::pipe().unwrap().0.into(), "not a memfd"),
    ]
}

/// Descriptors for a `Lend` of [`Lent::BYTES`].
pub fn regions() -> Vec<(Vec<OwnedFd>, &'static str)> {
    let sound = || Lent::new().file.as_fd().try_clone_to_owned().unwrap();
    let mut cases = vec![
        (vec![], "passed 0 descriptors"),
        (vec![sound(), sound()], "passed 2 descriptors"),
        (vec![memfd(Lent::BYTES, SealFlags::SHRINK)], "allocated only 0"),
    ];
    cases.extend(memories(Lent::BYTES).map(|(memory, why)| (vec![memory], why)));
    cases
}

/// Descriptors for an `OpenQueue`.
pub fn queues() -> Vec<(Vec<OwnedFd>, &'static str)> {
    let bytes = Rings::bytes(depth());
    let rings = || memfd(bytes, SealFlags::SHRINK);
    let doorbell = || OwnedFd::from(UnixStream::pair().unwrap().0);
    let doorbells = [
        rings(),
        eventfd(0, EventfdFlags::CLOEXEC).unwrap(),
        std::io::pipe().unwrap().1.into(),
        UnixDatagram::pair().unwrap().0.into(),
    ];
    let mut cases = vec![(vec![], "passed 0 descriptors"), (vec![rings()], "passed 1 descriptors")];
    cases.extend(memories(bytes).map(|(memory, why)| (vec![memory, doorbell()], why)));
    cases.extend(doorbells.map(|doorbell| (vec![rings(), doorbell], "no Unix socket")));
    cases
}

/// Reads and writes that end just outside, or whose end wraps around to the inside.
pub fn requests_that_reach_outside() -> impl Iterator<Item = Request> {
    let in_region = |offset| Request { region_offset: RegionOffset(offset), ..READ };
    let in_volume = |offset| Request { volume_offset: VolumeOffset(offset), ..READ };
    let reads = [
        in_region((Lent::BYTES - BLOCK + 64) as u64),
        in_region(1 << 32),
        in_region(!63),
        in_volume(CAPACITY - BLOCK as u64 + 64),
        in_volume(1 << 32),
        in_volume(!63),
        Request { length: !63, ..in_region(64) },
        Request { region: RegionId(1), ..READ },
        Request { region: RegionId(u16::MAX), ..READ },
    ];
    reads.into_iter().flat_map(|read| [read, Request { opcode: Operation::Write.into(), ..read }])
}

/// Asserts that garbage and requests that reach outside are refused, and that the queue goes on.
pub fn assert_refuses_requests(queue: &mut Queue<Request, Reply>, region: &Lent) {
    for request in requests_that_reach_outside() {
        assert_eq!(queue.status_of(request), Status::OUT_OF_RANGE, "{request:?}");
    }
    let mut rng = fastrand::Rng::with_seed(7420);
    for _ in 0..100 {
        let garbage: Request = transmute!([(); 4].map(|()| rng.u64(..)));
        assert_ne!(queue.status_of(garbage), Status::OK, "{garbage:?}");
    }
    assert!(region.is_untouched_from(0));
    assert_eq!(queue.status_of(READ), Status::OK);
    assert!(region.is_untouched_from(BLOCK));
}

/// Tags that a queue whose first request is in flight must not find in a reply.
pub const TAGS: [Tag; 5] = [
    Tag { slot: 0, generation: 1 },
    Tag { slot: 1, generation: 0 },
    Tag { slot: CREDITS as u16, generation: 0 },
    Tag { slot: u16::MAX, generation: 1 },
    Tag { slot: u16::MAX, generation: 0 },
];

/// What a target must not send on a link that it has welcomed, and why not.
pub fn link_messages(wire: Wire) -> [(Vec<u8>, &'static str); 4] {
    [
        (vec![], "malformed"),
        (vec![0xFF; 100], "malformed"),
        (vec![0; MAX_CONTROL_BYTES + 1], "the limit is 4080"),
        (encode(&greetings::welcome(wire)).unwrap(), "out of turn"),
    ]
}

/// What a target must not send on `tcp` while this read and this write are in flight, and why not.
pub fn reply_frames(read: Tag, write: Tag) -> [(Vec<u8>, &'static str); 6] {
    let tags = |payloads, fetches| Frame::<Reply> { messages: &[], payloads, fetches }.bytes();
    let (of_read, of_write) = ([read], [write]);
    [
        (vec![0xFF; 256], "more entries than it has credits for"),
        (tags(&[], &[Tag::PROBE; CREDITS + 1]), "more entries than it has credits for"),
        (tags(&[Tag { slot: 2, generation: 0 }], &[]), "not in flight"),
        (tags(&of_write, &[]), "wrong direction"),
        (tags(&[], &of_read), "wrong direction"),
        (Frame::of(&[Reply::new(read, Status::OK)]).bytes(), "before its payload had moved"),
    ]
}
