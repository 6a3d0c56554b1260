//! Three bare processes that pass one request round, check nothing, and yield while they wait.
//! With one request in flight, each ring is a single word.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::{Context, Result, ensure};
use zcstore_harness::Process;
use zcstore_os::{Memory, MemoryFile};

use crate::load::BLOCK_BYTES;
use crate::rig::Rig;

/// The four hops' words, far enough apart not to share a cache line. The buffer follows them.
const TO_RELAY: usize = 0;
const TO_TARGET: usize = 16;
const FROM_TARGET: usize = 32;
const FROM_RELAY: usize = 48;
const BUFFER_OFFSET: u64 = 4096;
const SHARED_BYTES: usize = BUFFER_OFFSET as usize + BLOCK_BYTES;

/// Yields between two looks at whether the parent is still there.
const YIELDS_PER_LOOK: u32 = 1 << 20;

/// The mean time of a random read, in microseconds.
pub fn latency_us(rig: &Rig, capacity: usize) -> Result<f64> {
    let file = MemoryFile::create("ring-chain", SHARED_BYTES)?;
    let start = |part: &str, cpu| -> Result<Process> {
        let process =
            Process::spawn(super::child(part, cpu)?.stdin(file.as_fd().try_clone_to_owned()?));
        process.prints("ready");
        Ok(process)
    };
    let _target = start(&format!("chain-target {capacity}"), rig.target_cpu)?;
    let _relay = start("chain-relay", rig.host_cpu)?;

    let mut hops = Hops::new(Memory::shared(&file)?);
    let mut rng = fastrand::Rng::with_seed(0);
    let rate = super::on_cpu(rig.host_cpu, || {
        let mut sequence = 0;
        super::rate(rig, || {
            for _ in 0..16 {
                sequence += 1;
                hops.send(TO_RELAY, sequence << 32 | rng.u64(..(capacity / BLOCK_BYTES) as u64));
                hops.receive(FROM_RELAY)?;
            }
            Ok(16)
        })
    })?;
    Ok(1e6 / rate)
}

pub fn relay() -> Result<()> {
    let mut hops = Hops::inherited()?;
    loop {
        let request = hops.receive(TO_RELAY)?;
        hops.send(TO_TARGET, request);
        let reply = hops.receive(FROM_TARGET)?;
        hops.send(FROM_RELAY, reply);
    }
}

pub fn target(capacity: usize) -> Result<()> {
    let volume = super::volume(capacity)?;
    let mut hops = Hops::inherited()?;
    loop {
        let request = hops.receive(TO_TARGET)?;
        let block = volume.span(u64::from(request as u32) * BLOCK_BYTES as u64, BLOCK_BYTES);
        let buffer = hops.shared.span(BUFFER_OFFSET, BLOCK_BYTES);
        buffer.zip(block).map(|(buffer, block)| buffer.copy_from(block)).context("outside")?;
        hops.send(FROM_TARGET, request);
    }
}

struct Hops {
    shared: Memory,
    last_seen: [u64; 4],
    parent: u32,
}

impl Hops {
    fn new(shared: Memory) -> Self {
        Self { shared, last_seen: [0; 4], parent: std::os::unix::process::parent_id() }
    }

    /// A child has the shared memory as its standard input.
    fn inherited() -> Result<Self> {
        let file = std::io::stdin().as_fd().try_clone_to_owned()?;
        let hops = Self::new(Memory::shared(&MemoryFile::accept(file, SHARED_BYTES as u64)?)?);
        println!("ready");
        Ok(hops)
    }

    fn send(&self, hop: usize, message: u64) {
        self.shared.word(hop).store(message, Release);
    }

    fn receive(&mut self, hop: usize) -> Result<u64> {
        let last_seen = &mut self.last_seen[hop / TO_TARGET];
        loop {
            for _ in 0..YIELDS_PER_LOOK {
                let message = self.shared.word(hop).load(Acquire);
                if std::mem::replace(last_seen, message) != message {
                    return Ok(message);
                }
                std::thread::yield_now();
            }
            ensure!(std::os::unix::process::parent_id() == self.parent, "the benchmark has gone");
        }
    }
}
