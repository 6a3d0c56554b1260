//! Random loads on several queues, with reordering, cancelling and reconnects.
//!
//! A byte that two unordered changes share may end up as either's, and is not checked. Every other
//! byte must hold what was written last, although requests often share its block.

use std::collections::BTreeMap;
use std::ops::Range;

use zcstore_protocol::{Operation, Status};

use super::rig::{CAPACITY, Rig};

const QUEUES: usize = 3;

struct Running {
    queue: usize,
    operation: Operation,
    range: Range<usize>,
    /// Later requests on its queue are ordered after it.
    precedes: bool,
    /// What a read must find. `None` where a cancelled write may or may not have landed.
    expected: Vec<Option<u8>>,
}

struct Load {
    rig: Rig,
    rng: fastrand::Rng,
    model: Vec<Option<u8>>,
    running: BTreeMap<u8, Running>,
    last_id: u8,
}

impl Load {
    fn submit(&mut self, queue: usize) {
        use Operation::{Read, Write, WriteZeroes};
        let rng = &mut self.rng;
        let (step, longest) = [(1, 3), (1, 3), (1, 50), (8, 1), (8, 5)][rng.usize(..5)];
        let length = step * rng.usize(1..=longest);
        let start = step * rng.usize(..=(CAPACITY - length) / step);
        let range = start..start + length;
        let (operation, id) =
            ([Read, Write, Write, WriteZeroes][rng.usize(..4)], self.last_id.wrapping_add(1));
        let shared = |it: &Running| it.range.start.max(range.start)..it.range.end.min(range.end);
        let is_unordered =
            |it: &&Running| !(shared(it).is_empty() || (it.precedes && it.queue == queue));
        let unordered = Vec::from_iter(self.running.values().filter(is_unordered));
        let may_race = unordered.len() < 2
            && unordered.iter().all(|it| it.operation != Read && operation != Read);
        if !may_race || self.running.contains_key(&id) {
            return;
        }
        self.last_id = id;
        if operation != Read {
            self.model[range.clone()].fill(Some(if operation == Write { id } else { 0 }));
        }
        unordered.into_iter().for_each(|it| self.model[shared(it)].fill(None));
        self.rig.submit(queue, operation, range.clone(), id);
        let expected = self.model[range.clone()].into();
        self.running.insert(id, Running { queue, operation, range, precedes: false, expected });
    }

    fn depart(&mut self, is_cancelled: bool) {
        let changes =
            self.running.iter_mut().filter(|(_, it)| it.operation.modifies() && !it.precedes);
        let Some((&id, request)) = self.rng.choice(Vec::from_iter(changes)) else { return };
        request.precedes = true;
        if is_cancelled {
            self.model[request.range.clone()].fill(None);
            self.rig.cancel(request.queue, id);
        } else {
            self.rig.queues[request.queue].0.order_before_later(|it| it == u64::from(id));
        }
    }

    fn step(&mut self, is_draining: bool) {
        let queue = self.rng.usize(..QUEUES);
        let sent = self.rng.choice(0..self.rig.queues[queue].1.sent.len());
        match (self.rng.u8(..100), sent) {
            (0..30, _) => drop(self.rig.dispatch(queue)),
            (30..45, Some(index)) => self.rig.land(queue, index),
            (45..70, Some(index)) => self.rig.answer(queue, index, Status::OK),
            _ if is_draining => {}
            (70..95, _) => self.submit(queue),
            (95..99, _) => self.depart(self.last_id.is_multiple_of(2)),
            (99, _) => self.rig.reconnect(2 << self.rng.u32(..4)),
            _ => {}
        }
        for request in self.rig.finished(queue) {
            let running = self.running.remove(&(request.user_data as u8)).expect("finished twice");
            assert!(request.error.is_none() || running.precedes);
            if running.operation == Operation::Read {
                assert_matches(&request.buffer.unwrap(), &running.expected);
            }
        }
    }
}

#[track_caller]
fn assert_matches(found: &[u8], expected: &[Option<u8>]) {
    let agree = found.iter().zip(expected).all(|(&is, should)| should.is_none_or(|it| it == is));
    assert!(agree, "found {found:?}, not {expected:?}");
}

#[test]
fn no_byte_is_replaced_by_an_older_one_and_every_request_finishes() {
    for seed in 0..400 {
        println!("seed {seed}");
        let (rig, rng) = (Rig::new(QUEUES), fastrand::Rng::with_seed(seed));
        let model = vec![Some(0); CAPACITY];
        let mut load = Load { rig, rng, model, running: BTreeMap::new(), last_id: 0 };
        for _ in 0..5 {
            (0..500).for_each(|_| load.step(false));
            let is_drained = (0..20_000).any(|_| {
                load.step(true);
                load.running.is_empty()
            });
            assert!(is_drained, "requests wait for each other");
            assert_matches(&load.rig.volume, &load.model);
        }
    }
}
