//! Socket calls that gather from and scatter to shared memory, which `IoSlice` cannot describe
//! without making a slice of it.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};

use crate::Span;

/// Spans in one call: as many as a request has segments. Any more wait for the next.
const MAX_SPANS: usize = 256;

/// Sends from `spans`, less their first `skip` bytes. Returns how many bytes went; `None` if the
/// socket is full.
pub fn send_spans<'a>(
    socket: &impl AsFd,
    spans: impl Iterator<Item = Span<'a>>,
    skip: usize,
) -> io::Result<Option<usize>> {
    let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
    // SAFETY: the message describes spans that stay mapped for the call.
    call(spans, skip, |message| unsafe {
        libc::sendmsg(socket.as_fd().as_raw_fd(), message, flags)
    })
}

/// Receives into `spans`, less their first `skip` bytes. Returns how many bytes came, which is 0
/// at the end of the stream; `None` if there are none yet.
pub fn receive_spans<'a>(
    socket: &impl AsFd,
    spans: impl Iterator<Item = Span<'a>>,
    skip: usize,
) -> io::Result<Option<usize>> {
    let flags = libc::MSG_DONTWAIT;
    // SAFETY: the message describes spans that stay mapped for the call, and may be written.
    call(spans, skip, |message| unsafe {
        libc::recvmsg(socket.as_fd().as_raw_fd(), message, flags)
    })
}

fn call<'a>(
    spans: impl Iterator<Item = Span<'a>>,
    skip: usize,
    system_call: impl FnOnce(&mut libc::msghdr) -> isize,
) -> io::Result<Option<usize>> {
    with_vectors(spans, skip, |vectors| {
        // SAFETY: all zeros is a message with no address and no control data.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        message.msg_iov = vectors.as_mut_ptr();
        message.msg_iovlen = vectors.len() as _;
        system_call(&mut message)
    })
}

/// Makes a system call on `spans`, less their first `skip` bytes. `None` if it would have blocked.
pub(crate) fn with_vectors<'a>(
    spans: impl Iterator<Item = Span<'a>>,
    mut skip: usize,
    system_call: impl FnOnce(&mut [libc::iovec]) -> isize,
) -> io::Result<Option<usize>> {
    let remaining = spans.filter_map(|span| {
        let skipped = skip.min(span.bytes());
        skip -= skipped;
        let (start, bytes) = (span.as_ptr().wrapping_add(skipped), span.bytes() - skipped);
        (bytes > 0).then_some(libc::iovec { iov_base: start.cast(), iov_len: bytes })
    });
    let mut vectors = [MaybeUninit::uninit(); MAX_SPANS];
    let count =
        vectors.iter_mut().zip(joined(remaining)).map(|(place, next)| place.write(next)).count();
    // SAFETY: this many have just been written.
    let moved = system_call(unsafe { vectors[..count].assume_init_mut() });
    match usize::try_from(moved).map_err(|_| io::Error::last_os_error()) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        moved => moved.map(Some),
    }
}

/// Makes one vector of neighbours. The kernel then pins or copies them in one go.
fn joined(vectors: impl Iterator<Item = libc::iovec>) -> impl Iterator<Item = libc::iovec> {
    let mut vectors = vectors.peekable();
    std::iter::from_fn(move || {
        let mut first = vectors.next()?;
        while let Some(next) =
            vectors.next_if(|next| next.iov_base.addr() == first.iov_base.addr() + first.iov_len)
        {
            first.iov_len += next.iov_len;
        }
        Some(first)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_spans_that_follow_each_other_become_one_vector() {
        let mut bytes = [0; 64];
        let whole = Span::from(&mut bytes[..]);
        let spans = [0..8, 8..16, 24..32, 16..24, 24..40].map(|range| whole.part(range));
        let mut found = Vec::new();
        let note = |vectors: &mut [libc::iovec]| {
            let start = whole.as_ptr().addr();
            found.extend(vectors.iter().map(|next| (next.iov_base.addr() - start, next.iov_len)));
            0
        };
        with_vectors(spans.into_iter(), 3, note).unwrap();
        assert_eq!(found, [(3, 13), (24, 8), (16, 24)]);
    }
}
