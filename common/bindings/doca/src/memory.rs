//! Memory maps, and the buffers that tasks name.
//!
//! A map of our own covers a [`Memory`] or a lent region, never a Rust allocation, and an imported
//! one has addresses that mean nothing here and are only ever handed back to the SDK.

use std::ffi::c_void;
use std::io;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use log::Level;
use zcstore_doca_sys as sys;
use zcstore_os::{Memory, RegionAddress, describe_pages};

use crate::Device;
use crate::handle::{Handle, copy_blob};

pub const LOCAL: u32 = sys::DOCA_ACCESS_FLAG_LOCAL_READ_WRITE;
pub const PCI: u32 = sys::DOCA_ACCESS_FLAG_PCI_READ_WRITE;
pub const RDMA: u32 = sys::DOCA_ACCESS_FLAG_RDMA_READ | sys::DOCA_ACCESS_FLAG_RDMA_WRITE;

/// A range of memory that a device can reach.
pub struct Map {
    /// A map counts its buffers without locking. They are taken and returned only in set-up.
    handle: Mutex<Handle<sys::doca_mmap>>,
    start: *mut c_void,
    bytes: usize,
    device: Arc<Device>,
    _pages: Option<Box<dyn Send + Sync>>,
}

// SAFETY: every call that changes the map holds its lock, and `start` is never dereferenced.
unsafe impl Send for Map {}
// SAFETY: as above.
unsafe impl Sync for Map {}

impl Map {
    /// Registers memory for this process's own tasks, and logs that at `level`. No peer can reach it.
    pub fn local(device: &Arc<Device>, memory: Memory, level: Level) -> io::Result<Arc<Self>> {
        Self::of_memory(device, memory, LOCAL).inspect(|it| it.log_pages(level))
    }

    pub(crate) fn of_memory(
        device: &Arc<Device>,
        memory: Memory,
        access: u32,
    ) -> io::Result<Arc<Self>> {
        Self::register(device, (memory.as_ptr(), memory.bytes()), access, Box::new(memory))
    }

    /// On the host: registers a region, and returns the blob that lets the DPU import it.
    pub fn lend(device: &Arc<Device>, region: RegionAddress) -> io::Result<(Arc<Self>, Vec<u8>)> {
        let map = Self::register(device, region.range(), LOCAL | PCI | RDMA, Box::new(region))?;
        map.log_pages(Level::Info);
        let device = device.handle.as_ptr();
        // SAFETY: the map has started on this device, and the blob lives as long as the map.
        let blob = unsafe {
            copy_blob(|blob, length| {
                call!(doca_mmap_export_pci(map.lock().as_ptr(), device, blob, length))
            })?
        };
        Ok((map, blob))
    }

    fn register(
        device: &Arc<Device>,
        (start, bytes): (*mut u8, usize),
        access: u32,
        pages: Box<dyn Send + Sync>,
    ) -> io::Result<Arc<Self>> {
        // SAFETY: the map is configured before it starts, and holds its device and its pages.
        unsafe {
            let handle = create!(doca_mmap_create(), doca_mmap_destroy)?;
            call!(doca_mmap_add_dev(handle.as_ptr(), device.handle.as_ptr()))?;
            call!(doca_mmap_set_memrange(handle.as_ptr(), start.cast(), bytes))?;
            call!(doca_mmap_set_permissions(handle.as_ptr(), access))?;
            call!(doca_mmap_start(handle.as_ptr()))?;
            let (handle, device) = (handle.into(), device.clone());
            Ok(Arc::new(Self { handle, start: start.cast(), bytes, device, _pages: Some(pages) }))
        }
    }

    /// Imports a peer's map, which must have at least `bytes`.
    pub fn import(device: &Arc<Device>, blob: &[u8], bytes: u64) -> io::Result<Arc<Self>> {
        let refused = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
        let (mut start, mut length) = (null_mut(), 0);
        // SAFETY: the SDK checks the blob and copies what it needs, and the map holds its device.
        let handle = unsafe {
            let (blob, size, device) = (blob.as_ptr().cast(), blob.len(), device.handle.as_ptr());
            let handle = create!(
                doca_mmap_create_from_export(null(), blob, size, device),
                doca_mmap_destroy
            )
            .map_err(|error| refused(format!("lent memory that cannot be imported ({error})")))?;
            call!(doca_mmap_get_memrange(handle.as_ptr(), &mut start, &mut length))?;
            handle
        };
        if (length as u64) < bytes {
            return Err(refused(format!("lent a map of {length} bytes as one of {bytes}")));
        }
        let (handle, device) = (handle.into(), device.clone());
        Ok(Arc::new(Self { handle, start, bytes: length, device, _pages: None }))
    }

    /// On the DPU: returns the blob that lets a target reach this imported map by RDMA.
    pub fn export_rdma(&self) -> io::Result<Vec<u8>> {
        let (map, device) = (self.lock(), self.device.handle.as_ptr());
        // SAFETY: the map is on this device, and the blob lives as long as the map.
        unsafe {
            copy_blob(|blob, length| {
                call!(doca_mmap_export_rdma(map.as_ptr(), device, blob, length))
            })
        }
    }

    fn log_pages(&self, level: Level) {
        let (bytes, name) = (self.bytes, self.device.info().name());
        log::log!(
            level,
            "registered {bytes} bytes with {name}, on {}",
            describe_pages(self.start.cast())
        );
    }

    /// Whether this is a map of `memory`.
    pub fn covers(&self, memory: &Memory) -> bool {
        (self.start.cast(), self.bytes) == (memory.as_ptr(), memory.bytes())
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Handle<sys::doca_mmap>> {
        self.handle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for Map {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Map").field("bytes", &self.bytes).finish_non_exhaustive()
    }
}

/// Buffers on one map, taken once. Each has a fixed extent, and a window that moves inside it.
pub struct Buffers {
    buffers: Vec<*mut sys::doca_buf>,
    inventory: Handle<sys::doca_buf_inventory>,
    /// How far apart the extents start, and how long each is.
    stride: usize,
    extent: usize,
    pub map: Arc<Map>,
}

impl Buffers {
    /// `count` buffers that share the map out between them.
    pub fn side_by_side(map: Arc<Map>, count: usize) -> io::Result<Self> {
        let extent = map.bytes / count;
        Self::new(map, count, extent, extent)
    }

    /// `count` buffers that each span the whole map.
    pub fn overlaid(map: Arc<Map>, count: usize) -> io::Result<Self> {
        let extent = map.bytes;
        Self::new(map, count, 0, extent)
    }

    fn new(map: Arc<Map>, count: usize, stride: usize, extent: usize) -> io::Result<Self> {
        // SAFETY: both constructors keep every extent inside the map, whose lock is held.
        unsafe {
            let inventory = create!(doca_buf_inventory_create(count), doca_buf_inventory_destroy)?;
            call!(doca_buf_inventory_start(inventory.as_ptr()))?;
            let mut all =
                Self { buffers: Vec::with_capacity(count), inventory, stride, extent, map };
            for index in 0..count {
                let (start, mut buffer) =
                    (all.map.start.wrapping_byte_add(index * stride), null_mut());
                let (inventory, map) = (all.inventory.as_ptr(), all.map.lock());
                call!(doca_buf_inventory_buf_get_by_args(
                    inventory,
                    map.as_ptr(),
                    start,
                    extent,
                    start,
                    0,
                    &mut buffer
                ))?;
                all.buffers.push(buffer);
            }
            Ok(all)
        }
    }

    /// A buffer as a task's source: it gives the `bytes` at `offset` of its extent.
    #[inline]
    pub fn source(
        &self,
        index: usize,
        offset: u64,
        bytes: usize,
    ) -> io::Result<*mut sys::doca_buf> {
        self.window(index, offset, bytes, bytes)
    }

    /// A buffer as a task's destination: it takes up to `bytes` after an empty window at `offset`.
    #[inline]
    pub fn destination(
        &self,
        index: usize,
        offset: u64,
        bytes: usize,
    ) -> io::Result<*mut sys::doca_buf> {
        self.window(index, offset, 0, bytes)
    }

    #[inline]
    fn window(
        &self,
        index: usize,
        offset: u64,
        length: usize,
        reach: usize,
    ) -> io::Result<*mut sys::doca_buf> {
        // The SDK checks nothing here.
        if offset.checked_add(reach as u64).is_none_or(|end| end > self.extent as u64) {
            return Err(io::Error::other("a window lies outside its buffer"));
        }
        let (buffer, start) = (self.buffers[index], index * self.stride + offset as usize);
        // SAFETY: the buffer is ours, and the window was checked just above.
        unsafe {
            call!(doca_buf_set_data(buffer, self.map.start.wrapping_byte_add(start), length))?
        };
        Ok(buffer)
    }

    /// How long a buffer's window is now.
    #[inline]
    pub fn filled(&self, index: usize) -> io::Result<usize> {
        let mut length = 0;
        // SAFETY: the buffer is ours.
        unsafe { call!(doca_buf_get_data_len(self.buffers[index], &mut length))? };
        Ok(length)
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        let _counting = self.map.lock();
        for &buffer in &self.buffers {
            // SAFETY: every context that used the buffer held us until it was idle.
            unsafe { sys::doca_buf_dec_refcount(buffer, null_mut()) };
        }
    }
}
