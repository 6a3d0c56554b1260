//! The export's main thread.

use std::fs;
use std::io;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use zcstore_cli::exit_at_once;
use zcstore_client::{Disk, DiskStatus};
use zcstore_os::MemoryFile;
use zcstore_ublk::{Device, DeviceId, Driver, Limits, Queue};
use zcstore_worker::Stop;

use super::device::{create, limits_of, recover, remove};
use super::in_use::is_in_use;
use super::name::Name;
use super::worker::Workers;
use crate::exports::counters::Counters;

/// Each queue has a buffer for each request that it can have in flight.
const DEPTH: u16 = 128;
const MAX_TRANSFER: u32 = 256 << 10;
/// How often the volume's size is looked at.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// Before Linux 6.15, only a request's timeout shows that a server with a full queue has died. A timeout
/// does nothing else, so a short one costs nothing.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

/// What the flags say about a new device. One that is recovered stays as it is.
pub struct Settings<'a> {
    pub name: &'a Name,
    pub id: Option<DeviceId>,
    pub queues: u16,
    pub cpus: &'a [usize],
    pub logical_block_size: u32,
}

pub struct Export<'a> {
    driver: &'a mut Driver,
    device: Device,
    /// Their size is the last that the kernel was told of, or that there was a warning about.
    limits: Limits,
    workers: Workers,
    disk: &'a Disk,
}

impl<'a> Export<'a> {
    /// Returns once the block device is being served.
    pub fn start(
        driver: &'a mut Driver,
        disk: &'a Disk,
        settings: &Settings,
        left_behind: Option<Device>,
        counters: &Arc<Counters>,
    ) -> anyhow::Result<Self> {
        let add =
            || driver.add(settings.id, settings.queues, DEPTH, MAX_TRANSFER, settings.name.label());
        let device = left_behind
            .map_or_else(add, Ok)
            .context("cannot add a ublk device, which takes CAP_SYS_ADMIN")?;
        let mut start = || {
            let buffers = MemoryFile::create("zcstore-ublk", Queue::memory_bytes(&device))?;
            let buffers = disk.lend_file(&buffers, 0, buffers.bytes() as u64)?;
            // Writeback must not have to wait for a page to be allocated.
            buffers.mapping().0.fault_in()?;
            let mut workers = Workers::prepare(disk, &device, &buffers, settings.cpus, counters)?;
            settings.name.publish(device.id).context("cannot leave the device's name for udev")?;
            let limits = match left_behind {
                Some(_) => recover(driver, &device, &mut workers)?,
                None => create(
                    driver,
                    &device,
                    &mut workers,
                    limits_of(disk, settings.logical_block_size),
                )?,
            };
            anyhow::Ok((workers, limits))
        };
        let (workers, limits) = start().inspect_err(|_| {
            if left_behind.is_none() {
                // The first error is the one to report.
                let _ = remove(driver, &device);
            }
        })?;
        // Without it, a successor may wait for the default of 30 s.
        let _ = fs::write(
            format!("/sys/block/{}/queue/io_timeout", device.id.name()),
            REQUEST_TIMEOUT.as_millis().to_string(),
        );
        Ok(Self { driver, device, limits, workers, disk })
    }

    pub fn id(&self) -> DeviceId {
        self.device.id
    }

    /// Serves until stopped.
    pub fn run(mut self, stop: &Stop) -> anyhow::Result<()> {
        while !stop.is_requested() && !self.workers.have_ended() {
            self.follow_growth();
            stop.event().wait(Some(CHECK_INTERVAL));
        }
        let (id, status) = (self.device.id, self.disk.status());
        // No successor can serve a volume that has been given up.
        if stop.is_requested() && !matches!(status, DiskStatus::Ended(_)) && is_in_use(id) {
            log::warn!(
                "{} is in use, so it stays, and its requests wait for `zcstore ublk --recover`",
                id.path().display()
            );
            // To the kernel and the successor, this is the same as a kill.
            exit_at_once(ExitCode::SUCCESS);
        }
        // The workers end by themselves if one has failed, or if another program has stopped the device.
        if !self.workers.have_ended() {
            self.driver.stop(id).context("cannot stop the device")?;
        }
        self.workers.join()?;
        remove(self.driver, &self.device)
    }

    fn follow_growth(&mut self) {
        let Limits { bytes, .. } = limits_of(self.disk, self.limits.logical_block_size);
        if bytes <= self.limits.bytes {
            return;
        }
        self.limits.bytes = bytes;
        let path = self.device.id.path();
        let resized = match self.device.can_resize {
            true => self.driver.resize(self.device.id, bytes),
            false => Err(io::Error::other("that takes Linux 6.16")),
        };
        match resized {
            Ok(()) => log::info!("{} has grown to {bytes} bytes", path.display()),
            Err(error) => log::warn!(
                "the volume has grown to {bytes} bytes, and {} cannot grow while it exists: {error}. Unmount it, and restart the export",
                path.display()
            ),
        }
    }
}
