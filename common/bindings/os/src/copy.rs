//! Copies between a volume and a region that are faster than `memcpy`.
//!
//! A volume is far larger than the cache, so a plain copy spends its time waiting for memory: for
//! the source on a read, and on a write for destination lines that it is about to overwrite.

use std::marker::PhantomData;
use std::sync::LazyLock;

use crate::Span;

const LINE_BYTES: usize = 64;

/// How much of a span to ask for, before leaving it to the CPU's own prefetcher. Zen 3 is fastest
/// with a whole page. Ice Lake stalls on that many requests, and is then slower than with none.
static PREFETCH_BYTES: LazyLock<usize> = LazyLock::new(|| if is_amd() { 4096 } else { 1024 });

fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ecx.to_le_bytes() == *b"cAMD";
    #[cfg(not(target_arch = "x86_64"))]
    false
}

impl Span<'_> {
    /// Starts fetching the front of the span into the second-level cache.
    #[inline]
    pub fn prefetch(self) {
        for offset in (0..self.bytes().min(*PREFETCH_BYTES)).step_by(LINE_BYTES) {
            prefetch_line(self.as_ptr().wrapping_add(offset));
        }
    }
}

#[inline]
fn prefetch_line(line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(line.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes no register.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) line, options(nostack, preserves_flags));
    }
    let _ = line;
}

/// Copies with stores that bypass the cache, so that the destination is never fetched.
///
/// Such stores are not ordered by a later release store. They are complete for every observer once
/// the streamer has been dropped, and one wait for a whole batch is much cheaper than one for each.
#[derive(Debug, Default)]
pub struct Streamer<'a> {
    /// The fence has to run on the thread that made the stores.
    not_send: PhantomData<*const ()>,
    destinations: PhantomData<Span<'a>>,
}

impl<'a> Streamer<'a> {
    /// Copies `source` to `destination`.
    ///
    /// # Panics
    ///
    /// If their sizes differ.
    #[inline]
    pub fn copy(&mut self, destination: Span<'a>, source: Span<'_>) {
        assert_eq!(destination.bytes(), source.bytes());
        #[cfg(target_arch = "x86_64")]
        if (destination.as_ptr().addr() | destination.bytes()).is_multiple_of(LINE_BYTES) {
            use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_stream_si128};
            let to = destination.as_ptr().cast::<[__m128i; 4]>();
            let from = source.as_ptr().cast::<[__m128i; 4]>();
            for line in 0..destination.bytes() / LINE_BYTES {
                for part in 0..4 {
                    // SAFETY: both spans are mapped for this many whole lines, and the destination
                    // is aligned. It stays borrowed as a span until `drop` has fenced.
                    unsafe {
                        let value = _mm_loadu_si128(from.add(line).cast::<__m128i>().add(part));
                        _mm_stream_si128(to.add(line).cast::<__m128i>().add(part), value);
                    }
                }
            }
            return;
        }
        // Arm cores notice whole lines being overwritten by themselves.
        destination.copy_from(source);
    }
}

impl Drop for Streamer<'_> {
    #[inline]
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has this instruction.
        unsafe {
            std::arch::x86_64::_mm_sfence();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Memory;

    #[test]
    fn a_streamed_copy_moves_exactly_its_bytes_at_any_alignment() {
        let pattern: Vec<u8> = (0..512).map(|index| (index % 251) as u8 + 1).collect();
        let source = Memory::private(512).unwrap();
        source.span(0, 512).unwrap().write(&pattern);
        for (to, from, bytes) in [(64, 0, 256), (64, 3, 64), (8, 0, 128), (64, 0, 100), (0, 0, 0)] {
            let destination = Memory::private(512).unwrap();
            Streamer::default().copy(
                destination.span(to as u64, bytes).unwrap(),
                source.span(from as u64, bytes).unwrap(),
            );
            let (mut found, mut expected) = ([0; 512], [0; 512]);
            destination.span(0, 512).unwrap().read(&mut found);
            expected[to..to + bytes].copy_from_slice(&pattern[from..from + bytes]);
            assert_eq!(found, expected);
        }
    }
}
