//! A bare virtio-blk driver. It is the guest of every vhost-user back end that is measured.

use std::path::Path;

use anyhow::{Result, ensure};
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use zcstore_harness::virtio::{Buffer, Frontend, Interrupts, Queue, Ram};
use zcstore_os::Pacer;

use super::Missing;
use crate::load::{BLOCK_BYTES, Kind, Load};
use crate::rig::Rig;

pub const RAM_BYTES: usize = 16 << 20;

/// A chain must fit its queue. Only the first few entries are ever heads.
const QUEUE_SIZE: u16 = 512;

/// What the guest is like.
#[derive(Clone, Copy, Default)]
pub struct Guest {
    /// It is on huge pages, as SPDK needs.
    pub has_huge_pages: bool,
    /// A long request names each of its pages, in a random order.
    pub is_scattered: bool,
    /// It sleeps until the device interrupts. Otherwise it polls.
    pub waits_for_interrupts: bool,
    /// It runs on any core, and not only on the host's.
    pub is_unpinned: bool,
    /// It has the back end log the pages that change.
    pub is_logging: bool,
}

/// The rate of a random load.
pub fn iops(rig: &Rig, socket: &Path, load: Load, guest: Guest) -> Result<f64> {
    let ram_bytes = RAM_BYTES as u64;
    let file = Ram::memfd(
        if guest.has_huge_pages { MemfdFlags::HUGETLB } else { MemfdFlags::empty() },
        ram_bytes,
    );
    fallocate(&file, FallocateFlags::empty(), 0, ram_bytes)
        .map_err(|_| Missing("too few huge pages are reserved".into()))?;
    let ram = Ram::in_file(file, 0, 0, ram_bytes);
    // SPDK has no event index. A guest takes one if it can, but a driver that polls gets none.
    let declined: &[_] = if guest.waits_for_interrupts { &[] } else { &[VIRTIO_RING_F_EVENT_IDX] };
    let (mut frontend, mut queue) =
        (Frontend::connect(socket, declined), Queue::new(&ram, 0, QUEUE_SIZE));
    // As QEMU does, so that each side that can track its requests pays for that.
    if frontend.tracks_requests {
        let inflight = frontend.new_inflight(1, QUEUE_SIZE);
        frontend.set_inflight(&inflight);
    }
    frontend.set_memory(&[&ram]);
    frontend.start(0, &mut queue);
    if guest.is_logging {
        frontend.set_log(&Ram::new(0, ram_bytes / 4096 / 8));
        frontend.want_log(true);
    }

    let buffers = buffers(&ram, load, guest);
    let kind = if load.kind == Kind::Read { VIRTIO_BLK_T_IN } else { VIRTIO_BLK_T_OUT };
    let (mut rng, mut pacer) = (fastrand::Rng::new(), Pacer::default());
    let interrupts = guest.waits_for_interrupts.then(|| Interrupts::of(&queue));
    let step = || {
        let answered = match &interrupts {
            Some(interrupts) => handle_interrupt(&mut queue, interrupts)?,
            None => reap(&mut queue)?,
        };
        if queue.in_flight() == load.depth {
            if interrupts.is_none() {
                pacer.idle();
            }
            return Ok(answered);
        }
        while queue.in_flight() < load.depth {
            let offset = rng.usize(..load.capacity / load.bytes) * load.bytes;
            queue.submit(kind, offset as u64, &buffers[usize::from(queue.next_head())]);
        }
        queue.publish();
        pacer.worked();
        Ok(answered)
    };
    let rate = super::on_cpu_if(!guest.is_unpinned, rig.host_cpu, || super::rate(rig, step))?;
    while queue.in_flight() > 0 {
        queue.wait();
    }
    Ok(rate)
}

/// Takes every answer, and returns how many there were.
fn reap(queue: &mut Queue) -> Result<usize> {
    let mut answered = 0;
    while let Some(used) = queue.reap() {
        ensure!(used.status == 0, "a request failed with status {}", used.status);
        answered += 1;
    }
    Ok(answered)
}

/// The same after the next interrupt. As in Linux, interrupts are off only while it reaps.
fn handle_interrupt(queue: &mut Queue, interrupts: &Interrupts) -> Result<usize> {
    if queue.in_flight() > 0 {
        interrupts.wait();
    }
    let mut answered = 0;
    loop {
        queue.want_interrupt(false);
        answered += reap(queue)?;
        queue.want_interrupt(true);
        if !queue.has_answer() {
            return Ok(answered);
        }
    }
}

/// Each request's buffer, full of random bytes.
fn buffers(ram: &Ram, Load { depth, bytes, .. }: Load, guest: Guest) -> Vec<Vec<Buffer>> {
    ram.write(Queue::BYTES, &zcstore_harness::noise(1, depth * bytes));
    let piece = if guest.is_scattered { BLOCK_BYTES } else { bytes };
    let mut pieces = Vec::from_iter(
        (0..depth * bytes).step_by(piece).map(|it| (Queue::BYTES + it as u64, piece as u32)),
    );
    if guest.is_scattered {
        fastrand::shuffle(&mut pieces);
    }
    pieces.chunks(bytes / piece).map(Vec::from).collect()
}
