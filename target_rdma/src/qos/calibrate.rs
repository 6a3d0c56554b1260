//! Measures a device's [`Model`], on scratch memory or in a scratch file beside the volume.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use zcstore_os::{Memory, Pacer, Streamer, host};
use zcstore_protocol::{Bounds, Depth, Operation, RegionOffset, Request, Status, VolumeOffset};
use zcstore_transport::{Ticket, Transfer};

use super::Model;
use super::model::{Cost, LARGE_BYTES, Point, SMALL_BYTES};
use crate::volume::{FileRequest, FileVolume, Tuning, Volume, VolumeQueue};

const SCRATCH_BYTES: u64 = 64 << 20;

/// The curve's windows, in large writes.
const WINDOWS: [usize; 5] = [1, 2, 3, 4, 8];

/// Requests in flight that saturate a disk.
const DEPTH: usize = 64;

/// The curve's small reads come at this interval, however long each takes.
const PROBE_INTERVAL: Duration = Duration::from_micros(200);

/// What a write costs in reads where none may be made; typical of flash.
const ASSUMED_WRITE_FACTOR: f64 = 10.0;

/// Measures memory, taking about `step` for each of its figures.
pub fn memory(step: Duration) -> anyhow::Result<Model> {
    let (volume, buffer) =
        (Memory::private(SCRATCH_BYTES as usize)?, Memory::private(LARGE_BYTES as usize)?);
    volume.fault_in()?;
    let copy = |operation, bytes: u32, count: usize| {
        let (start, mut streamer) = (Instant::now(), Streamer::default());
        for _ in 0..count {
            let pages = volume.span(random_offset(SCRATCH_BYTES, bytes), bytes as usize);
            match (pages.zip(buffer.span(0, bytes as usize)), operation) {
                (Some((pages, buffer)), Operation::Read) => buffer.copy_from(pages),
                (Some((pages, buffer)), _) => streamer.copy(pages, buffer),
                (None, _) => unreachable!("both are large enough"),
            }
        }
        drop(streamer);
        start.elapsed()
    };
    let sample = |once: &dyn Fn() -> Duration| {
        let end = Instant::now() + step / 8;
        std::iter::successors(Some(once()), |_| (Instant::now() < end).then(once)).collect()
    };
    let cost = |operation| {
        let [small, large] = [SMALL_BYTES, LARGE_BYTES]
            .map(|bytes| percentile_ns(sample(&|| copy(operation, bytes, 16)), 50) / 16.0);
        Cost::fit(small, large)
    };
    let (read, write) = (cost(Operation::Read), cost(Operation::Write));
    let point = |window: usize| Point {
        window_us: (window as u64 * write.of(LARGE_BYTES)) as f64 / 1e3,
        p95_latency_us: percentile_ns(
            sample(&|| {
                copy(Operation::Write, LARGE_BYTES, window) + copy(Operation::Read, SMALL_BYTES, 1)
            }),
            95,
        ) / 1e3,
        load_percent: 100.0,
    };
    Ok(Model { read, write, curve: WINDOWS.map(point).into() })
}

/// Measures the disk under a volume, which need not exist yet and is never written.
pub fn disk(volume: &FileRequest, step: Duration) -> anyhow::Result<Model> {
    let (mut load, flood) = match scratch(&volume.path) {
        Ok(load) => (load, Operation::Write),
        Err(why) => {
            let name = volume.path.display();
            log::warn!(
                "{name}: measuring only reads, and taking a write for {ASSUMED_WRITE_FACTOR} of them: {why:#}"
            );
            let request = FileRequest { read_only: true, block_size: None, ..volume.clone() };
            (Load::new(FileVolume::new(request.open()?, Tuning::default())?)?, Operation::Read)
        }
    };
    let mut cost = |operation| -> anyhow::Result<Cost> {
        let mut mean_ns =
            |bytes| load.run(operation, bytes, DEPTH, step, false).map(|it| it.mean_ns);
        Ok(Cost::fit(mean_ns(SMALL_BYTES)?, mean_ns(LARGE_BYTES)?))
    };
    let read = cost(Operation::Read)?;
    let assumed = Cost {
        request_ns: read.request_ns * ASSUMED_WRITE_FACTOR,
        kib_ns: read.kib_ns * ASSUMED_WRITE_FACTOR,
    };
    let write = if flood == Operation::Write { cost(flood)? } else { assumed };
    let mut model = Model { read, write, curve: Vec::new() };
    let (large_ns, small_ns) = (model.cost(flood, LARGE_BYTES) as f64, read.of(SMALL_BYTES) as f64);
    for window in WINDOWS {
        let Outcome { mean_ns, elapsed_ns, latencies } =
            load.run(flood, LARGE_BYTES, window, 2 * step, true)?;
        let load = large_ns / mean_ns + small_ns * latencies.len() as f64 / elapsed_ns;
        let (window_us, p95_latency_us) =
            (window as f64 * large_ns / 1e3, percentile_ns(latencies, 95) / 1e3);
        model.curve.push(Point { window_us, p95_latency_us, load_percent: 100.0 * load.min(1.0) });
    }
    Ok(model)
}

/// A fully written file beside `volume`, which has no name by the time that it is used.
fn scratch(volume: &Path) -> anyhow::Result<Load> {
    ensure!(!fs::metadata(volume).is_ok_and(|it| !it.is_file()), "it is a block device");
    let name = format!(".zcstore-calibration-{:016x}", u64::from_le_bytes(host::random()?));
    let path = volume.canonicalize().unwrap_or(volume.into()).with_file_name(name);
    let request = FileRequest { path, capacity: Some(SCRATCH_BYTES), ..FileRequest::default() };
    let file = request.open().context("no scratch file can be made beside it");
    // If it cannot be removed, it was never created.
    let _ = fs::remove_file(&request.path);
    let mut load = Load::new(FileVolume::new(file?, Tuning::default())?)?;
    for offset in (0..SCRATCH_BYTES).step_by(1 << 20) {
        load.submit(Ticket(0), Operation::Write, offset, 1 << 20)?;
        while load.reap()?.is_empty() {}
    }
    Ok(load)
}

/// One queue on a file volume. What its buffers hold does not matter, so they are all one.
struct Load {
    queue: Box<dyn VolumeQueue>,
    bounds: Bounds,
    pacer: Pacer,
}

struct Outcome {
    /// Between two of the flood's completions.
    mean_ns: f64,
    elapsed_ns: f64,
    latencies: Vec<Duration>,
}

impl Load {
    fn new(volume: FileVolume) -> anyhow::Result<Self> {
        let geometry = volume.geometry();
        ensure!(geometry.capacity >= LARGE_BYTES.into(), "the volume is too small to measure");
        let plan = volume.plan_queue(Depth::new(2 * DEPTH).context("no such depth")?, None)?;
        // A disk may store zeros for free.
        let noise: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(1 << 20).collect();
        plan.pages
            .memory()
            .span(0, noise.len())
            .context("too little staging memory")?
            .write(&noise);
        let bounds = Bounds { geometry, region_bytes: vec![u64::MAX] };
        Ok(Self { queue: (plan.build)()?, bounds, pacer: Pacer::default() })
    }

    fn submit(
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
        self.queue.submit(&[Transfer { ticket, request, local_offset: 0 }]);
        Ok(())
    }

    fn reap(&mut self) -> anyhow::Result<Vec<Ticket>> {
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
    fn run(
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

fn random_offset(capacity: u64, bytes: u32) -> u64 {
    fastrand::u64(..capacity / u64::from(bytes)) * u64::from(bytes)
}

fn percentile_ns(mut samples: Vec<Duration>, percent: usize) -> f64 {
    samples.sort_unstable();
    samples.get(samples.len() * percent / 100).map_or(0.0, |it| it.as_nanos() as f64)
}
