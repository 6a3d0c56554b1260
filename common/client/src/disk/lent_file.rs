//! Memory that a disk's user has borrowed from somebody else, and lends on.

use std::io::ErrorKind;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use zcstore_os::{Memory, MemoryFile, Span, Waker};
use zcstore_protocol::{RegionId, limits};

use crate::Error;
use crate::request::Serial;

/// Bytes copied between two looks for a fault. Each page that is found missing costs a mapping.
const COPY_BYTES: usize = 256 << 10;

/// A part of a file in memory, such as a virtual machine's RAM, that has been
/// [lent](crate::Disk::lend_file) to a disk. Clones are handles on the same one.
///
/// It is taken back once every handle has been dropped, and every request that names it has
/// completed.
#[derive(Clone, Debug)]
pub struct LentFile(pub(super) Arc<Borrowed>);

/// A piece of a request's buffer, in a [`LentFile`].
#[derive(Clone, Debug)]
pub struct Segment {
    pub(super) file: Arc<Borrowed>,
    /// In the region, which starts on a page boundary.
    pub(super) offset: u64,
    pub(super) length: usize,
}

#[derive(Debug)]
pub struct Borrowed {
    pub file: MemoryFile,
    pub memory: Memory,
    /// Where the lent part starts in `memory`.
    start: u64,
    /// The connection that has it, and its region's id there, in one word.
    lent_as: AtomicU64,
    /// Why requests cannot use it any more.
    pub failure: OnceLock<Error>,
    /// Its owner has been told that it is lent, so a refusal has to be outlasted.
    pub is_promised: AtomicBool,
    /// Tells one disk's files from another's.
    pub disk: usize,
    connector: Waker,
}

impl LentFile {
    pub(super) fn new(
        fd: BorrowedFd<'_>,
        offset: u64,
        bytes: u64,
        disk: usize,
        connector: Waker,
    ) -> Result<Self, Error> {
        let check_size =
            |bytes| limits::next_region::<()>(&Default::default(), bytes).map_err(Error::invalid);
        check_size(bytes)?;
        let file =
            MemoryFile::borrow(fd.try_clone_to_owned().map_err(Error::resources)?, offset, bytes);
        let file = file.map_err(|error| match error.kind() {
            ErrorKind::InvalidData => Error::Invalid(format!("the caller {error}")),
            _ => {
                Error::Invalid(format!("{bytes} bytes at offset {offset} reach outside their file"))
            }
        })?;
        check_size(file.bytes() as u64)?;
        Ok(Self(Arc::new(Borrowed {
            memory: Memory::shared(&file).map_err(Error::resources)?,
            start: file.bytes() as u64 - bytes,
            file,
            lent_as: AtomicU64::new(u64::MAX),
            failure: OnceLock::new(),
            is_promised: false.into(),
            disk,
            connector,
        })))
    }

    /// How many bytes were lent.
    #[inline]
    pub fn size(&self) -> u64 {
        self.0.memory.bytes() as u64 - self.0.start
    }

    /// The `length` bytes at `offset` of the lent part, if they are inside it.
    #[inline]
    pub fn segment(&self, offset: u64, length: usize) -> Option<Segment> {
        self.span(offset, length)?;
        Some(Segment { file: self.0.clone(), offset: self.0.start + offset, length })
    }

    /// Fills `data` from `offset` of the lent part.
    pub fn read_at(&self, data: &mut [u8], offset: u64) -> Result<(), Error> {
        self.copy(offset, data.len(), |span, part| span.read(&mut data[part]))
    }

    /// Stores `data` at `offset` of the lent part.
    pub fn write_at(&self, data: &[u8], offset: u64) -> Result<(), Error> {
        self.copy(offset, data.len(), |span, part| span.write(&data[part]))
    }

    fn copy(
        &self,
        offset: u64,
        length: usize,
        mut copy: impl FnMut(Span<'_>, Range<usize>),
    ) -> Result<(), Error> {
        self.span(offset, length).ok_or_else(outside)?;
        self.status()?;
        (0..length).step_by(COPY_BYTES).try_for_each(|start| {
            let part = start..length.min(start + COPY_BYTES);
            copy(self.span(offset + start as u64, part.len()).ok_or_else(outside)?, part);
            self.status()
        })
    }

    /// Fails once the memory has vanished. Every request that names it then fails too.
    #[inline]
    pub fn status(&self) -> Result<(), Error> {
        self.0.status()
    }

    /// Its mapping, and where the lent part starts in that. For zcstore's own exports; not a stable
    /// interface.
    #[doc(hidden)]
    #[inline]
    pub fn mapping(&self) -> (&Memory, u64) {
        (&self.0.memory, self.0.start)
    }

    #[inline]
    fn span(&self, offset: u64, length: usize) -> Option<Span<'_>> {
        self.0.memory.span(self.0.start.checked_add(offset)?, length)
    }
}

fn outside() -> Error {
    Error::invalid("the range reaches outside the lent memory")
}

impl Borrowed {
    #[inline]
    pub fn status(&self) -> Result<(), Error> {
        if self.memory.has_faulted() {
            return Err(Error::MemoryFault);
        }
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Its owner is about to be told that it is lent, unless it has failed.
    pub fn promise(&self) -> Result<(), Error> {
        self.status().inspect(|()| self.is_promised.store(true, Ordering::Release))
    }

    /// Its region on a connection, once it has been lent to that.
    #[inline]
    pub fn region_on(&self, connection: Serial) -> Option<RegionId> {
        let word = self.lent_as.load(Ordering::Acquire);
        (word >> u16::BITS == connection.0).then_some(RegionId(word as u16))
    }

    pub fn note_lent(&self, connection: Serial, region: RegionId) {
        self.lent_as.store(connection.0 << u16::BITS | u64::from(region.0), Ordering::Release);
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        // The connector takes the region back.
        self.connector.wake();
    }
}
