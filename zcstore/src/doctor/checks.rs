//! What `zcstore doctor --test` tries: the things in which hardware can differ from its emulation.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use zcstore_cli::units::format_size;
use zcstore_client::SegmentRequest;
use zcstore_os::MemoryFile;
use zcstore_protocol::limits::MAX_SEGMENTS;

use super::trial::{Check, Trial, complete};

pub const CHECKS: [(&str, Check); 7] = [
    ("transfer sizes", transfer_sizes),
    ("scattered segments", scattered_segments),
    ("order of payload and reply", order_of_payload_and_reply),
    ("deep queue", deep_queue),
    ("large region", large_region),
    ("idle queue", idle_queue),
    ("reconnecting", reconnecting),
];

const PAGE: usize = 4096;

/// Every power of two, and the lengths on either side of it, where a packet or a task ends.
fn transfer_sizes(trial: &mut Trial<'_>) -> Result<String> {
    let (unit, longest) = (trial.fit(0), trial.fit(usize::MAX));
    let powers = (unit.ilog2()..=longest.ilog2() + 1).map(|it| 1usize << it);
    let mut sizes: Vec<_> =
        powers.flat_map(|it| [it - unit, it, it + unit]).map(|it| trial.fit(it)).collect();
    sizes.sort_unstable();
    sizes.dedup();
    let (mut buffers, mut queue) = (trial.disk.lend(1, longest)?, trial.disk.open_queue(1)?);
    for &bytes in &sizes {
        let ranges = trial.ranges(1, bytes);
        trial
            .round_trip(&mut queue, &mut buffers, &ranges)
            .with_context(|| format!("at {bytes} bytes"))?;
    }
    Ok(format!(
        "{} from {} to {}",
        sizes.len(),
        format_size(unit as u64),
        format_size(longest as u64)
    ))
}

/// As a virtual machine's requests are: pages here and there in a file that is not ours.
fn scattered_segments(trial: &mut Trial<'_>) -> Result<String> {
    let bytes = trial.fit(PAGE);
    let most = MAX_SEGMENTS.min(trial.fit(usize::MAX) / bytes);
    let file = MemoryFile::create("zcstore-doctor", 2 * most * bytes)?;
    let lent = trial.disk.lend_file(&file, 0, file.bytes() as u64)?;
    let mut queue = trial.disk.open_queue_for_segments(1, most)?;
    let mut places: Vec<_> = (0..2 * most).map(|it| (it * bytes) as u64).collect();
    let segments = |places: &[u64]| {
        places.iter().filter_map(|&at| lent.segment(at, bytes)).collect::<Vec<_>>()
    };
    for count in [1, 2, 17, MAX_SEGMENTS].map(|it| it.min(most)) {
        trial.rng.shuffle(&mut places);
        let (sources, destinations, right) =
            (&places[..count], &places[count..2 * count], &mut trial.expected[..count * bytes]);
        if trial.scope.writes {
            trial.rng.fill(right);
            sources
                .iter()
                .zip(right.chunks(bytes))
                .try_for_each(|(&at, part)| lent.write_at(part, at))?;
            queue.submit_segments(SegmentRequest::write(0, segments(sources)))?;
            complete(&mut queue, |_| Ok(()))?;
        }
        let mut found: Vec<_> = right.iter().map(|byte| !byte).collect();
        destinations
            .iter()
            .zip(found.chunks(bytes))
            .try_for_each(|(&at, part)| lent.write_at(part, at))?;
        queue.submit_segments(SegmentRequest::read(0, segments(destinations)))?;
        complete(&mut queue, |_| Ok(()))?;
        destinations
            .iter()
            .zip(found.chunks_mut(bytes))
            .try_for_each(|(&at, part)| lent.read_at(part, at))?;
        ensure!(found == right, "a read into {count} segments brought wrong data");
    }
    Ok(format!("up to {most} in a request"))
}

fn order_of_payload_and_reply(trial: &mut Trial<'_>) -> Result<String> {
    const DEPTH: usize = 8;
    const TIME: Duration = Duration::from_secs(2);
    let sizes = [PAGE, 16 * PAGE, 64 * PAGE].map(|it| trial.fit(it));
    let (mut buffers, mut queue) =
        (trial.disk.lend(DEPTH, sizes[2])?, trial.disk.open_queue(DEPTH)?);
    let (start, mut reads) = (Instant::now(), 0);
    while start.elapsed() < TIME {
        for bytes in sizes {
            let ranges = trial.ranges(DEPTH, bytes);
            trial.round_trip(&mut queue, &mut buffers, &ranges)?;
            reads += ranges.len();
        }
    }
    Ok(format!("{reads} reads were whole when they completed"))
}

fn deep_queue(trial: &mut Trial<'_>) -> Result<String> {
    const DEPTH: usize = 1024;
    let bytes = trial.fit(PAGE);
    let (mut buffers, mut queue) = (trial.disk.lend(DEPTH, bytes)?, trial.disk.open_queue(DEPTH)?);
    let ranges = trial.ranges(DEPTH, bytes);
    (0..3).try_for_each(|_| trial.round_trip(&mut queue, &mut buffers, &ranges))?;
    Ok(format!("{} requests at once", ranges.len()))
}

/// Uses buffers all over one region, from its last backwards.
fn large_region(trial: &mut Trial<'_>) -> Result<String> {
    const USED: usize = 64;
    let bytes = trial.fit(16 * PAGE);
    let count = (trial.scope.region_bytes / bytes).max(1);
    let all =
        trial.disk.lend(count, bytes).context("a smaller --capacity makes a smaller region")?;
    let mut buffers: Vec<_> = all.into_iter().rev().step_by(count.div_ceil(USED)).collect();
    let (mut queue, ranges) = (trial.disk.open_queue(USED)?, trial.ranges(buffers.len(), bytes));
    trial.round_trip(&mut queue, &mut buffers, &ranges)?;
    Ok(format_size((count * bytes) as u64))
}

/// The servers' workers go to sleep, and only the device's interrupt can wake them.
fn idle_queue(trial: &mut Trial<'_>) -> Result<String> {
    const PAUSE: Duration = Duration::from_millis(200);
    let bytes = trial.fit(PAGE);
    let (mut buffers, mut queue, ranges) =
        (trial.disk.lend(1, bytes)?, trial.disk.open_queue(1)?, trial.ranges(1, bytes));
    for _ in 0..3 {
        std::thread::sleep(PAUSE);
        trial.round_trip(&mut queue, &mut buffers, &ranges)?;
    }
    Ok(format!("it answers after pauses of {PAUSE:?}"))
}

fn reconnecting(trial: &mut Trial<'_>) -> Result<String> {
    const DEPTH: usize = 16;
    let bytes = trial.fit(16 * PAGE);
    let (mut buffers, mut queue) = (trial.disk.lend(DEPTH, bytes)?, trial.disk.open_queue(DEPTH)?);
    for _ in 0..5 {
        let ranges = trial.ranges(DEPTH, bytes);
        trial.write(&mut queue, &mut buffers, &ranges)?;
        trial.start_reads(&mut queue, &mut buffers, &ranges)?;
        queue.arm();
        trial.disk.reconnect();
        trial.reconnects += 1;
        trial.finish_reads(&mut queue, &mut buffers, &ranges)?;
        // Those reads may all have been answered in time, and these need the new connection.
        trial.round_trip(&mut queue, &mut buffers, &ranges)?;
    }
    Ok(format!("{} times, with reads in flight", trial.reconnects))
}
