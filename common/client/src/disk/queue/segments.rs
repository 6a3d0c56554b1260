//! Submitting requests whose buffers are in lent files.

use super::DiskQueue;
use crate::Error;
use crate::disk::dispatcher::PendingRequest;
use crate::disk::lent_file::Segment;
use crate::disk::segments::{SegmentRequest, Segments};

impl DiskQueue {
    /// As [`submit`](Self::submit), for a request with any number of segments.
    ///
    /// If the offset and every segment keep to the [geometry](crate::Disk::geometry), the target
    /// uses the segments in place, and up to 256 of them reach the volume as one operation.
    /// Otherwise the data is [copied](Self::copied).
    ///
    /// The request completes, even with an error, only once no relay or target can read or write
    /// its memory any more. Dropping the queue gives no such assurance, so
    /// [cancel](Self::cancel) and wait first.
    #[inline]
    pub fn submit_segments(
        &mut self,
        request: SegmentRequest<impl IntoIterator<Item = Segment>>,
    ) -> Result<(), Error> {
        if self.in_flight() >= self.depth {
            return Err(Error::QueueFull);
        }
        let SegmentRequest { operation, offset, segments: given, flags, user_data } = request;
        let mut segments = self.spare_lists.pop().unwrap_or_default();
        segments.0.extend(given.into_iter().filter(|segment| segment.length > 0));
        let length = self.length_of(&segments)?;
        self.check_range(operation, offset, length)?;
        let mut request =
            PendingRequest::new(operation, offset..offset + length, flags, None, user_data);
        request.segments = segments;
        self.dispatcher.submit(request);
        Ok(())
    }

    #[inline]
    fn length_of(&self, segments: &Segments) -> Result<u64, Error> {
        segments.0.iter().try_fold(0, |sum: u64, segment| match segment.file.disk == self.core.id {
            true => Ok(sum.saturating_add(segment.length as u64)),
            false => Err(Error::invalid("a segment's file was lent to another disk")),
        })
    }
}
