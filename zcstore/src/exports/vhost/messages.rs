//! What each of the front end's messages does to the device.

use std::fs::File;
use std::io;
use std::num::Wrapping;
use std::sync::Arc;

use anyhow::anyhow;
use vhost::VhostUserMemoryRegionBase;
use vhost::vhost_user::message::{
    VhostTransferStateDirection, VhostTransferStatePhase, VhostUserConfigFlags, VhostUserInflight,
    VhostUserLog, VhostUserMemoryRegion, VhostUserShMemConfig, VhostUserSharedMsg,
    VhostUserSingleMemoryRegion, VhostUserVringAddrFlags, VhostUserVringState,
};
use vhost::vhost_user::{
    Error, GpuBackend, Result, VhostUserBackendReqHandlerMut,
    VhostUserProtocolFeatures as Protocol, VhostUserVirtioFeatures,
};

use super::chain::MAX_QUEUE_SIZE;
use super::config::Features;
use super::device::Device;
use super::dirty_log::DirtyLog;
use super::inflight::InflightArea;
use super::memory::FrontendAddress;
use super::memory_table::MAX_REGIONS;
use super::vring::Addresses;

const NO_DEVICE_STATE: Error = Error::InvalidOperation("the device has no state to transfer");
const NOT_A_DISKS: Error = Error::InvalidOperation("the message is for another kind of device");

/// A message that has failed, and whose sender has been told if it asked to be.
fn refused(why: anyhow::Error) -> Error {
    Error::ReqHandlerError(io::Error::other(format!("{why:#}")))
}

/// A message that has failed without the reply that its sender waits for.
fn unanswered(why: anyhow::Error) -> Error {
    Error::SocketError(io::Error::other(format!("{why:#}")))
}

fn check_size(size: u32) -> anyhow::Result<u16> {
    let size = u16::try_from(size).ok().filter(|it| it.is_power_of_two() && *it <= MAX_QUEUE_SIZE);
    size.ok_or_else(|| anyhow!("a queue's size is a power of two, up to {MAX_QUEUE_SIZE}"))
}

impl VhostUserBackendReqHandlerMut for Device {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        self.reset_device()
    }

    fn reset_device(&mut self) -> Result<()> {
        self.reset().map_err(refused)
    }

    fn get_features(&mut self) -> Result<u64> {
        let mut features = VhostUserVirtioFeatures::PROTOCOL_FEATURES;
        features.set(VhostUserVirtioFeatures::LOG_ALL, self.hand_over.is_some());
        Ok(Features::offered(&self.disk.geometry()).0 | features.bits())
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        Device::set_features(self, Features(features));
        Ok(())
    }

    fn get_protocol_features(&mut self) -> Result<Protocol> {
        let log = if self.hand_over.is_some() { Protocol::LOG_SHMFD } else { Protocol::empty() };
        Ok(log
            | Protocol::MQ
            | Protocol::REPLY_ACK
            | Protocol::BACKEND_REQ
            | Protocol::CONFIG
            | Protocol::INFLIGHT_SHMFD
            | Protocol::CONFIGURE_MEM_SLOTS)
    }

    fn set_protocol_features(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn get_queue_num(&mut self) -> Result<u64> {
        Ok(self.config.queues.into())
    }

    fn get_config(&mut self, offset: u32, size: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        let geometry = self.disk.geometry();
        if offset == 0 {
            self.known_capacity = Some(geometry.capacity);
        }
        let space = self.config.space(&geometry).into_iter().chain(std::iter::repeat(0));
        Ok(space.skip(offset as usize).take(size as usize).collect())
    }

    fn set_config(&mut self, _: u32, _: &[u8], _: VhostUserConfigFlags) -> Result<()> {
        Err(refused(anyhow!("the device's configuration cannot be written")))
    }

    fn get_max_mem_slots(&mut self) -> Result<u64> {
        Ok(MAX_REGIONS as u64)
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _: Option<bool>,
    ) -> Result<Option<Vec<VhostUserMemoryRegionBase>>> {
        self.change_memory(|table, disk| table.replace(disk, regions, &files)).map_err(refused)?;
        Ok(None)
    }

    fn add_mem_region(
        &mut self,
        region: &VhostUserSingleMemoryRegion,
        file: File,
        _: Option<bool>,
    ) -> Result<Option<VhostUserMemoryRegionBase>> {
        self.change_memory(|table, disk| table.add(disk, region, &file)).map_err(refused)?;
        Ok(None)
    }

    fn remove_mem_region(&mut self, region: &VhostUserSingleMemoryRegion) -> Result<()> {
        self.change_memory(|table, _| table.remove(region)).map_err(refused)
    }

    fn get_inflight_fd(&mut self, wanted: &VhostUserInflight) -> Result<(VhostUserInflight, File)> {
        InflightArea::create(wanted).map_err(|it| unanswered(it.into()))
    }

    fn set_inflight_fd(&mut self, layout: &VhostUserInflight, file: File) -> Result<()> {
        // Going on without it would answer some requests twice, or never.
        let area = InflightArea::open(layout, file)
            .map_err(|it| unanswered(anyhow!("cannot use the in-flight area: {it}")))?;
        self.inflight = Some(area);
        Ok(())
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        check_size(size)
            .and_then(|size| self.change_queue(index, |it| it.size = Some(size)))
            .map_err(refused)
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _: VhostUserVringAddrFlags,
        descriptors: u64,
        used: u64,
        available: u64,
        _: u64,
    ) -> Result<()> {
        let [descriptors, available, used] = [descriptors, available, used].map(FrontendAddress);
        self.change_queue(index, |it| {
            it.addresses = Some(Addresses { descriptors, available, used })
        })
        .map_err(refused)
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        self.change_queue(index, |it| it.base = Wrapping(base as u16)).map_err(refused)
    }

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        self.stop_queue(index)
            .map(|base| VhostUserVringState::new(index, base.0.into()))
            .map_err(unanswered)
    }

    fn set_vring_kick(&mut self, index: u8, kick: Option<File>) -> Result<()> {
        let kick =
            kick.ok_or_else(|| refused(anyhow!("a queue needs an eventfd to be kicked through")))?;
        // A queue that is running starts anew, with this one.
        self.drop_queue(index.into())
            .and_then(|()| self.change_queue(index.into(), |it| it.kick = Some(kick.into())))
            .map_err(refused)
    }

    fn set_vring_call(&mut self, index: u8, call: Option<File>) -> Result<()> {
        self.change_queue(index.into(), |it| it.signals.call = call.map(Arc::new)).map_err(refused)
    }

    fn set_vring_err(&mut self, index: u8, error: Option<File>) -> Result<()> {
        self.change_queue(index.into(), |it| it.signals.error = error.map(Arc::new))
            .map_err(refused)
    }

    fn set_vring_enable(&mut self, index: u32, is_enabled: bool) -> Result<()> {
        self.change_queue(index, |setup| setup.is_disabled = !is_enabled).map_err(refused)?;
        self.on_all_started();
        Ok(())
    }

    fn set_log_base(&mut self, layout: &VhostUserLog, file: File) -> Result<()> {
        let log = DirtyLog::open(layout, file)
            .map_err(|why| unanswered(anyhow!("cannot use the dirty log: {why}")))?;
        self.set_log(Some(log));
        Ok(())
    }

    fn set_device_state_fd(
        &mut self,
        _: VhostTransferStateDirection,
        _: VhostTransferStatePhase,
        _: File,
    ) -> Result<Option<File>> {
        Err(NO_DEVICE_STATE)
    }

    fn check_device_state(&mut self) -> Result<()> {
        Err(NO_DEVICE_STATE)
    }

    fn set_gpu_socket(&mut self, _: GpuBackend) -> Result<()> {
        Err(NOT_A_DISKS)
    }

    fn get_shared_object(&mut self, _: VhostUserSharedMsg) -> Result<File> {
        Err(NOT_A_DISKS)
    }

    fn get_shmem_config(&mut self) -> Result<VhostUserShMemConfig> {
        Err(NOT_A_DISKS)
    }
}
