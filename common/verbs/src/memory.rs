//! Memory that a NIC may read and write.
//!
//! Only a [`Memory`] is ever registered, and nothing holds a slice of one. So whatever a work
//! request or a peer makes the NIC do with a key, it cannot break an assumption of Rust's.

use std::io;
use std::sync::Arc;

use rustix::mm::{MprotectFlags, mprotect};
use zcstore_os::{Doing, Memory, MemoryFile};
use zcstore_verbs_sys as sys;

use crate::Device;
use crate::device::Owned;
use crate::error::blame_memlock;

/// A protection domain: its queue pairs can use its registrations, and no others.
pub struct Domain {
    pub(crate) pd: Owned<sys::ibv_pd>,
    pub(crate) device: Arc<Device>,
}

impl Domain {
    /// A new one on `device`.
    pub fn new(device: &Arc<Device>) -> io::Result<Arc<Self>> {
        let Device { context, library, .. } = &**device;
        let verb = format_args!("ibv_alloc_pd({})", device.name());
        // SAFETY: the context is open, and stays so while the domain holds the device.
        let pd = unsafe {
            Owned::new(library.ibv_alloc_pd(context.as_ptr()), library.ibv_dealloc_pd, verb)?
        };
        Ok(Arc::new(Self { pd, device: device.clone() }))
    }
}

/// Memory that this domain's own work requests can use. No peer can.
pub struct Registration {
    pub(crate) mr: Owned<sys::ibv_mr>,
    key: u32,
    memory: Memory,
    _domain: Arc<Domain>,
}

impl Registration {
    /// Pins and registers all of `memory`.
    pub fn new(domain: &Arc<Domain>, memory: Memory) -> io::Result<Self> {
        Self::with_access(domain, memory, sys::IBV_ACCESS_LOCAL_WRITE)
    }

    fn with_access(domain: &Arc<Domain>, memory: Memory, access: u32) -> io::Result<Self> {
        let (library, bytes) = (domain.device.library, memory.bytes());
        let verb =
            format_args!("ibv_reg_mr({}, {bytes} bytes, access {access:#x})", domain.device.name());
        // SAFETY: the domain and the mapping are alive, and stay so while this holds them.
        let mr = unsafe {
            let mr =
                library.ibv_reg_mr(domain.pd.as_ptr(), memory.as_ptr().cast(), bytes, access as _);
            Owned::new(mr, library.ibv_dereg_mr, verb)
        };
        let mr = mr.map_err(|error| blame_memlock(error, bytes))?;
        // SAFETY: the region is alive, and its keys never change.
        let key = unsafe { (*mr.as_ptr()).lkey };
        Ok(Self { mr, key, memory, _domain: domain.clone() })
    }

    /// What is registered.
    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Describes a part of it to the NIC.
    ///
    /// # Panics
    ///
    /// If the part is outside.
    #[inline]
    pub(crate) fn element(&self, offset: u64, length: u32) -> sys::ibv_sge {
        let span = self.memory.span(offset, length as usize).expect("work stays inside its memory");
        sys::ibv_sge { addr: span.as_ptr().expose_provenance() as u64, length, lkey: self.key }
    }
}

/// Where a peer's memory is, and the key to it.
#[derive(Clone, Copy)]
pub struct Remote {
    /// In the peer's address space.
    pub address: u64,
    /// Valid on the peer's queue pairs of one domain.
    pub key: u32,
}

impl Remote {
    /// The same memory, further on. Its owner's NIC checks that this is still inside.
    #[inline]
    pub fn at(self, offset: u64) -> Self {
        Self { address: self.address.wrapping_add(offset), ..self }
    }
}

/// What a peer's RDMA operations may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerAccess {
    /// Nothing.
    None,
    /// Only write.
    Write,
    /// Both.
    ReadWrite,
}

impl PeerAccess {
    pub(crate) fn flags(self) -> u32 {
        match self {
            Self::None => 0,
            Self::Write => sys::IBV_ACCESS_REMOTE_WRITE,
            Self::ReadWrite => sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE,
        }
    }
}

/// A file's pages, which the peers of this domain can reach and this process cannot.
pub struct Exposed(pub(crate) Registration);

impl Exposed {
    /// Registers `file`, and then takes away the mapping's permissions: the NIC goes by the pinned
    /// pages, and any touch by our CPU would now fault.
    pub fn new(domain: &Arc<Domain>, file: &MemoryFile, peers: PeerAccess) -> io::Result<Self> {
        let access = sys::IBV_ACCESS_LOCAL_WRITE | peers.flags();
        let registration = Registration::with_access(domain, Memory::shared(file)?, access)?;
        let memory = &registration.memory;
        // SAFETY: this is the mapping's only handle, and this type never lets it out or uses it.
        unsafe { mprotect(memory.as_ptr().cast(), memory.mapped_bytes(), MprotectFlags::empty()) }
            .doing("lock ourselves out of a region")?;
        Ok(Self(registration))
    }

    /// Whether the file is borrowed.
    pub fn is_borrowed(&self) -> bool {
        self.0.memory.is_borrowed()
    }

    /// What a peer needs to reach its first byte.
    pub fn remote(&self) -> Remote {
        // SAFETY: the region is alive, and its keys never change.
        let key = unsafe { (*self.0.mr.as_ptr()).rkey };
        Remote { address: self.0.memory.as_ptr().addr() as u64, key }
    }
}

/// Memory behind a type 2 window. Once [bound](crate::WorkQueues::bind), that one queue pair's
/// peer can write it, and nobody can read it. Dropping it revokes that before the memory goes.
pub struct Window {
    pub(crate) mw: Owned<sys::ibv_mw>,
    pub(crate) registration: Registration,
    key: u32,
}

impl Window {
    /// Pins `memory`, with no access for any peer yet.
    pub fn new(domain: &Arc<Domain>, memory: Memory) -> io::Result<Self> {
        let access = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_MW_BIND;
        let registration = Registration::with_access(domain, memory, access)?;
        // SAFETY: the context is open, and its table never changes.
        let table = unsafe { (*domain.device.context.as_ptr()).ops };
        let (allocate, free) =
            table.alloc_mw.zip(table.dealloc_mw).ok_or(io::ErrorKind::Unsupported)?;
        let verb = format_args!("ibv_alloc_mw({})", domain.device.name());
        // SAFETY: the registration holds the domain, and outlives the window.
        let mw =
            unsafe { Owned::new(allocate(domain.pd.as_ptr(), sys::IBV_MW_TYPE_2), free, verb)? };
        // SAFETY: the window is alive.
        let key = unsafe { (*mw.as_ptr()).rkey };
        // A binding brings its own low byte, which must differ from the last.
        Ok(Self { mw, registration, key: key ^ 1 })
    }

    /// What is behind it.
    pub fn memory(&self) -> &Memory {
        &self.registration.memory
    }

    /// What the peer needs to reach its first byte.
    pub fn remote(&self) -> Remote {
        Remote { address: self.memory().as_ptr().addr() as u64, key: self.key }
    }
}
