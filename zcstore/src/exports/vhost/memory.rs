//! The guest's memory, as the workers see it. Every address that the guest gives passes through here.

use std::sync::atomic::{Ordering, compiler_fence};

use zcstore_client::{LentFile, Segment};
use zcstore_os::{Memory, Span};

use super::chain::{GuestAddress, GuestRange, ReadGuest};

/// An address in the front end's own process. It gives the places of the rings in these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrontendAddress(pub u64);

#[derive(Clone)]
pub struct GuestRegion {
    pub guest: GuestAddress,
    pub frontend: FrontendAddress,
    pub file: LentFile,
}

#[derive(Clone, Default)]
pub struct GuestMemory {
    /// In the order of their guest addresses.
    pub present: Vec<GuestRegion>,
    /// These count only where no present one does, and the first of them before the others.
    pub removed: Vec<GuestRegion>,
}

impl GuestRegion {
    #[inline]
    fn locate(&self, address: u64) -> Option<(&LentFile, u64)> {
        let offset = address.checked_sub(self.guest.0)?;
        (offset < self.file.size()).then_some((&self.file, offset))
    }
}

impl GuestMemory {
    /// Adds the segments of a range, which may span regions. `None` if not all of it is memory.
    #[inline]
    pub fn add_segments(&self, range: GuestRange, segments: &mut Vec<Segment>) -> Option<()> {
        self.each_part(range.address, range.length as usize, |file, offset, part| {
            file.segment(offset, part.len()).map(|it| segments.push(it))
        })
    }

    /// Stores `data` at `address`. `None` if not all of that is there.
    #[inline]
    pub fn write(&self, address: GuestAddress, data: &[u8]) -> Option<()> {
        self.each_part(address, data.len(), |file, offset, part| {
            access(file, offset, part.len(), |span| span.write(&data[part]))
        })
    }

    /// Stores one byte, even in a region that has lost other pages. `None` if it is in no region.
    #[inline]
    pub fn write_status(&self, address: GuestAddress, status: u8) -> Option<()> {
        self.each_part(address, 1, |file, offset, _| {
            let (memory, start) = file.mapping();
            memory.span(start + offset, 1).map(|span| span.write(&[status]))
        })
    }

    /// The mapping that holds all `bytes` at `address`, their offset in it, and their guest address.
    pub fn find(
        &self,
        address: FrontendAddress,
        bytes: u64,
    ) -> Option<(Memory, u64, GuestAddress)> {
        self.present.iter().chain(&self.removed).find_map(
            |GuestRegion { guest, frontend, file }| {
                let (offset, (memory, start)) =
                    (address.0.checked_sub(frontend.0)?, file.mapping());
                (offset.checked_add(bytes)? <= file.size())
                    .then(|| (memory.clone(), start + offset, GuestAddress(guest.0 + offset)))
            },
        )
    }

    #[inline]
    fn locate(&self, address: u64) -> Option<(&LentFile, u64)> {
        let above = self.present.partition_point(|region| region.guest.0 <= address);
        let present = self.present[..above].last().and_then(|region| region.locate(address));
        present.or_else(|| self.removed.iter().find_map(|region| region.locate(address)))
    }

    /// Calls `act` for each region that a range lies in, with the offset there and the part of the
    /// range.
    #[inline]
    fn each_part(
        &self,
        address: GuestAddress,
        length: usize,
        mut act: impl FnMut(&LentFile, u64, std::ops::Range<usize>) -> Option<()>,
    ) -> Option<()> {
        let mut done = 0;
        while done < length {
            let (file, offset) = self.locate(address.0.checked_add(done as u64)?)?;
            let end = length.min(done + (file.size() - offset) as usize);
            act(file, offset, done..end)?;
            done = end;
        }
        Some(())
    }
}

impl ReadGuest for GuestMemory {
    #[inline]
    fn read(&self, address: GuestAddress, data: &mut [u8]) -> Option<()> {
        self.each_part(address, data.len(), |file, offset, part| {
            access(file, offset, part.len(), |span| span.read(&mut data[part]))
        })
    }
}

/// `None` if the memory has lost a page.
#[inline]
fn access(file: &LentFile, offset: u64, length: usize, act: impl FnOnce(Span<'_>)) -> Option<()> {
    let (memory, start) = file.mapping();
    // Each page that is found missing costs a mapping, of which a process has only so many.
    act(memory.span(start + offset, length).filter(|_| !memory.has_faulted())?);
    // What has been read must not be read again in place of its copy.
    compiler_fence(Ordering::SeqCst);
    (!memory.has_faulted()).then_some(())
}
