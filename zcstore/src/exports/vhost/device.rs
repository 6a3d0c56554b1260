//! The device as one front end has set it up: its features, its memory and its queues.

use std::fs::File;
use std::num::Wrapping;
use std::sync::{Arc, Mutex};

use anyhow::{Context, ensure};
use vhost::vhost_user::VhostUserVirtioFeatures;
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_FLUSH;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use zcstore_client::Disk;

use super::bookmark;
use super::config::{DeviceConfig, Features};
use super::dirty_log::DirtyLog;
use super::hand_over::HandOver;
use super::inflight::InflightArea;
use super::lock;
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
    features: Features,
    log: Option<DirtyLog>,
    /// If the guest may migrate.
    pub hand_over: Option<Arc<Mutex<HandOver>>>,
    /// Some queue has been stopped without its answers, since the device last ran.
    has_met_outage: bool,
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
    pub fn new(
        disk: Disk,
        config: DeviceConfig,
        workers: Arc<Workers>,
        hand_over: Option<Arc<Mutex<HandOver>>>,
    ) -> Self {
        Self {
            log: None,
            hand_over,
            has_met_outage: false,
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
        self.workers.set_memory(self.memory.memory());
        outcome
    }

    pub fn set_features(&mut self, features: Features) {
        self.features = features;
        let log = self.log.take().filter(|_| self.wants_log());
        self.set_log(log);
    }

    fn wants_log(&self) -> bool {
        self.hand_over.is_some() && self.features.0 & VhostUserVirtioFeatures::LOG_ALL.bits() != 0
    }

    /// The workers use no other on return.
    pub fn set_log(&mut self, log: Option<DirtyLog>) {
        self.workers.set_log(log.clone(), self.wants_log());
        self.log = log;
    }

    /// Call when the front end has been quiet for a moment.
    pub fn on_quiet(&mut self) {
        if self.memory.forget_removed() {
            self.change_memory(|_, _| ());
        }
        self.on_all_started();
    }

    /// QEMU enables a device's queues once it has started them all. Before 7.2 it only falls silent.
    pub fn on_all_started(&self) {
        if let Some(hand_over) = self.hand_over.as_ref().filter(|_| self.is_running()) {
            lock(hand_over).on_all_started();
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
            if let Some(hand_over) = &self.hand_over {
                lock(hand_over).on_ring_start(&virtqueue, !self.is_running());
            }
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
        // Only an offer could tell whether its cache still matches the volume.
        ensure!(
            self.hand_over.is_some() || !bookmark::exists(&vring),
            "the guest's requests wait: it has been moved or restored, and this export lacks --migratable; \
             reset the guest, and give the flag on every host"
        );
        Ok(Some(Virtqueue::new(index, vring, base, inflight.transpose()?, kick.clone())))
    }

    /// Stops a queue that will not be asked for its position.
    pub fn drop_queue(&mut self, index: u32) -> anyhow::Result<()> {
        self.take_queue(self.check_index(index)?, false).map(drop)
    }

    /// Returns where the queue's next run goes on, which may be on another host.
    pub fn stop_queue(&mut self, index: u32) -> anyhow::Result<RingIndex> {
        let index = self.check_index(index)?;
        // A request that was left would look like a new one, and withdraw a paused guest's offer.
        let stopped = self.take_queue(index, self.hand_over.is_some())?;
        if let Some((virtqueue, hand_over)) = stopped.zip(self.hand_over.clone()) {
            let mut hand_over = lock(&hand_over);
            // A guest that has yet to be given the claim is still booting.
            if hand_over.is_open() || !virtqueue.is_new() {
                virtqueue.leave_bookmark()?;
            }
            virtqueue.log_used_ring();
            hand_over.on_ring_stop(&virtqueue);
            if !self.is_running() {
                hand_over.on_stop(std::mem::take(&mut self.has_met_outage), self.wants_log());
                // QEMU stops reading it now.
                self.set_log(None);
            }
        }
        Ok(self.queues[usize::from(index.0)].base)
    }

    fn take_queue(
        &mut self,
        index: QueueIndex,
        finishes: bool,
    ) -> anyhow::Result<Option<Virtqueue>> {
        let setup = &mut self.queues[usize::from(index.0)];
        let stopped = setup.is_running.then(|| self.workers.stop(index, finishes)).transpose()?;
        (setup.is_running, setup.kick) = (false, None);
        Ok(stopped.map(|(virtqueue, was_cut_short)| {
            setup.base = virtqueue.base();
            self.has_met_outage |= was_cut_short;
            virtqueue
        }))
    }

    /// Stops every queue.
    pub fn reset(&mut self) -> anyhow::Result<()> {
        let running =
            (0..self.config.queues).filter(|&index| self.queues[usize::from(index)].is_running);
        running.for_each(|index| {
            self.workers.change(QueueIndex(index), |virtqueue| virtqueue.is_enabled = false)
        });
        (0..self.config.queues).try_for_each(|index| self.drop_queue(index.into()))?;
        self.queues.iter_mut().for_each(|setup| setup.base = Wrapping(0));
        self.inflight = None;
        if let Some(hand_over) = &self.hand_over {
            lock(hand_over).close();
        }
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
        self.workers.set_memory(GuestMemory::default());
        self.workers.set_log(None, false);
    }
}
