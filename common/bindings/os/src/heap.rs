//! A setting of the C library's allocator.

/// Under `ulimit -v`, makes all threads share one heap. Call it before any thread is started.
///
/// Otherwise glibc reserves 64 MiB of address space for each thread, at a moment of its own choosing,
/// and that can take the room which [`Headroom`](crate::Headroom) keeps free.
pub fn share_heap_if_limited() {
    #[cfg(target_env = "gnu")]
    if crate::host::address_space_limit().is_some() {
        // SAFETY: it takes no pointer, and sets a number that later allocations read.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}
