//! How a queue that is running learns that a region has been lent or taken back.

use zcstore_protocol::{Bounds, RegionId};
use zcstore_transport::FabricRegion;

/// An order to a queue. It confirms each, and is given the next only after that.
#[derive(Clone)]
pub enum RegionChange {
    /// Accept requests in this region, which has this many bytes.
    Add(RegionId, u64, FabricRegion),
    /// Accept no more, and let go of it once those in flight have ended.
    Remove(RegionId),
}

impl RegionChange {
    /// Changes `bounds`, and returns what the queue's back ends are to have under the region's id.
    /// While `is_in_use` says that a request is in the region, it has to be called again.
    pub fn apply(
        &self,
        bounds: &mut Bounds,
        is_in_use: impl FnOnce(RegionId) -> bool,
    ) -> Option<(RegionId, Option<&FabricRegion>)> {
        match *self {
            Self::Add(id, bytes, ref region) => {
                bounds.region_bytes.set(id.index(), Some(bytes));
                Some((id, Some(region)))
            }
            Self::Remove(id) => {
                bounds.region_bytes.set(id.index(), None);
                (!is_in_use(id)).then_some((id, None))
            }
        }
    }
}
