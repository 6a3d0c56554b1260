//! A pipelined load on an export, checked against a copy of the volume.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use zcstore_harness::{noise, wait_for};

use crate::nbd_client::{Client, FLUSH, FUA, READ, Request, WRITE, WRITE_ZEROES};
use crate::rig::CAPACITY;

/// A batch has one request in each area, since requests in flight are unordered.
const AREAS: usize = 16;
const AREA_BYTES: usize = CAPACITY / AREAS;

#[derive(Default)]
struct Progress {
    batches: AtomicU64,
    should_stop: AtomicBool,
}

/// It runs on an unwritten volume until it is finished.
pub struct Load {
    progress: Arc<Progress>,
    thread: JoinHandle<Vec<u8>>,
}

impl Load {
    pub fn start(client: Client) -> Self {
        let progress = Arc::new(Progress::default());
        let shared = progress.clone();
        let thread = thread::spawn(move || {
            let (mut copy, mut rng) = (vec![0; CAPACITY], fastrand::Rng::with_seed(1));
            while !shared.should_stop.load(Relaxed) {
                run_batch(&client, &mut copy, &mut rng);
                shared.batches.fetch_add(1, Relaxed);
            }
            copy
        });
        Self { progress, thread }
    }

    /// Waits for a few more batches.
    #[track_caller]
    pub fn advance(&self) {
        let goal = self.progress.batches.load(Relaxed) + 4;
        wait_for("the load to go on", || {
            assert!(!self.thread.is_finished(), "the load has failed");
            (self.progress.batches.load(Relaxed) >= goal).then_some(())
        });
    }

    /// Stops it, and returns what the volume must hold.
    pub fn finish(self) -> Vec<u8> {
        self.progress.should_stop.store(true, Relaxed);
        self.thread.join().unwrap()
    }
}

fn invent(area: usize, rng: &mut fastrand::Rng) -> Request {
    let (unit, most) = [(4096, 4), (4096, 32), (1, 100_000)][rng.usize(..3)];
    let length = unit * rng.usize(1..=most);
    let offset = area * AREA_BYTES + rng.usize(..=AREA_BYTES - length) / unit * unit;
    match rng.u8(..40) {
        0 => Request::new(FLUSH, 0, 0),
        1 => Request::write(offset, &noise(rng.u64(..), length)).with(FUA),
        2..5 => Request::new(WRITE_ZEROES, offset, length),
        5..22 => Request::write(offset, &noise(rng.u64(..), length)),
        _ => Request::new(READ, offset, length),
    }
}

fn run_batch(client: &Client, copy: &mut [u8], rng: &mut fastrand::Rng) {
    let batch = Vec::from_iter((0..AREAS).map(|area| invent(area, rng)));
    for (request, outcome) in batch.iter().zip(client.pipeline(&batch)) {
        let (data, bytes) = (outcome.unwrap(), &mut copy[request.offset..][..request.length]);
        match request.command {
            READ => assert!(data == bytes, "the read at {} differs", request.offset),
            WRITE => bytes.copy_from_slice(&request.data),
            WRITE_ZEROES => bytes.fill(0),
            _ => {}
        }
    }
}
