//! The preamble and the deframer: how a stream is cut into pieces must not change what it says.

#![no_main]

use zcstore_fuzz::pieces;
use zcstore_protocol::control::{CodecError, Deframer, Preamble, frame};
use zcstore_protocol::limits::MAX_FRAME_BYTES;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    preamble(bytes);
    if let Some((&cuts, stream)) = bytes.split_first_chunk() {
        messages(stream, cuts);
    }
});

fn preamble(stream: &[u8]) {
    let whole = Preamble::decode(stream);
    if let Ok(preamble) = &whole {
        assert_eq!(preamble.is_some(), stream.len() >= Preamble::BYTES);
    }
    if let Ok(Some(preamble)) = &whole {
        // The magic number, the version, the purpose and the authentication mode.
        assert_eq!(preamble.encode()[..12], stream[..12]);
        assert_eq!(Preamble::decode(&preamble.encode()), whole);
    }
    for length in 0..stream.len().min(Preamble::BYTES + 1) {
        let early = Preamble::decode(&stream[..length]);
        assert!(early == Ok(None) || early == whole);
    }
}

fn messages(stream: &[u8], cuts: [u8; 4]) {
    let (mut deframer, mut framed_again) = (Deframer::default(), Vec::new());
    let outcome = pieces(stream, cuts).try_for_each(|piece| {
        deframer.push(piece);
        while let Some(message) = deframer.pop()? {
            frame(&message, &mut framed_again).unwrap();
        }
        Ok(())
    });
    let rest = stream.strip_prefix(&*framed_again).expect("the messages are the stream's");
    match rest.split_first_chunk().map(|(it, rest)| (u32::from_le_bytes(*it) as usize, rest)) {
        Some((length, _)) if length > MAX_FRAME_BYTES => {
            assert_eq!(outcome, Err(CodecError::TooLong(length)));
        }
        Some((length, rest)) => assert!(outcome.is_ok() && rest.len() < length),
        None => assert!(outcome.is_ok()),
    }
}
