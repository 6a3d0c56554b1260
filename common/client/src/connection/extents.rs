//! Asking which ranges of a volume hold data.

use zcstore_protocol::control::channel::Answer;
use zcstore_protocol::control::{Allocation, Run};
use zcstore_protocol::{Refusal, VolumeOffset};

use super::Connection;
use crate::Error;
use crate::polling::block_on;

/// A range of a volume that is all data or all hole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// Where it starts in the volume.
    pub offset: u64,
    /// Its length, which is not zero.
    pub length: u64,
    /// Whether it is known to read as zeros. Data may be zeros too.
    pub is_hole: bool,
}

impl Connection {
    /// Says where the `length` bytes at `offset` have holes. The extents follow each other from `offset`,
    /// and may end early: ask again for the rest. There is at least one unless `length` is zero.
    ///
    /// They show every change that had completed before the call. If the volume cannot tell, everything is data.
    pub fn extents(&self, offset: u64, length: u64) -> Result<Vec<Extent>, Error> {
        block_on(&*self.control.clock, self.map(offset, length))
    }

    pub(crate) async fn map(&self, mut offset: u64, length: u64) -> Result<Vec<Extent>, Error> {
        let size = self.geometry().capacity;
        let end = offset.checked_add(length).filter(|&end| end <= size);
        let range = offset..end.ok_or(Error::refused(Refusal::Outside {
            what: "volume",
            offset,
            length,
            size,
        }))?;
        let mut allocation = Allocation::all_data(&range);
        if length == 0 {
            return Ok(Vec::new());
        } else if let Answer::Allocation(found) =
            self.control.call(|it| it.map(VolumeOffset(offset), length)).await?
        {
            allocation = found;
        }
        let extent = |&Run { length, is_hole }: &Run| {
            offset += length;
            Extent { offset: offset - length, length, is_hole }
        };
        Ok(allocation.runs().iter().map(extent).collect())
    }
}
