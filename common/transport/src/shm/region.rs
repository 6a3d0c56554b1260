//! How a region travels on a Unix socket: its descriptors, and then a call with its handle.
//!
//! The handle of the initiator's own memory is empty. That of borrowed memory is its offset in its
//! file, and its access lock comes as a second descriptor.

use zcstore_os::{AccessLock, MemoryFile};
use zcstore_protocol::control::Blob;

use super::descriptor_socket::{Delivery, DescriptorSocket};
use crate::{Error, Result};

/// Passes the descriptors, and returns the handle.
pub fn send(socket: &DescriptorSocket, file: &MemoryFile) -> Result<Blob> {
    socket.send_descriptors(&file.descriptors())?;
    Ok(Blob(file.borrowed_offset().into_iter().flat_map(u64::to_le_bytes).collect()))
}

pub fn accept(delivery: Delivery, bytes: u64, handle: &Blob) -> Result<MemoryFile> {
    if handle.0.is_empty() {
        let [file] = delivery.exactly()?;
        return Ok(MemoryFile::accept_allocated(file, bytes)?);
    }
    let ([file, lock], offset) = (delivery.exactly()?, crate::read_blob(handle)?);
    let file = MemoryFile::borrow(file, offset, bytes)?.with_lock(AccessLock::accept(lock)?);
    if file.borrowed_offset() != Some(offset) {
        return Err(Error::peer("lent memory that does not start on a page boundary of its file"));
    }
    Ok(file)
}
