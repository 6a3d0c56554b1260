//! Memory that a NIC may read and write.
//!
//! Only a [`Memory`] is ever registered, and nothing holds a slice of one. So whatever a work
//! request or a peer makes the NIC do with a key, it cannot break an assumption of Rust's.

use std::io;
use std::sync::Arc;

use log::Level;
use rustix::mm::{MprotectFlags, mprotect};
use zcstore_os::{Doing, Memory, MemoryFile, describe_pages};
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

    /// The device that it is on.
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }
}

/// What registered memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A queue's requests and replies.
    Messages,
    /// Payload on its way to or from a volume.
    Staging,
    /// A memory volume.
    Volume,
    /// An initiator's region.
    Region,
}

impl Purpose {
    /// Some PCIe hosts reach line rate only with relaxed ordering. It is safe for payload, since nobody
    /// looks at that before a later completion, and a completion makes all earlier data visible.
    fn ordering(self) -> u32 {
        if self == Self::Messages { 0 } else { sys::IBV_ACCESS_RELAXED_ORDERING }
    }

    /// Those that come and go with queues and pushed writes would flood the log.
    fn log_as(self) -> (Level, &'static str) {
        match self {
            Self::Messages => (Level::Debug, "messages"),
            Self::Staging => (Level::Debug, "staging"),
            Self::Volume => (Level::Info, "a volume"),
            Self::Region => (Level::Info, "a region"),
        }
    }
}

/// Memory that this domain's own work requests can use. No peer can.
pub struct Registration {
    pub(crate) mr: Owned<sys::ibv_mr>,
    key: u32,
    memory: Memory,
    domain: Arc<Domain>,
}

impl Registration {
    /// Pins and registers all of `memory`.
    pub fn new(domain: &Arc<Domain>, memory: Memory, purpose: Purpose) -> io::Result<Self> {
        Self::with_access(domain, memory, purpose, sys::IBV_ACCESS_LOCAL_WRITE)
    }

    fn with_access(
        domain: &Arc<Domain>,
        memory: Memory,
        purpose: Purpose,
        access: u32,
    ) -> io::Result<Self> {
        let (library, name, bytes) = (domain.device.library, domain.device.name(), memory.bytes());
        let register = |access: u32| {
            let verb = format_args!("ibv_reg_mr({name}, {bytes} bytes, access {access:#x})");
            // SAFETY: the domain and the mapping are alive, and stay so while this holds them.
            unsafe {
                let mr = library.ibv_reg_mr(
                    domain.pd.as_ptr(),
                    memory.as_ptr().cast(),
                    bytes,
                    access as _,
                );
                Owned::new(mr, library.ibv_dereg_mr, verb).map(|mr| (mr, access))
            }
        };
        // A library or a driver from before relaxed ordering refuses the flag.
        let registered =
            register(access | purpose.ordering()).or_else(|error| match error.kind() {
                io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported => register(access),
                _ => Err(error),
            });
        let (mr, access) = registered.map_err(|error| blame_memlock(error, bytes))?;
        let (level, what) = purpose.log_as();
        let ordering =
            if access & sys::IBV_ACCESS_RELAXED_ORDERING == 0 { "strict" } else { "relaxed" };
        log::log!(
            level,
            "registered {bytes} bytes for {what} with {name}, with {ordering} ordering, on {}",
            describe_pages(memory.as_ptr())
        );
        // SAFETY: the region is alive, and its keys never change.
        let key = unsafe { (*mr.as_ptr()).lkey };
        Ok(Self { mr, key, memory, domain: domain.clone() })
    }

    /// Where it is valid.
    pub fn domain(&self) -> &Arc<Domain> {
        &self.domain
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
#[derive(Clone, Copy, PartialEq, Eq)]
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
        let registration =
            Registration::with_access(domain, Memory::shared(file)?, Purpose::Region, access)?;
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
        let registration = Registration::with_access(domain, memory, Purpose::Staging, access)?;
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
