//! The load that calibration puts on a disk.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use zcstore_os::{Memory, Pacer};
use zcstore_protocol::{
    Bounds, Depth, Operation, RegionOffset, Request, Status, Ticket, VolumeOffset,
};

use crate::qos::model::{LARGE_BYTES, SMALL_BYTES};
use zcstore_volume::{Buffers, Volume, VolumeIo, VolumeQueue};

/// Requests in flight that saturate a disk.
pub const DEPTH: usize = 64;

/// The curve's small reads come at this interval, however long each takes.
const PROBE_INTERVAL: Duration = Duration::from_micros(200);

/// One queue on a volume. What its buffers hold does not matter, so they are all one.
pub struct Load {
    queue: Box<dyn VolumeQueue>,
    bounds: Bounds,
    pacer: Pacer,
}

pub struct Outcome {
    /// Between two of the flood's completions.
    pub mean_ns: f64,
    pub elapsed_ns: f64,
    pub latencies: Vec<Duration>,
}

impl Load {
    pub fn new(volume: &dyn Volume) -> anyhow::Result<Self> {
        let geometry = volume.geometry();
        ensure!(geometry.capacity >= LARGE_BYTES.into(), "the volume is too small to measure");
        let depth = Depth::new(2 * DEPTH).context("no such depth")?;
        let buffer = Memory::for_buffers(volume.staging_bytes(depth))?;
        // A disk may store zeros for free.
        let noise: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(1 << 20).collect();
        buffer.span(0, noise.len()).context("too little staging memory")?.write(&noise);
        let bounds = Bounds::new(geometry, [u64::MAX]);
        let buffers = Buffers { memories: [buffer].into_iter().collect(), are_sparse: true };
        Ok(Self { queue: volume.plan_queue(depth, buffers)?(), bounds, pacer: Pacer::default() })
    }

    pub fn submit(
        &mut self,
        ticket: Ticket,
        operation: Operation,
        offset: u64,
        length: u32,
    ) -> anyhow::Result<()> {
        let (opcode, region_offset, volume_offset) =
            (operation.into(), RegionOffset(0), VolumeOffset(offset));
        let request = self.bounds.check(Request {
            opcode,
            length,
            region_offset,
            volume_offset,
            ..Request::probe()
        })?;
        self.queue.submit(&[VolumeIo::new(ticket, &request, 0, 0)]);
        Ok(())
    }

    pub fn reap(&mut self) -> anyhow::Result<Vec<Ticket>> {
        let mut finished = [(Ticket(0), Status::OK); DEPTH];
        let count = self.queue.reap(&mut finished);
        if count == 0 {
            self.pacer.idle()
        } else {
            self.pacer.worked()
        }
        let check = |&(ticket, status)| {
            if status == Status::OK { Ok(ticket) } else { Err(anyhow::anyhow!("{status}")) }
        };
        finished[..count].iter().map(check).collect()
    }

    /// Keeps `depth` requests in flight, and if `probing`, times small reads beside them.
    pub fn run(
        &mut self,
        operation: Operation,
        bytes: u32,
        depth: usize,
        duration: Duration,
        probing: bool,
    ) -> anyhow::Result<Outcome> {
        let capacity = self.bounds.geometry.capacity;
        let tickets =
            |range: std::ops::Range<usize>| range.map(|it| Ticket(it as u16)).collect::<Vec<_>>();
        let (mut idle, mut idle_probes) = (tickets(0..depth), tickets(DEPTH..2 * DEPTH));
        let (start, mut completed, mut latencies) = (Instant::now(), 0, Vec::new());
        let (mut next_probe, mut sent) = (start, [start; 2 * DEPTH]);
        loop {
            let now = Instant::now();
            if now < start + duration || completed == 0 {
                while let Some(ticket) = idle.pop() {
                    self.submit(ticket, operation, random_offset(capacity, bytes), bytes)?;
                }
                if probing
                    && now >= next_probe
                    && let Some(ticket) = idle_probes.pop()
                {
                    self.submit(
                        ticket,
                        Operation::Read,
                        random_offset(capacity, SMALL_BYTES),
                        SMALL_BYTES,
                    )?;
                    (sent[usize::from(ticket.0)], next_probe) = (now, now + PROBE_INTERVAL);
                }
            } else if idle.len() == depth && idle_probes.len() == DEPTH {
                let elapsed_ns = start.elapsed().as_nanos() as f64;
                return Ok(Outcome {
                    mean_ns: elapsed_ns / f64::from(completed),
                    elapsed_ns,
                    latencies,
                });
            }
            for ticket in self.reap()? {
                if usize::from(ticket.0) < DEPTH {
                    completed += 1;
                    idle.push(ticket);
                } else {
                    latencies.push(sent[usize::from(ticket.0)].elapsed());
                    idle_probes.push(ticket);
                }
            }
        }
    }
}

pub fn random_offset(capacity: u64, bytes: u32) -> u64 {
    fastrand::u64(..capacity / u64::from(bytes)) * u64::from(bytes)
}
