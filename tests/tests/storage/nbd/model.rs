//! A seeded, pipelined load on several connections, each checked against a copy of its area.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use zcstore_client::Access;
use zcstore_harness::{noise, wait_for};

use super::Export;
use super::client::{Client, FLUSH, FUA, NO_HOLE, READ, Request, TRIM, WRITE, WRITE_ZEROES};
use crate::rig::Rig;

const CONNECTIONS: usize = 4;
const LONGEST_BATCH: usize = 48;

/// It is odd, so that neighbours share a block.
const AREA_BYTES: usize = 1_500_001;

struct Model {
    start: usize,
    bytes: Vec<u8>,
    /// The volume's alignment. A trim forgets only whole units.
    unit: usize,
    rng: fastrand::Rng,
}

impl Model {
    fn invent(&mut self) -> Request {
        let rng = &mut self.rng;
        let longest = [8, 600, 4096, 4096, 20_000, 20_000, 600_000][rng.usize(..7)];
        let length = rng.usize(..=longest);
        let mut offset = self.start + rng.usize(..=AREA_BYTES - length);
        match rng.u8(..8) {
            0 => offset = self.start,
            1 => offset = self.start + AREA_BYTES - length,
            2 | 3 => offset = (offset / 4096 * 4096).max(self.start),
            _ => {}
        }
        // These wait for the disk, so they are rare.
        let forced = if rng.u8(..100) == 0 { FUA } else { 0 };
        match rng.u8(..200) {
            0 => Request::new(FLUSH, 0, 0),
            1..10 => Request::new(TRIM, offset, length).with(forced),
            10..20 => Request::new(WRITE_ZEROES, offset, length).with(forced),
            20..30 => Request::new(WRITE_ZEROES, offset, length).with(forced | NO_HOLE),
            30..120 => Request::write(offset, &noise(rng.u64(..), length)).with(forced),
            _ => Request::new(READ, offset, length),
        }
    }

    fn at(&mut self, range: Range<usize>) -> &mut [u8] {
        if range.is_empty() {
            return &mut [];
        }
        &mut self.bytes[range.start - self.start..range.end - self.start]
    }

    fn run_batch(&mut self, client: &Client) {
        let mut batch: Vec<Request> = Vec::new();
        for _ in 0..self.rng.usize(1..=LONGEST_BATCH) {
            let new = self.invent();
            // Requests in flight are unordered, so only reads may overlap.
            let clashes = |old: &Request| {
                (old.command, new.command) != (READ, READ)
                    && old.offset < new.offset + new.length
                    && new.offset < old.offset + old.length
            };
            if !batch.iter().any(clashes) {
                batch.push(new);
            }
        }
        for (request, outcome) in batch.iter().zip(client.pipeline(&batch)) {
            let (start, end, unit) = (request.offset, request.offset + request.length, self.unit);
            let data = outcome.unwrap();
            match request.command {
                READ => assert!(data == self.at(start..end), "{start}..{end} differs"),
                WRITE => self.at(start..end).copy_from_slice(&request.data),
                WRITE_ZEROES => self.at(start..end).fill(0),
                TRIM => self.at(start.next_multiple_of(unit)..end / unit * unit).fill(0),
                _ => {}
            }
        }
    }
}

/// It runs on an unwritten volume until it is finished.
pub struct Load {
    should_stop: Arc<AtomicBool>,
    connections: Vec<(Arc<AtomicU64>, JoinHandle<Vec<u8>>)>,
}

impl Load {
    pub fn start(rig: &Rig, export: &Export) -> Self {
        let unit = rig.connect(Access::ReadOnly).geometry().io_alignment;
        let should_stop = Arc::new(AtomicBool::new(false));
        let connect = |index: usize| {
            let (start, rng) = (index * AREA_BYTES, fastrand::Rng::with_seed(index as u64));
            let mut model = Model { start, bytes: vec![0; AREA_BYTES], unit, rng };
            let (client, should_stop) = (export.client(), should_stop.clone());
            let batches = Arc::new(AtomicU64::new(0));
            let done = batches.clone();
            let work = move || {
                while !should_stop.load(Relaxed) {
                    model.run_batch(&client);
                    done.fetch_add(1, Relaxed);
                }
                model.bytes
            };
            (batches, thread::spawn(work))
        };
        Self { connections: (0..CONNECTIONS).map(connect).collect(), should_stop }
    }

    /// Waits until every connection has been through `count` more batches.
    pub fn advance(&self, count: u64) {
        let goals = Vec::from_iter(self.connections.iter().map(|it| it.0.load(Relaxed) + count));
        for ((batches, thread), goal) in self.connections.iter().zip(goals) {
            wait_for("the load to go on", || {
                assert!(!thread.is_finished(), "a connection has failed");
                (batches.load(Relaxed) >= goal).then_some(())
            });
        }
    }

    /// Stops it, and checks the volume without the export's help.
    pub fn finish(self, rig: &Rig) {
        self.should_stop.store(true, Relaxed);
        let areas = self.connections.into_iter().flat_map(|(_, thread)| thread.join().unwrap());
        let mut expected = Vec::from_iter(areas);
        let found = rig.contents();
        expected.resize(found.len(), 0);
        assert!(found == expected);
    }
}
