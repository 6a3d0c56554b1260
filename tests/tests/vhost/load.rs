//! Reads and writes that are checked against a model, with many in flight.

use std::collections::HashMap;

use zcstore_harness::wait_for;

use crate::vm::{DATA, OK, READ, Vm, WRITE};

/// Each stripe of the volume has one request at a time, and a buffer of its own.
const STRIPES: usize = 32;
const STRIPE_BYTES: usize = 16 << 10;

pub struct Load {
    model: Vec<u8>,
    rng: fastrand::Rng,
    idle: Vec<usize>,
    in_flight: HashMap<u16, (usize, u32, std::ops::Range<usize>)>,
}

impl Load {
    /// For a volume of zeros.
    pub fn new(seed: u64) -> Self {
        Self {
            model: vec![0; STRIPES * STRIPE_BYTES],
            rng: fastrand::Rng::with_seed(seed),
            idle: (0..STRIPES).collect(),
            in_flight: HashMap::new(),
        }
    }

    /// Gives every idle stripe a request. Half of those are of whole 4 KiB blocks.
    pub fn fill(&mut self, vm: &mut Vm) {
        for stripe in self.idle.drain(..) {
            let (kind, unit) =
                ([READ, WRITE][self.rng.usize(..2)], [512, 4096][self.rng.usize(..2)]);
            let first = self.rng.usize(..STRIPE_BYTES / unit);
            let [start, end] = [first, self.rng.usize(first + 1..=STRIPE_BYTES / unit)]
                .map(|it| stripe * STRIPE_BYTES + it * unit);
            if kind == WRITE {
                self.rng.fill(&mut self.model[start..end]);
            }
            let data =
                if kind == WRITE { self.model[start..end].into() } else { vec![0xEE; end - start] };
            vm.ram.write(DATA + start as u64, &data);
            let buffers = Vec::from_iter(
                (start..end).step_by(unit).map(|it| (DATA + it as u64, unit as u32)),
            );
            self.in_flight
                .insert(vm.queue.submit(kind, start as u64, &buffers), (stripe, kind, start..end));
        }
        vm.queue.publish();
    }

    /// Goes on until `count` more requests have been answered, and leaves every stripe busy.
    #[track_caller]
    pub fn run(&mut self, vm: &mut Vm, count: usize) {
        for _ in 0..count {
            self.fill(vm);
            self.check_next(vm);
        }
        self.fill(vm);
    }

    /// Waits for all that is in flight, and compares the whole volume.
    #[track_caller]
    pub fn finish(mut self, vm: &mut Vm) {
        while !self.in_flight.is_empty() {
            self.check_next(vm);
        }
        assert!(vm.read(0, self.model.len()) == self.model);
    }

    #[track_caller]
    fn check_next(&mut self, vm: &mut Vm) {
        let used = wait_for("an answer", || vm.queue.reap());
        let (stripe, kind, range) = self.in_flight.remove(&used.head).unwrap();
        let written = if kind == READ { range.len() } else { 0 } + 1;
        assert_eq!((u32::from(used.status), used.length as usize), (OK, written));
        assert!(vm.ram.read(DATA + range.start as u64, range.len()) == self.model[range]);
        self.idle.push(stripe);
    }
}
