//! Frame heads and the stream reader of the `tcp` fabric, against a reading of the whole stream by
//! the table in `docs/protocol.md`.

#![no_main]

use zcstore_fuzz::pieces;
use zcstore_protocol::{Depth, Reply, Request};
use zcstore_transport::tcp::fuzzing::{Reading, payload_bytes, read_replies, read_requests};
use zerocopy::FromBytes;

const MIN_HEAD_BYTES: usize = 256;
const COUNTS_BYTES: usize = 8;
const TAG_BYTES: usize = 4;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&[depth, cuts @ ..], stream)) = bytes.split_first_chunk::<5>() else { return };
    let depth = Depth::new(usize::from(depth) + 1).unwrap();
    let expected = |message_bytes| model(stream, depth, message_bytes);
    assert_eq!(read_requests(depth, pieces(stream, cuts)), expected(size_of::<Request>()));
    assert_eq!(read_replies(depth, pieces(stream, cuts)), expected(size_of::<Reply>()));
});

fn model(mut stream: &[u8], depth: Depth, message_bytes: usize) -> Reading {
    let mut reading = Reading::default();
    while stream.len() >= MIN_HEAD_BYTES {
        let counts = <[u16; 3]>::read_from_prefix(stream).unwrap().0.map(usize::from);
        if counts.iter().any(|&count| count > depth.credits()) {
            reading.was_refused = true;
            break;
        }
        let [messages, payloads, fetches] = counts;
        let tags = COUNTS_BYTES + messages * message_bytes;
        let used = tags + (payloads + fetches) * TAG_BYTES;
        let Some(head) = stream.split_off(..used.max(MIN_HEAD_BYTES)) else { break };
        let payload_tags = head[tags..].chunks(TAG_BYTES).take(payloads);
        let bytes = payload_tags.flat_map(FromBytes::read_from_bytes).map(payload_bytes).sum();
        let Some(payload) = stream.split_off(..bytes) else { break };
        reading.frames.push((counts, [&head[COUNTS_BYTES..used], payload].concat()));
    }
    reading
}
