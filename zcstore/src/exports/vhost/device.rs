//! The device as one front end has set it up: its features, its memory and its queues.

use std::fs::File;
use std::num::Wrapping;
use std::sync::Arc;

use anyhow::Context;
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_FLUSH;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use zcstore_client::Disk;

use super::config::{DeviceConfig, Features};
use super::inflight::InflightArea;
use super::memory::GuestMemory;
use super::memory_table::MemoryTable;
use super::virtqueue::{QueueIndex, Signals, Virtqueue};
use super::vring::{Addresses, RingIndex, Vring};
use super::worker::Settings;
use super::workers::Workers;

pub struct Device {
    pub disk: Disk,
    pub config: DeviceConfig,
    /// Those that the driver has accepted.
    pub features: Features,
    pub inflight: Option<InflightArea>,
    /// The size that the front end has read, and the one that it has been told to read.
    pub known_capacity: Option<u64>,
    pub announced_capacity: Option<u64>,
    memory: MemoryTable,
    queues: Vec<QueueSetup>,
    workers: Arc<Workers>,
}

/// What the front end has said of one queue. It runs once it has a size, addresses and a kick.
#[derive(Clone, Default)]
pub struct QueueSetup {
    pub size: Option<u16>,
    pub addresses: Option<Addresses>,
    pub kick: Option<Arc<File>>,
    pub base: RingIndex,
    pub signals: Signals,
    /// A queue should start out disabled, but QEMU before 7.2 never enables a block device's.
    pub is_disabled: bool,
    is_running: bool,
}

impl Device {
    pub fn new(disk: Disk, config: DeviceConfig, workers: Arc<Workers>) -> Self {
        Self {
            disk,
            config,
            features: Features::default(),
            inflight: None,
            known_capacity: None,
            announced_capacity: None,
            memory: MemoryTable::default(),
            queues: vec![QueueSetup::default(); config.queues.into()],
            workers,
        }
    }

    pub fn is_running(&self) -> bool {
        self.queues.iter().any(|it| it.is_running)
    }

    /// Changes the regions. The workers know of that on return.
    pub fn change_memory<T>(&mut self, change: impl FnOnce(&mut MemoryTable, &Disk) -> T) -> T {
        let outcome = change(&mut self.memory, &self.disk);
        self.workers.set_memory(&self.memory.memory());
        outcome
    }

    /// Call when the front end has been quiet for a moment.
    pub fn forget_removed_memory(&mut self) {
        if self.memory.forget_removed() {
            self.change_memory(|_, _| ());
        }
    }

    /// Changes a queue's set-up, and starts the queue if that is now complete.
    pub fn change_queue(
        &mut self,
        index: u32,
        change: impl FnOnce(&mut QueueSetup),
    ) -> anyhow::Result<()> {
        let index = self.check_index(index)?;
        let setup = &mut self.queues[usize::from(index.0)];
        change(setup);
        let QueueSetup { signals, is_disabled, is_running, .. } = setup.clone();
        let update = move |virtqueue: &mut Virtqueue| {
            virtqueue.is_enabled = !is_disabled;
            virtqueue.set_signals(signals);
        };
        if is_running {
            self.workers.change(index, update);
        } else if let Some(mut virtqueue) = self.build(index)? {
            update(&mut virtqueue);
            let settings = Settings {
                serial: self.config.serial,
                is_write_through: !self.features.has(VIRTIO_BLK_F_FLUSH),
            };
            self.workers.add(virtqueue, settings)?;
            // QEMU ignores an announcement while its device is stopped.
            (self.queues[usize::from(index.0)].is_running, self.announced_capacity) = (true, None);
        }
        Ok(())
    }

    fn build(&self, index: QueueIndex) -> anyhow::Result<Option<Virtqueue>> {
        let &QueueSetup {
            size: Some(size),
            addresses: Some(addresses),
            kick: Some(ref kick),
            base,
            ..
        } = &self.queues[usize::from(index.0)]
        else {
            return Ok(None);
        };
        let vring = Vring::new(
            &self.memory.memory(),
            addresses,
            size,
            self.features.has(VIRTIO_RING_F_EVENT_IDX),
        );
        let vring = vring.with_context(|| format!("queue {} is misaligned or outside the shared memory; give QEMU a memory back end with share=on", index.0))?;
        let inflight = self.inflight.as_ref().map(|area| {
            area.queue(index.0, size)
                .context("the in-flight area does not fit a queue, or is a later release's")
        });
        Ok(Some(Virtqueue::new(index, vring, base, inflight.transpose()?, kick.clone())))
    }

    /// Returns where the queue's next run goes on.
    pub fn stop_queue(&mut self, index: u32) -> anyhow::Result<RingIndex> {
        let index = self.check_index(index)?;
        let setup = &mut self.queues[usize::from(index.0)];
        if setup.is_running {
            setup.base = self.workers.stop(index)?;
        }
        (setup.is_running, setup.kick) = (false, None);
        Ok(setup.base)
    }

    /// Stops every queue.
    pub fn reset(&mut self) -> anyhow::Result<()> {
        (0..self.config.queues)
            .for_each(|index| self.workers.change(QueueIndex(index), |it| it.is_enabled = false));
        (0..self.config.queues).try_for_each(|index| self.stop_queue(index.into()).map(drop))?;
        self.queues.iter_mut().for_each(|it| it.base = Wrapping(0));
        self.inflight = None;
        Ok(())
    }

    fn check_index(&self, index: u32) -> anyhow::Result<QueueIndex> {
        let index = u16::try_from(index).ok().filter(|&it| it < self.config.queues);
        index.map(QueueIndex).with_context(|| {
            format!("the device has only {} queues; raise --queues", self.config.queues)
        })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.workers.set_memory(&GuestMemory::default());
    }
}
