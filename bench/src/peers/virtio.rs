//! A bare virtio-blk driver that polls. It is the guest of every vhost-user back end that is measured.

use std::path::Path;

use anyhow::{Result, ensure};
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use zcstore_harness::virtio::{Buffer, Frontend, Queue, Ram};
use zcstore_os::Pacer;

use super::Missing;
use crate::rig::{BLOCK_BYTES, Kind, Load, Rig};

const RAM_BYTES: u64 = 16 << 20;

/// A chain must fit its queue. Only the first few entries are ever heads.
const QUEUE_SIZE: u16 = 512;

/// What the guest's memory is like.
#[derive(Clone, Copy, Default)]
pub struct Guest {
    /// It is on huge pages, as SPDK needs.
    pub has_huge_pages: bool,
    /// A long request names each of its pages, in a random order.
    pub is_scattered: bool,
}

/// The rate of a random load, from the host's core.
pub fn iops(rig: &Rig, socket: &Path, load: Load, guest: Guest) -> Result<f64> {
    let file = Ram::memfd(
        if guest.has_huge_pages { MemfdFlags::HUGETLB } else { MemfdFlags::empty() },
        RAM_BYTES,
    );
    fallocate(&file, FallocateFlags::empty(), 0, RAM_BYTES)
        .map_err(|_| Missing("too few huge pages are reserved".into()))?;
    let ram = Ram::in_file(file, 0, 0, RAM_BYTES);
    // SPDK has no event index, so no side gets one.
    let (mut frontend, mut queue) =
        (Frontend::connect(socket, &[VIRTIO_RING_F_EVENT_IDX]), Queue::new(&ram, 0, QUEUE_SIZE));
    // As QEMU does, so that each side that can track its requests pays for that.
    if frontend.tracks_requests {
        let inflight = frontend.new_inflight(1, QUEUE_SIZE);
        frontend.set_inflight(&inflight);
    }
    frontend.set_memory(&[&ram]);
    frontend.start(0, &mut queue);

    let buffers = buffers(&ram, load, guest);
    let kind = if load.kind == Kind::Read { VIRTIO_BLK_T_IN } else { VIRTIO_BLK_T_OUT };
    let (mut rng, mut pacer) = (fastrand::Rng::new(), Pacer::default());
    let step = || {
        let mut answered = 0;
        while let Some(used) = queue.reap() {
            ensure!(used.status == 0, "a request failed with status {}", used.status);
            answered += 1;
        }
        if queue.in_flight() == load.depth {
            pacer.idle();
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
    let rate = super::on_cpu(rig.host_cpu, || super::rate(rig, step))?;
    while queue.in_flight() > 0 {
        queue.wait();
    }
    Ok(rate)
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
