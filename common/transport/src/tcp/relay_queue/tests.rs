use std::fs::File;
use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use zcstore_os::MemoryFile;
use zcstore_protocol::limits::MAX_REGIONS;
use zcstore_protocol::{Bounds, Geometry, RegionOffset, VolumeOffset};

use super::*;

const READ: Tag = Tag { slot: 0, generation: 0 };
const WRITE: Tag = Tag { slot: 1, generation: 0 };

/// With a read and a write of 64 bytes in flight, what comes of a target sending this frame:
/// the error if any, and the region afterwards.
fn outcome(payloads: &[Tag], fetches: &[Tag], replies: &[Tag]) -> (Option<String>, [u8; 192]) {
    let (mut relay, mut target, region) = submitted(WriteMode::Pull);

    let (mut head, mut wire) = (Head::new(Depth::new(2).unwrap()), Vec::new());
    head.payloads.extend(payloads);
    head.fetches.extend(fetches);
    head.add_messages(replies.iter().map(|&tag| Reply::new(tag, Status::OK)));
    head.encode(&mut wire);
    wire.resize(wire.len() + 64 * payloads.len(), 7);
    target.write_all(&wire).unwrap();

    relay.socket.event().wait(Some(Duration::from_secs(60)));
    let error = relay.progress().err().map(|error| error.to_string());
    let mut bytes = [0; 192];
    region.span(0, 192).unwrap().read(&mut bytes);
    (error, bytes)
}

fn submitted(mode: WriteMode) -> (RelayStream, TcpStream, Memory) {
    let (listener, depth) = (TcpListener::bind("127.0.0.1:0").unwrap(), Depth::new(2).unwrap());
    let region = Memory::private(192).unwrap();
    let address = listener.local_addr().unwrap();
    let mut relay = RelayStream::new(depth, Route::new(address, address), mode, None).unwrap();
    relay.set_region(RegionId(0), Some(&FabricRegion::Mapped(region.clone()))).unwrap();
    relay.connect(&Blob(vec![0; 16])).unwrap();
    let (target, _) = listener.accept().unwrap();

    let geometry = Geometry {
        capacity: 64,
        block_size: 64,
        io_alignment: 64,
        buffer_alignment: 64,
        max_transfer: 64,
        max_discard: 64,
        read_only: false,
    };
    let bounds = Bounds::new(geometry, [192]);
    let requests = [(READ, Operation::Read), (WRITE, Operation::Write)].map(|(tag, operation)| {
        let request = Request {
            tag,
            length: 64,
            opcode: operation.into(),
            region: RegionId(0),
            region_offset: RegionOffset(64 * u64::from(tag.slot)),
            volume_offset: VolumeOffset(0),
            ..Request::probe()
        };
        bounds.check(request).unwrap()
    });
    assert_eq!(relay.submit(&requests).unwrap(), 2);
    (relay, target, region)
}

#[test]
fn a_push_that_only_our_own_socket_has_taken_is_no_sign_of_the_target() {
    let (mut relay, _target, _) = submitted(WriteMode::Push);
    relay.flush().unwrap();
    assert!(relay.writer.can_sleep() && !relay.progress().unwrap());
}

#[test]
fn a_read_lands_in_its_buffer_and_nowhere_else() {
    let (error, region) = outcome(&[READ], &[WRITE], &[READ]);
    assert_eq!((error, &region[..64], &region[64..]), (None, &[7; 64][..], &[0; 128][..]));
}

#[test]
fn a_target_gets_at_no_buffer_but_as_its_request_says() {
    let stale = Tag { generation: 1, ..READ };
    let cases = [
        (&[WRITE][..], &[][..], &[][..], "wrong direction"),
        (&[], &[READ], &[], "wrong direction"),
        (&[READ, READ], &[], &[], "twice"),
        (&[], &[WRITE, WRITE], &[], "twice"),
        (&[stale], &[], &[], "not in flight"),
        (&[], &[], &[READ], "before its payload had moved"),
        (&[], &[WRITE], &[WRITE], "before its payload had moved"),
    ];
    for (payloads, fetches, replies, why) in cases {
        let (error, region) = outcome(payloads, fetches, replies);
        assert!(error.as_ref().is_some_and(|error| error.contains(why)), "{error:?}, not {why}");
        assert_eq!(region, [0; 192]);
    }
}

/// A relay that can splice and has these writes of a page each, from the start of `region`.
fn writing(region: Memory, count: u16) -> (RelayStream, TcpStream, Vec<Checked>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, depth) = (listener.local_addr().unwrap(), Depth::new(64).unwrap());
    let route = Route::new(address, address);
    let mut relay = RelayStream::new(depth, route, WriteMode::Auto, Splicer::create()).unwrap();
    let geometry = Geometry {
        capacity: 4096,
        block_size: 4096,
        io_alignment: 4096,
        buffer_alignment: 4096,
        max_transfer: 4096,
        max_discard: 4096,
        read_only: false,
    };
    let bounds = Bounds::new(geometry, [region.bytes() as u64]);
    relay.set_region(RegionId(0), Some(&FabricRegion::Mapped(region))).unwrap();
    relay.connect(&Blob(vec![0; 16])).unwrap();
    let write = |slot| Request {
        tag: Tag { slot, generation: 0 },
        length: 4096,
        opcode: Operation::Write.into(),
        region: RegionId(0),
        region_offset: RegionOffset(4096 * u64::from(slot)),
        ..Request::probe()
    };
    let writes = (0..count).map(|slot| bounds.check(write(slot)).unwrap()).collect();
    (relay, listener.accept().unwrap().0, writes)
}

/// A borrowed page for each of `count` writes, full of its own number, and their file.
fn borrowed_pages(count: u8) -> (Memory, File) {
    let file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
    (&file).write_all(&Vec::from_iter((0..count).flat_map(|page| [page; 4096]))).unwrap();
    let bytes = u64::from(count) * 4096;
    let lent = MemoryFile::borrow(file.try_clone().unwrap().into(), 0, bytes).unwrap();
    (Memory::shared(&lent).unwrap(), file)
}

#[test]
fn a_full_queue_goes_out_in_two_frames_and_a_shallow_one_in_one() {
    for (count, in_first) in [(32, 16), (48, 24), (8, 8)] {
        let (mut relay, _target, writes) = writing(Memory::private(64 << 12).unwrap(), count);
        assert_eq!(relay.submit(&writes).unwrap(), in_first);
    }
}

#[test]
#[ignore = "needs vmsplice, which some containers forbid; .ci/run runs it"]
fn borrowed_pages_are_spliced_only_as_copies() {
    let (region, _file) = borrowed_pages(8);
    let (mut relay, mut target, writes) = writing(region.clone(), 8);
    assert_eq!(relay.submit(&writes).unwrap(), 8);
    relay.flush().unwrap();
    assert!(relay.writer.can_sleep() && !relay.writer.is_blocked());

    // The owner reuses its pages. A change to our copy shows that the socket refers to that.
    region.span(0, 8 << 12).unwrap().clear();
    relay.regions.get(MAX_REGIONS).unwrap().span(0, 1).unwrap().write(&[99]);
    relay.socket.hang_up();
    let mut stream = Vec::new();
    target.read_to_end(&mut stream).unwrap();
    let mut expected = Vec::from_iter((0..8).flat_map(|page| [page; 4096]));
    expected[0] = 99;
    assert!(stream.ends_with(&expected));
}

#[test]
fn a_borrowed_page_that_has_vanished_is_not_sent_as_zeros() {
    let (region, file) = borrowed_pages(8);
    let (mut relay, _target, writes) = writing(region, 8);
    file.set_len(0).unwrap();
    assert_eq!(relay.submit(&writes).unwrap(), 8);
    assert!(matches!(relay.flush(), Err(Error::MemoryFault)));
}

#[test]
fn short_frames_that_have_piled_up_are_taken_together() {
    let (mut relay, mut target, writes) = writing(Memory::private(12 << 12).unwrap(), 12);
    let mut wire = Vec::new();
    for write in &writes {
        assert_eq!(relay.submit(&[*write]).unwrap(), 1);
        relay.flush().unwrap();
        let (mut head, mut frame) = (Head::new(Depth::new(64).unwrap()), Vec::new());
        head.messages.push(Reply::new(write.tag, Status::OK));
        head.encode(&mut frame);
        wire.extend(frame);
    }
    target.write_all(&wire).unwrap();
    relay.socket.event().wait(Some(Duration::from_secs(60)));
    let mut replies = [Reply::new(Tag::PROBE, Status::OK); 12];
    for expected in [WORTH_A_FRAME, 12 - WORTH_A_FRAME] {
        assert!(relay.progress().unwrap());
        assert_eq!(relay.receive(&mut replies).unwrap(), expected);
    }
}
