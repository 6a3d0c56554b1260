//! Which ranges of an image hold data.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr;

use crate::error::Error;
use crate::header::feature;
use crate::image::Image;

impl Image {
    /// Ranges that cover all the data in `range`, in order. They may overlap, and reach outside it.
    ///
    /// It asks the OSDs about each object, since recent releases take the image's lock to use its object
    /// map. Some have misplaced the ranges of clones and of striped images, so those count as data. So
    /// does an image that is being migrated, which is much like a clone.
    pub fn data_ranges(&self, range: Range<u64>) -> Result<Vec<Range<u64>>, Error> {
        unsafe extern "C" fn note(
            offset: u64,
            bytes: usize,
            exists: c_int,
            found: *mut c_void,
        ) -> c_int {
            // SAFETY: the argument is the vector below, and librbd calls this only on our thread.
            let found = unsafe { &mut *found.cast::<Vec<Range<u64>>>() };
            found.extend((exists != 0).then_some(offset..offset + bytes as u64));
            0
        }
        let (api, mut inherited, mut found) = (self.client.api, 0, Vec::<Range<u64>>::new());
        // SAFETY: it only writes the number.
        let result = unsafe { (api.rbd_get_overlap)(self.handle, &mut inherited) };
        self.client.check(result, "tell whether the image is a clone")?;
        if range.start < inherited || self.is_striped()? || self.has(feature::MIGRATING)? {
            return Ok(vec![range]);
        }
        let (length, argument) = (range.end - range.start, ptr::from_mut(&mut found).cast());
        // SAFETY: `note` is not called after this returns.
        let result = unsafe {
            (api.rbd_diff_iterate2)(
                self.handle,
                ptr::null(),
                range.start,
                length,
                1,
                0,
                note,
                argument,
            )
        };
        self.client.check(result, "list the image's data")?;
        // librbd says nothing of what lies beyond an image that has been shrunk.
        found.push(self.bytes()?..u64::MAX);
        found.sort_by_key(|range| range.start);
        Ok(found)
    }
}
