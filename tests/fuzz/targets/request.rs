//! The request check on any geometry that a peer could get accepted, against wider arithmetic.

#![no_main]

use zcstore_protocol::limits::{MAX_REGION_BYTES, MAX_TRANSFER, next_region};
use zcstore_protocol::{Bounds, Geometry, Request, Status};
use zerocopy::FromBytes;

type Input = ([u8; 32], u64, [u32; 5], bool, [u64; 2]);

libfuzzer_sys::fuzz_target!(|input: Input| {
    let (request, capacity, shape, read_only, regions) = input;
    let request = Request::read_from_bytes(&request).unwrap();
    let [block_size, io_alignment, buffer_alignment, max_transfer, max_discard] = shape;
    let geometry = Geometry {
        capacity,
        block_size,
        io_alignment,
        buffer_alignment,
        max_transfer,
        max_discard,
        read_only,
    };
    if !geometry.is_sound() {
        return;
    }
    let mut bounds = Bounds::new(geometry, []);
    let lend = |&bytes: &u64| {
        let id = next_region(&bounds.region_bytes, bytes);
        id.map(|id| bounds.region_bytes.set(id.index(), Some(bytes))).is_ok()
    };
    let regions: Vec<_> = regions.into_iter().filter(lend).collect();
    assert!(regions.iter().all(|bytes| (1..=MAX_REGION_BYTES).contains(bytes)));

    let Request { length, volume_offset, region_offset, .. } = request;
    let fits = |offset: u64, size: u64| u128::from(offset) + u128::from(length) <= size.into();
    let is_in_volume = |longest| {
        (1..=longest).contains(&length)
            && length.is_multiple_of(io_alignment)
            && volume_offset.0.is_multiple_of(io_alignment.into())
            && fits(volume_offset.0, capacity)
    };
    let is_in_region = region_offset.0.is_multiple_of(buffer_alignment.into())
        && regions.get(request.region.index()).is_some_and(|&size| fits(region_offset.0, size));
    let is_sound = request.flags < if request.opcode.0 <= 2 { 8 } else { 4 }
        && match (request.opcode.0, read_only) {
            (1, _) | (2, false) => is_in_volume(max_transfer.min(MAX_TRANSFER)) && is_in_region,
            (3, _) => length == 0,
            (4 | 5, false) => is_in_volume(max_discard),
            _ => false,
        };
    match bounds.check(request) {
        Ok(checked) => assert!(is_sound && *checked == request),
        Err(refusal) => assert!(!is_sound && refusal.status() != Status::OK),
    }
});
