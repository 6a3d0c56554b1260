//! The records of an encrypted `tcp` stream. Whatever is done to a stream, its reader must hand out
//! exactly the records before the first difference.

#![no_main]

use zcstore_fuzz::pieces;
use zcstore_protocol::control::Role;
use zcstore_transport::tcp::fuzzing::{Opener, Sealer, open_all, seal_all};

const SECRET: [u8; 32] = [7; 32];
/// The most that a record holds.
const LONGEST: usize = 139_264;
/// A record's length and tag.
const OVERHEAD_BYTES: usize = 20;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&[a, b, c, d, cuts @ ..], edits)) = bytes.split_first_chunk::<8>() else { return };
    let content = Vec::from_iter((0..4 * LONGEST as u32).map(|index: u32| (index % 251) as u8));
    let mut rest = &content[..];
    let contents = [a, b, c, d].map(|root| {
        rest.split_off(..1 + usize::from(root).pow(3) * (LONGEST - 1) / 255usize.pow(3)).unwrap()
    });
    let records = seal_all(&mut Sealer::new(&SECRET, Role::Relay), &contents);

    let mut stream = records.concat();
    for &[kind, value, low, high] in edits.as_chunks().0.iter().take(16) {
        let start = usize::from(u16::from_le_bytes([low, high])) * stream.len() / 0xffff;
        let part = start..stream.len().min(start + usize::from(value));
        match kind % 5 {
            0 => stream[part].iter_mut().take(1).for_each(|byte| *byte ^= kind),
            1 => drop(stream.drain(part)),
            2 => stream[part].reverse(),
            3 => drop(stream.splice(start..start, records[usize::from(value) % 4].clone())),
            _ => drop(stream.splice(start..start, edits.iter().copied())),
        }
    }

    let mut rest = &stream[..];
    let intact = records.iter().take_while(|record| rest.split_off(..record.len()) == Some(record));
    let expected: usize = intact.map(|record| record.len() - OVERHEAD_BYTES).sum();
    for pieces in [Vec::from_iter(pieces(&stream, cuts)), vec![&stream]] {
        let (opened, was_refused) =
            open_all(&mut Opener::new(&SECRET, Role::Relay), pieces.into_iter());
        assert!(opened == content[..expected]);
        assert!(!was_refused || !records.concat().starts_with(&stream));
    }
});
