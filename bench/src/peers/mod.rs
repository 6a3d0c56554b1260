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

use std::net::TcpListener;
use std::process::Command;
use std::time::Instant;

use anyhow::Result;
use rustix::thread::{sched_getaffinity, sched_setaffinity};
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

/// A port of loopback, for a server that cannot choose one itself.
fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

/// As [`on_cpu`] if `pinned`, and otherwise on any core.
pub fn on_cpu_if<T>(pinned: bool, cpu: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
    if pinned { on_cpu(cpu, work) } else { work() }
}

/// Pins this thread to `cpu` during `work`. A process that it starts stays there.
pub fn on_cpu<T>(cpu: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
    // A thread of its own would not do, since nbdkit ends with the thread that started it.
    let allowed = sched_getaffinity(None)?;
    zcstore_os::host::pin_thread(cpu)?;
    let result = work();
    sched_setaffinity(None, &allowed)?;
    result
}

/// Memory like the target's volume: on huge pages where possible, and faulted in.
fn volume(bytes: usize) -> Result<Memory> {
    let memory = Memory::private(bytes)?;
    memory.fault_in()?;
    Ok(memory)
}

/// Repeats `step`, which says how many operations it did, and returns their rate after the warm-up.
pub fn rate(rig: &Rig, mut step: impl FnMut() -> Result<usize>) -> Result<f64> {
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
