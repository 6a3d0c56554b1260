//! A seeded random load, checked against a copy of the volume.

use std::collections::HashMap;
use std::ops::Range;

use zcstore_client::{Connection, Request};

use crate::PATIENCE;

const DEPTH: usize = 24;
const LONGEST: usize = 96 << 10;

/// Runs `count` requests of random sizes, places and kinds inside `area`, which must be unwritten.
pub fn run(connection: &Connection, area: Range<usize>, seed: u64, count: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let unit = connection.geometry().io_alignment;
    let mut idle = connection.lend(DEPTH, LONGEST).unwrap();
    let mut queue = connection.open_queue(DEPTH).unwrap();
    let mut model = vec![0; area.len()];
    let mut in_flight: HashMap<u64, (bool, Range<usize>)> = HashMap::new();
    let (mut issued, mut completions) = (0, Vec::new());

    while issued < count || !in_flight.is_empty() {
        for _ in 0..rng.usize(1..=DEPTH).min(idle.len()).min((count - issued) as usize) {
            let longest = if rng.u8(..8) == 0 { LONGEST } else { 8192 };
            let length = rng.usize(1..=longest / unit) * unit;
            let start = rng.usize(..=(model.len() - length) / unit) * unit;
            let (is_write, range) = (rng.bool(), start..start + length);
            // Requests in flight are unordered, so only reads may overlap.
            let clashes = |(other_is_write, other): &(bool, Range<usize>)| {
                (is_write || *other_is_write) && other.start < range.end && range.start < other.end
            };
            if in_flight.values().any(clashes) {
                continue;
            }
            let mut buffer = idle.pop().unwrap();
            rng.fill(&mut buffer[..length]);
            let offset = (area.start + start) as u64;
            let request = if is_write {
                model[range.clone()].copy_from_slice(&buffer[..length]);
                Request::write(offset, buffer)
            } else {
                Request::read(offset, buffer)
            };
            queue.submit(request.length(length).user_data(issued)).unwrap();
            in_flight.insert(issued, (is_write, range));
            issued += 1;
        }
        assert!(queue.wait(&mut completions, PATIENCE) > 0, "seed {seed}: nothing completes");
        for completion in completions.drain(..) {
            let (_, range) = in_flight.remove(&completion.user_data).expect("completed twice");
            assert_eq!(completion.result, Ok(()), "seed {seed}");
            let buffer = completion.buffer.unwrap();
            assert!(
                buffer[..range.len()] == model[range.clone()],
                "seed {seed}: {range:?} differs"
            );
            idle.push(buffer);
        }
    }
}
