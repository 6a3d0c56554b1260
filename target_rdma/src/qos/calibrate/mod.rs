//! Measures a device's [`Model`], on scratch memory or in a scratch file beside the volume.

mod load;

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use zcstore_os::{Memory, Streamer, host};
use zcstore_protocol::Operation;
use zcstore_transport::Ticket;

use self::load::random_offset;
use self::load::{DEPTH, Load, Outcome};
use super::model::{Cost, LARGE_BYTES, Model, Point, SMALL_BYTES};
use zcstore_volume::{FileRequest, FileVolume, RbdRequest, RbdVolume, Tuning};

const CLUSTER_TIMEOUT: Duration = Duration::from_secs(30);
const SCRATCH_BYTES: u64 = 64 << 20;

/// The curve's windows, in large writes.
const WINDOWS: [usize; 5] = [1, 2, 3, 4, 8];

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
    let (load, flood) = match scratch(&volume.path) {
        Ok(load) => (load, Operation::Write),
        Err(why) => {
            let name = volume.path.display();
            log::warn!(
                "{name}: measuring only reads, and taking a write for {ASSUMED_WRITE_FACTOR} of them: {why:#}"
            );

            (
                Load::new(&FileVolume::new(volume.open_to_measure()?, Tuning::default())?)?,
                Operation::Read,
            )
        }
    };
    measure(load, flood, step)
}

/// Measures the pool of an image, by reading that image.
pub fn pool(image: &RbdRequest, step: Duration) -> anyhow::Result<Model> {
    log::warn!(
        "{}: measuring only reads, and taking a write for {ASSUMED_WRITE_FACTOR} of them",
        image.name
    );
    let volume = RbdVolume::start(image.clone())?;
    volume.wait(true, CLUSTER_TIMEOUT)?;
    measure(Load::new(&volume)?, Operation::Read, step)
}

/// For weights and limits on a pool that has not been measured. Its window holds 256 small writes.
pub fn typical_pool() -> Model {
    let [read, write] =
        [1.0, 3.0].map(|factor| Cost { request_ns: 20_000.0 * factor, kib_ns: 500.0 * factor });
    let window_us = (256 * write.of(SMALL_BYTES)) as f64 / 1e3;
    Model {
        read,
        write,
        curve: vec![Point { window_us, p95_latency_us: window_us, load_percent: 100.0 }],
    }
}

/// `flood` is what fills the window: writes if they may be made.
fn measure(mut load: Load, flood: Operation, step: Duration) -> anyhow::Result<Model> {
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
    let request = FileRequest {
        path,
        capacity: Some(SCRATCH_BYTES),
        is_volatile: true,
        ..FileRequest::default()
    };
    let file = request.open().context("no scratch file can be made beside it");
    // If it cannot be removed, it was never created.
    let _ = fs::remove_file(&request.path);
    let mut load = Load::new(&FileVolume::new(file?, Tuning::default())?)?;
    for offset in (0..SCRATCH_BYTES).step_by(1 << 20) {
        load.submit(Ticket(0), Operation::Write, offset, 1 << 20)?;
        while load.reap()?.is_empty() {}
    }
    Ok(load)
}

fn percentile_ns(mut samples: Vec<Duration>, percent: usize) -> f64 {
    samples.sort_unstable();
    samples.get(samples.len() * percent / 100).map_or(0.0, |it| it.as_nanos() as f64)
}
