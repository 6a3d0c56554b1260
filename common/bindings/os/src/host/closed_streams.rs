//! Which standard streams a program was started without. Rust opens `/dev/null` in their place before
//! `main`, after which a copy to or from one would seem to succeed.

use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

static WAS_CLOSED: [AtomicBool; 2] = [const { AtomicBool::new(false) }; _];

// SAFETY: the C library calls each function in this section before `main`, and this one needs nothing
// of Rust's runtime.
#[unsafe(link_section = ".init_array")]
#[used]
static LOOK_BEFORE_MAIN: extern "C" fn() = look;

extern "C" fn look() {
    for (descriptor, was_closed) in (0..).zip(&WAS_CLOSED) {
        // SAFETY: this request touches no memory, and takes any number.
        was_closed.store(unsafe { libc::fcntl(descriptor, libc::F_GETFD) } == -1, Relaxed);
    }
}

/// Whether standard input or output was closed when the program started.
pub fn was_closed(stream: &impl AsRawFd) -> bool {
    WAS_CLOSED.get(stream.as_raw_fd() as usize).is_some_and(|was_closed| was_closed.load(Relaxed))
}
