//! An initiator's region, in the forms that back ends know it by.

use std::sync::Arc;

use zcstore_os::{Memory, MemoryFile};
use zcstore_verbs::{Exposed, Remote};

use crate::Result;

/// A region on its way from the relay's channel to its fabric. The relay's own logic has no way to
/// the bytes.
#[derive(Debug)]
pub enum LentRegion {
    /// From the software channel.
    Memfd(MemoryFile),
    /// From the Comch channel.
    #[cfg(feature = "doca")]
    Doca(Arc<zcstore_doca::Map>),
}

impl LentRegion {
    /// The region as every fabric but `doca` needs it.
    pub fn into_memfd(self) -> Result<MemoryFile> {
        match self {
            Self::Memfd(file) => Ok(file),
            #[cfg(feature = "doca")]
            Self::Doca(_) => Err(crate::Error::local("can use only the doca fabric behind Comch")),
        }
    }
}

/// What one end of a fabric holds of a region. A connection's table has one, and each of its
/// queues a clone. Dropping the last unmaps or deregisters the region, which may block.
#[derive(Clone)]
pub enum FabricRegion {
    /// Only the other end reaches into it.
    AtPeer,
    /// It is in this process's address space.
    Mapped(Memory),
    /// It is registered with the relay's RDMA device.
    Exposed(Arc<Exposed>),
    /// The target's key to such a registration.
    Remote(Remote),
    /// It is imported into a DOCA device.
    #[cfg(feature = "doca")]
    Doca(Arc<zcstore_doca::Map>),
}

impl FabricRegion {
    /// Whether this end can reach it, and its memory is not the initiator's own.
    pub fn is_borrowed(&self) -> bool {
        match self {
            Self::Mapped(memory) => memory.is_borrowed(),
            Self::Exposed(exposed) => exposed.is_borrowed(),
            _ => false,
        }
    }

    /// Its memory, if it is mapped.
    pub fn memory(&self) -> Option<Memory> {
        if let Self::Mapped(memory) = self { Some(memory.clone()) } else { None }
    }
}
