//! What zcstore is measured against.

pub mod bare_tcp;
pub mod fio;
pub mod memcpy;
pub mod nbdkit;
pub mod nvme_of;
pub mod parts;
pub mod perftest;
pub mod ring_chain;
pub mod spdk;
pub mod storage_daemon;
pub mod virtio;

use std::process::Command;
use std::time::Instant;

use anyhow::Result;
use zcstore_harness::Wire;
use zcstore_os::Memory;
use zcstore_verbs::inventory::Inventory;

pub use crate::rig::Missing;
use crate::rig::Rig;

/// Fails with [`Missing`] unless it is installed.
pub fn require(program: &str) -> Result<()> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).any(|folder| folder.join(program).is_file());
    if found { Ok(()) } else { Err(Missing(format!("{program} is not installed")).into()) }
}

/// Fails with [`Missing`] unless there is an RDMA device.
pub fn require_rdma() -> Result<()> {
    let device = Inventory::default().find(Wire::Verbs.device().as_deref());
    device.map(drop).map_err(|_| Missing("no usable RDMA device; try bench/in-guest".into()).into())
}

/// Set in the environment of this program when it runs as a part of a peer.
const CHILD_VARIABLE: &str = "ZCSTORE_BENCH_CHILD";

/// This program again, as `part` of a peer.
fn child(part: &str, cpu: usize) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.env(CHILD_VARIABLE, format!("{cpu} {part}"));
    Ok(command)
}

/// Runs `work` on a thread that is pinned to `cpu`.
pub fn on_cpu<T: Send>(cpu: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let pinned = || {
        zcstore_os::host::pin_thread(cpu)?;
        work()
    };
    std::thread::scope(|scope| scope.spawn(pinned).join()).expect("a peer does not panic")
}

/// Memory like the target's volume: on huge pages where possible, and faulted in.
fn volume(bytes: usize) -> Result<Memory> {
    let memory = Memory::private(bytes)?;
    memory.fault_in()?;
    Ok(memory)
}

/// Repeats `step`, which says how many operations it did, and returns their rate after the warm-up.
fn rate(rig: &Rig, mut step: impl FnMut() -> Result<usize>) -> Result<f64> {
    let mut run = |duration| {
        let (start, mut operations) = (Instant::now(), 0);
        while start.elapsed() < duration {
            operations += step()?;
        }
        Ok(operations as f64 / start.elapsed().as_secs_f64())
    };
    run(rig.warmup())?;
    run(rig.duration)
}
