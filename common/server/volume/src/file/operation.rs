//! A job together with its further segments.

use std::sync::Arc;

use zcstore_os::{DiskIo, DiskIoKind, ScatterList};
use zcstore_protocol::Operation;

use crate::VolumeIo;

pub struct FileOperation {
    /// Its first segment.
    pub job: VolumeIo,
    /// The buffers of all its segments, if it has several.
    pub pieces: Option<Arc<ScatterList>>,
    /// The length of them all.
    pub bytes: u32,
}

impl FileOperation {
    /// A read or a write, as an io_uring takes it.
    #[inline]
    pub fn transfer(&self) -> Option<DiskIo> {
        let VolumeIo { operation, is_forced, memory, memory_offset, offset, bytes, .. } = self.job;
        let kind = match operation {
            Operation::Read => DiskIoKind::Read,
            Operation::Write if is_forced => DiskIoKind::SyncedWrite,
            Operation::Write => DiskIoKind::Write,
            _ => return None,
        };
        Some(DiskIo {
            kind,
            never_waits: false,
            memory: memory.into(),
            memory_offset,
            file_offset: offset.0,
            bytes,
        })
    }
}
