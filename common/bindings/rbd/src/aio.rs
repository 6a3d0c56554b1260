//! Requests that complete later, and the descriptor that tells of them.

use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;

use zcstore_os::{Memory, Waker};

use crate::error::{Error, check};
use crate::image::Image;

const EVENT_TYPE_EVENTFD: c_int = 2;
const THICK_PROVISION: c_int = 1;

/// What a request does. A read or a write has a memory, and its buffer's offset in that.
pub enum ImageIo {
    /// Fill the buffer.
    Read(Memory, u64),
    /// Store the buffer.
    Write(Memory, u64),
    /// Leave zeros, and keep the range's space or not.
    WriteZeroes(bool),
}

/// It is leaked rather than freed under librbd if it is never polled.
struct Pending<T> {
    context: T,
    /// What a read must return.
    expected: Option<usize>,
    /// It holds the buffer.
    io: ImageIo,
}

/// An image whose requests each carry a `T`. Any thread may submit, and any may poll.
pub struct AsyncImage<T> {
    /// Before the descriptor, which it signals until it is closed.
    image: Image,
    _event: Waker,
    contexts: PhantomData<fn(T) -> T>,
}

impl<T: Send> AsyncImage<T> {
    /// Has `event` signal whenever a request completes.
    pub fn new(image: Image, event: Waker) -> Result<Self, Error> {
        // SAFETY: the descriptor is an eventfd, and is kept for longer than the image.
        let set = unsafe {
            (image.client.api.rbd_set_image_notification)(
                image.handle,
                event.as_fd().as_raw_fd(),
                EVENT_TYPE_EVENTFD,
            )
        };
        image.client.check(set, "take an event descriptor")?;
        Ok(Self { image, _event: event, contexts: PhantomData })
    }

    /// The image itself.
    pub fn image(&self) -> &Image {
        &self.image
    }

    /// Starts a request, which [`Self::poll`] returns later unless this fails.
    pub fn submit(&self, io: ImageIo, offset: u64, bytes: usize, context: T) -> io::Result<()> {
        let (api, image, mut completion) =
            (self.image.client.api, self.image.handle, ptr::null_mut());
        let buffer = match &io {
            ImageIo::Read(memory, at) | ImageIo::Write(memory, at) => {
                memory.span(*at, bytes).ok_or(ErrorKind::InvalidInput)?.as_ptr()
            }
            ImageIo::WriteZeroes(_) => ptr::null_mut(),
        };
        let expected = matches!(io, ImageIo::Read(..)).then_some(bytes);
        let pending = Box::into_raw(Box::new(Pending { context, expected, io }));
        // SAFETY: `pending` keeps the buffer's memory mapped, and is freed only by `poll` once the
        // request has completed, or here if librbd has not taken it. Nothing else has it before the
        // request is started, so it can be read until then.
        unsafe {
            let started = check((api.rbd_aio_create_completion)(
                pending.cast(),
                ptr::null(),
                &mut completion,
            ))
            .and_then(|_| {
                check(match (*pending).io {
                    ImageIo::Read(..) => {
                        (api.rbd_aio_read)(image, offset, bytes, buffer, completion)
                    }
                    ImageIo::Write(..) => {
                        (api.rbd_aio_write)(image, offset, bytes, buffer, completion)
                    }
                    ImageIo::WriteZeroes(is_thick) => (api.rbd_aio_write_zeroes)(
                        image,
                        offset,
                        bytes,
                        completion,
                        if is_thick { THICK_PROVISION } else { 0 },
                        0,
                    ),
                })
                .inspect_err(|_| (api.rbd_aio_release)(completion))
            });
            started.map(drop).inspect_err(|_| drop(Box::from_raw(pending)))
        }
    }

    /// A request that has completed, whichever thread started it.
    pub fn poll(&self) -> Option<(T, io::Result<()>)> {
        let (api, mut completion) = (self.image.client.api, ptr::null_mut());
        // SAFETY: it fills in at most one completion.
        if unsafe { (api.rbd_poll_io_events)(self.image.handle, &mut completion, 1) } != 1 {
            return None;
        }
        // SAFETY: librbd returns each completion once, and has finished with its buffer. Its argument
        // is the box that `submit` made.
        let (pending, result) = unsafe {
            let pending = Box::from_raw((api.rbd_aio_get_arg)(completion).cast::<Pending<T>>());
            let result = (api.rbd_aio_get_return_value)(completion);
            (api.rbd_aio_release)(completion);
            (pending, result)
        };
        let result = match usize::try_from(result) {
            Err(_) => Err(io::Error::from_raw_os_error(result.unsigned_abs() as i32)),
            // The image has been shrunk.
            Ok(bytes) if pending.expected.is_some_and(|it| it != bytes) => {
                Err(ErrorKind::UnexpectedEof.into())
            }
            Ok(_) => Ok(()),
        };
        Some((pending.context, result))
    }
}
