//! Turns one of the kernel's requests into one of the disk's, and its outcome back.

use rustix::io::Errno;
use zcstore_client::{Cause, DiskQueue, Error, LentFile, Request, SegmentRequest};
use zcstore_ublk::{Io, Operation, Tag};

/// What the disk hands back with a request's completion.
#[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
#[repr(C)]
struct UserData {
    tag: u32,
    moved_bytes: u32,
}

/// The tag of a request that has completed, and the bytes that it moved if it succeeded.
#[inline]
pub fn identify(user_data: u64) -> (Tag, u32) {
    let UserData { tag, moved_bytes } = zerocopy::transmute!(user_data);
    (Tag(tag as u16), moved_bytes)
}

pub fn errno(error: &Error) -> Errno {
    if error.cause() == Cause::NoSpace { Errno::NOSPC } else { Errno::IO }
}

#[inline]
pub fn submit(io: Io, buffers: &LentFile, queue: &mut DiskQueue) -> Result<(), Error> {
    let Io { tag, operation, offset, length, buffer, is_forced, keeps_allocated } = io;
    let user_data = |moved_bytes| zerocopy::transmute!(UserData { tag: tag.0.into(), moved_bytes });
    let request = match operation {
        Operation::Read | Operation::Write => {
            let segment = [buffers
                .segment(buffer, length)
                .expect("the kernel keeps to the longest transfer")];
            let request = match operation {
                Operation::Read => SegmentRequest::read(offset, segment),
                _ if is_forced => SegmentRequest::write(offset, segment).force_unit_access(),
                _ => SegmentRequest::write(offset, segment),
            };
            return queue.submit_segments(request.user_data(user_data(length as u32)));
        }
        Operation::Flush => Request::flush(),
        Operation::Discard => Request::discard(offset, length),
        Operation::WriteZeroes if keeps_allocated => {
            Request::write_zeroes(offset, length).keep_allocated()
        }
        Operation::WriteZeroes => Request::write_zeroes(offset, length),
        Operation::Other => {
            return Err(Error::Invalid("the kernel has asked for an unknown operation".into()));
        }
    };
    let request = if is_forced { request.force_unit_access() } else { request };
    queue.submit(request.user_data(user_data(0))).map_err(|it| it.error)
}
