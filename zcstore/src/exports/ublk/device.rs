//! The block device: finding, creating, recovering and removing it.

use std::io::ErrorKind;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use zcstore_client::Disk;
use zcstore_ublk::{Device, DeviceId, Driver, Limits, State};

use super::name::Name;
use super::worker::Workers;

const RECOVERY_TIMEOUT: Duration = Duration::from_secs(60);

/// The device of an earlier export of this name, which must have ended.
pub fn find_left_behind(
    driver: &mut Driver,
    name: &Name,
    id: Option<DeviceId>,
) -> anyhow::Result<Option<Device>> {
    let mut found = None;
    for device in driver.devices().context("cannot list the ublk devices")? {
        let path = device.id.path();
        match (device.label == name.label(), id.map(|it| it == device.id)) {
            // It was killed before it started the device, or after it stopped it.
            (true, _) if device.state == State::Dead => remove(driver, &device)?,
            (true, Some(false)) => bail!(
                "the export '{name}' has {}; leave --id out, or give another --name",
                path.display()
            ),
            (true, _) => found = Some(device),
            (false, Some(true)) => bail!(
                "{} is not the device of an export called '{name}'; check --name, or choose another --id",
                path.display()
            ),
            (false, _) => {}
        }
    }
    Ok(found)
}

/// Whether an export of this name has a device whose users need a successor. In doubt, it has.
pub fn has_live_device(driver: &mut Driver, name: &Name) -> bool {
    let is_ours = |device: &Device| device.label == name.label() && device.state != State::Dead;
    driver.devices().map_or(true, |devices| devices.iter().any(is_ours))
}

/// Another program may have removed it already, and given its id to another device.
pub fn remove(driver: &mut Driver, &Device { id, label, .. }: &Device) -> anyhow::Result<()> {
    if !driver.devices()?.iter().any(|it| (it.id, it.label) == (id, label)) {
        return Ok(());
    }
    Name::withdraw(id);
    driver.remove(id).with_context(|| format!("cannot remove {}", id.path().display()))
}

pub fn limits_of(disk: &Disk, logical_block_size: u32) -> Limits {
    let geometry = disk.geometry();
    Limits {
        bytes: geometry.capacity - geometry.capacity % u64::from(logical_block_size),
        logical_block_size,
        // A file system would take a larger one for its own block size, and could then not be mounted.
        physical_block_size: (geometry.block_size as u32)
            .next_power_of_two()
            .clamp(logical_block_size, 4096),
        read_only: geometry.read_only,
    }
}

pub fn create(
    driver: &mut Driver,
    device: &Device,
    workers: &mut Workers,
    limits: Limits,
) -> anyhow::Result<Limits> {
    ensure!(limits.bytes > 0, "the volume is smaller than one sector");
    driver.set_limits(device, limits).context("cannot set the device's limits")?;
    workers.serve(device.id)?;
    driver.start(device.id).context("cannot start the device")?;
    Ok(limits)
}

/// The disk is open by now, so the predecessor's requests have been fenced before the kernel reissues them.
pub fn recover(
    driver: &mut Driver,
    device: &Device,
    workers: &mut Workers,
) -> anyhow::Result<Limits> {
    let (limits, start) = (driver.limits(device.id)?, Instant::now());
    while let Err(error) = driver.start_recovery(device.id) {
        if error.kind() != ErrorKind::ResourceBusy || start.elapsed() > RECOVERY_TIMEOUT {
            return Err(error).context("the kernel does not let the device be recovered");
        }
        thread::sleep(Duration::from_millis(10));
    }
    workers.serve(device.id)?;
    driver.end_recovery(device.id).context("cannot recover the device")?;
    log::info!("recovered {}", device.id.path().display());
    Ok(limits)
}
