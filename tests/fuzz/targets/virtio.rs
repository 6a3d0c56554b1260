//! The vhost export's parser, on a guest that may change any byte between any two of its reads.

#![no_main]

use std::cell::RefCell;

use zcstore::vhost_fuzzing::{
    Chain, Command, GuestAddress, GuestRange, Head, MAX_QUEUE_SIZE, ReadGuest, take_command,
    take_status,
};

const HEADER_BYTES: u64 = 16;
const RANGE_BYTES: u64 = 16;

/// Memory in which each read finds the input's next bytes, round and round. Addresses that end in
/// 0xFF are outside it.
struct Shifting<'a> {
    bytes: RefCell<std::iter::Cycle<std::slice::Iter<'a, u8>>>,
    reads: RefCell<Vec<GuestRange>>,
}

impl ReadGuest for Shifting<'_> {
    fn read(&self, address: GuestAddress, data: &mut [u8]) -> Option<()> {
        self.reads.borrow_mut().push(GuestRange { address, length: data.len() as u32 });
        data.fill_with(|| self.bytes.borrow_mut().next().copied().unwrap_or(0));
        (address.0 as u8 != 0xFF).then_some(())
    }
}

fn total(ranges: &[GuestRange]) -> u64 {
    ranges.iter().map(|it| u64::from(it.length)).sum()
}

/// The ranges less their first `skip` bytes, worked out in another way than the parser's.
fn without_front(ranges: &[GuestRange], skip: u64) -> Vec<GuestRange> {
    let part = |index: usize| {
        let GuestRange { address, length } = ranges[index];
        let cut = skip.saturating_sub(total(&ranges[..index])).min(length.into());
        GuestRange { address: GuestAddress(address.0 + cut), length: length - cut as u32 }
    };
    (0..ranges.len()).map(part).filter(|it| it.length > 0).collect()
}

libfuzzer_sys::fuzz_target!(|input: (u16, u16, &[u8])| {
    let (head, size, bytes) = input;
    let memory = Shifting { bytes: bytes.iter().cycle().into(), reads: RefCell::default() };
    let table = |index| {
        let mut descriptor = [0; 16];
        memory.read(GuestAddress(0), &mut descriptor).filter(|()| index < size).map(|()| descriptor)
    };
    let mut chain = Chain::default();
    let followed = chain.follow(Head(head), table, &memory);
    assert!(memory.reads.take().len() <= usize::from(MAX_QUEUE_SIZE) + 1);
    if followed.is_err() {
        return;
    }
    let (readable, writable) = (chain.readable.clone(), chain.writable.clone());
    let end = |it: &GuestRange| it.address.0.checked_add(it.length.into()).unwrap();
    assert!(readable.iter().chain(&writable).all(|it| end(it) > it.address.0));

    let status = take_status(&mut chain).ok();
    assert_eq!(status, writable.last().map(|it| GuestAddress(end(it) - 1)));
    let (Some(_), Ok(command)) = (status, take_command(&mut chain, &memory)) else { return };
    assert_eq!(total(&chain.writable) + 1, total(&writable));

    // The header and a range are read once, from the front, and only the rest is data.
    let (reads, taken) = (memory.reads.take(), total(&readable) - total(&chain.readable));
    assert_eq!((total(&reads), &chain.readable), (taken, &without_front(&readable, taken)));
    assert!(
        reads.iter().zip(0..).all(|(read, index)| read.address
            == without_front(&readable, total(&reads[..index]))[0].address)
    );
    let (offset, length, expected) = match command {
        Command::Read { offset, length } => {
            assert!(chain.readable.is_empty() && total(&chain.writable) == u64::from(length));
            (offset, length.into(), HEADER_BYTES)
        }
        Command::Write { offset } => {
            assert!(chain.writable.is_empty());
            (offset, total(&chain.readable), HEADER_BYTES)
        }
        Command::Discard { offset, length } | Command::WriteZeroes { offset, length, .. } => {
            (offset, length as u64, HEADER_BYTES + RANGE_BYTES)
        }
        Command::Flush | Command::GetSerial => (0, 0, HEADER_BYTES),
    };
    assert!(
        taken == expected && offset % 512 == 0 && length % 512 == 0 && length < u32::MAX.into()
    );
});
