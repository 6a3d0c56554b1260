//! The NBD export: a negotiation, and a request's header, check and cutting into segments.

#![no_main]

use std::io::{self, Read, Write};

use zcstore::fuzzing::{
    Command, Device, Extensions, Header, LARGE_BYTES, MAX_PAYLOAD, cut, negotiate, outcome,
};
use zcstore_client::Geometry;

const GREETING_BYTES: usize = 18;
const OPTION_REPLY_MAGIC: [u8; 8] = 0x0003_E889_0455_65A9_u64.to_be_bytes();
const REQUEST_MAGIC: [u8; 4] = 0x2560_9513_u32.to_be_bytes();

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&[shape, size, piece], stream)) = bytes.split_first_chunk() else { return };
    let mut geometry = Geometry::default();
    geometry.io_alignment = 64 << (shape % 11);
    geometry.block_size = geometry.io_alignment;
    geometry.capacity = (u64::MAX >> (size % 48)) & !0xFFFF;
    (geometry.max_transfer, geometry.max_discard) = (1 << 20, 16 << 20);
    geometry.read_only = shape >= 0xF0;

    zcstore::fuzzing::reaches_disconnect(stream);
    check_negotiation(stream, usize::from(piece) + 1, geometry);
    if let Some(&raw) = stream.first_chunk() {
        let header = Header::decode(
            raw,
            Extensions { structured_replies: piece & 1 > 0, allocation: piece & 3 == 3 },
        );
        assert_eq!(header.is_ok(), raw.starts_with(&REQUEST_MAGIC));
        if let Ok(header) = header {
            check_request(header, &raw[8..16], geometry);
        }
    }
});

/// A client whose bytes come at most `piece` at a time.
struct Peer<'a> {
    unread: &'a [u8],
    piece: usize,
    heard: Vec<u8>,
}

impl Read for Peer<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&mut self.unread).take(self.piece as u64).read(buffer)
    }
}

impl Write for Peer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.heard.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn check_negotiation(stream: &[u8], piece: usize, geometry: Geometry) {
    let run = |unread: &[u8], piece| {
        let mut peer = Peer { unread, piece, heard: Vec::new() };
        let outcome = negotiate(&mut peer, &Device::new("disk".into(), geometry, 1)).ok();
        (outcome, unread.len() - peer.unread.len(), peer.heard)
    };
    let whole @ (outcome, taken, _) = &run(stream, usize::MAX);
    assert_eq!(&run(stream, piece), whole);

    let mut heard = &whole.2[GREETING_BYTES..];
    while heard.starts_with(&OPTION_REPLY_MAGIC) {
        heard = &heard[20 + word(&heard[16..])..];
    }
    // Only the answer to `EXPORT_NAME` is no option reply.
    assert!(heard.is_empty() || (outcome.flatten().is_some() && [10, 134].contains(&heard.len())));

    if outcome.flatten().is_some() {
        // It has taken the flags and whole options, and nothing of the first request.
        let mut options = &stream[4..*taken];
        while !options.is_empty() {
            options = &options[16 + word(&options[12..])..];
        }
    }
}

fn word(bytes: &[u8]) -> usize {
    u32::from_be_bytes(*bytes.first_chunk().unwrap()) as usize
}

fn check_request(header: Header, cookie: &[u8], geometry: Geometry) {
    let verdict = header.check(geometry.capacity, geometry.read_only, 1);
    assert_eq!(&outcome(&header, verdict.err())[8..16], cookie);
    if verdict.is_err()
        || matches!(header.command, Command::Flush | Command::Disconnect | Command::BlockStatus)
    {
        return;
    }
    assert!(u128::from(header.offset) + u128::from(header.length) <= geometry.capacity.into());
    assert!(header.command == Command::Read || !geometry.read_only);
    assert!(header.payload_bytes() <= MAX_PAYLOAD as usize);

    let unit = geometry.io_alignment as u64;
    let (mut next, end) = (header.offset, header.offset + u64::from(header.length));
    for (sent, wanted) in cut(header, geometry) {
        assert!(sent.end <= geometry.capacity && wanted.end <= sent.end);
        assert!(wanted.start == next && !wanted.is_empty());
        next = wanted.end;
        let fits = sent.end - sent.start <= LARGE_BYTES as u64;
        let is_aligned = sent.start.is_multiple_of(unit);
        assert!(match header.command {
            Command::Read => fits && is_aligned && sent.end.is_multiple_of(unit),
            Command::Write => {
                fits && wanted == sent
                    && (is_aligned || sent.end <= sent.start.next_multiple_of(unit))
            }
            _ => wanted == sent,
        });
    }
    assert_eq!(next, end);
}
