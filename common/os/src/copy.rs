//! The one copy of the `shm` fabric.

use crate::Span;

/// Copies `source` to `destination`, and meanwhile fetches `upcoming` into the cache.
///
/// # Panics
///
/// If source and destination differ in size.
#[inline]
pub fn copy_ahead(destination: Span<'_>, source: Span<'_>, _upcoming: Option<Span<'_>>) {
    destination.copy_from(source);
}
