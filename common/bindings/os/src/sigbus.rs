//! Survives a page that vanishes from a mapping of somebody else's file.
//!
//! Touching such a page raises `SIGBUS`: the file has been truncated, a huge page cannot be
//! allocated, or the hardware has failed. The handler puts a page of zeros in its place and notes the fault, and the access is
//! repeated. So whoever has touched a guarded mapping must ask for faults before it acts on that.
//!
//! A store to a file of our own raises it too, if a copy-on-write file system has no room. That page
//! is replaced with a private copy.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};
use rustix::fs::{Mode, fchmod};
use rustix::mm::{self, MapFlags, ProtFlags};

/// By first address. The handler may take this lock, since it does so only for a fault of its own
/// thread, and no thread touches a guarded mapping while it holds the lock.
static GUARDED: Mutex<BTreeMap<usize, Guarded>> = Mutex::new(BTreeMap::new());

/// Who handled the signal before us.
static PREVIOUS: OnceLock<SigHandler> = OnceLock::new();

struct Guarded {
    end: usize,
    page_bytes: usize,
    own_file: Option<OwnedFd>,
    has_faulted: Arc<AtomicBool>,
}

/// Guards one mapping until it is dropped.
#[derive(Debug)]
pub struct SigbusGuard {
    start: usize,
    has_faulted: Arc<AtomicBool>,
}

impl SigbusGuard {
    /// # Safety
    ///
    /// `addresses` must be whole pages of `page_bytes` that stay mapped for as long as the guard
    /// lasts, and whose contents may change at any moment.
    pub unsafe fn new(addresses: Range<usize>, page_bytes: usize) -> Self {
        Self::add(addresses, page_bytes, None)
    }

    /// # Safety
    ///
    /// As for [`Self::new`]. The page at `start` must map the first page of `file`.
    pub unsafe fn of_own_file(start: usize, file: OwnedFd) -> Self {
        let page_bytes = rustix::param::page_size();
        Self::add(start..start + page_bytes, page_bytes, Some(file))
    }

    fn add(addresses: Range<usize>, page_bytes: usize, own_file: Option<OwnedFd>) -> Self {
        PREVIOUS.get_or_init(|| {
            let action =
                SigAction::new(SigHandler::SigAction(handle), SaFlags::SA_ONSTACK, SigSet::empty());
            // SAFETY: the handler allocates nothing, and `GUARDED` says why it may take that lock.
            unsafe { sigaction(Signal::SIGBUS, &action) }.expect("SIGBUS can be handled").handler()
        });
        let has_faulted = Arc::new(AtomicBool::new(false));
        guarded().insert(
            addresses.start,
            Guarded { end: addresses.end, page_bytes, own_file, has_faulted: has_faulted.clone() },
        );
        Self { start: addresses.start, has_faulted }
    }

    /// Whether any earlier access may have met a page of zeros in place of the file's.
    #[inline]
    pub fn has_faulted(&self) -> bool {
        fence(Ordering::Acquire);
        self.has_faulted.load(Ordering::Relaxed)
    }
}

impl Drop for SigbusGuard {
    fn drop(&mut self) {
        guarded().remove(&self.start);
    }
}

fn guarded() -> MutexGuard<'static, BTreeMap<usize, Guarded>> {
    GUARDED.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid record, and for these codes it holds an address.
    let address = unsafe {
        matches!((*info).si_code, libc::BUS_ADRERR | libc::BUS_MCEERR_AR).then(|| (*info).si_addr())
    };
    if address.is_some_and(replace_page) {
        return;
    }
    match PREVIOUS.get() {
        Some(SigHandler::SigAction(previous)) => previous(signal, info, context),
        Some(SigHandler::Handler(previous)) => previous(signal),
        _ => {
            // SAFETY: the default action is no handler.
            let _ = unsafe { nix::sys::signal::signal(Signal::SIGBUS, SigHandler::SigDfl) };
            let _ = raise(Signal::SIGBUS);
        }
    }
}

/// Returns whether the address was in a guarded mapping, and can now be used.
fn replace_page(address: *mut c_void) -> bool {
    let guarded = guarded();
    let Some((_, mapping)) =
        guarded.range(..=address.addr()).next_back().filter(|(_, it)| address.addr() < it.end)
    else {
        return false;
    };
    let had_faulted = mapping.has_faulted.swap(true, Ordering::SeqCst);
    let page = address.map_addr(|address| address & !(mapping.page_bytes - 1));
    let (bytes, access) = (mapping.page_bytes, ProtFlags::READ | ProtFlags::WRITE);
    let Some(file) = &mapping.own_file else {
        let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the page is part of a guarded mapping, which the lock keeps from being unmapped,
        // and whose users expect its contents to change.
        return unsafe { mm::mmap_anonymous(page, bytes, access, flags) }.is_ok();
    };
    // A file that has been truncated or cannot be read would only fault again.
    if rustix::io::pread(file, &mut [0], 0) != Ok(1) {
        return false;
    }
    // Another thread may have met the same fault, and stored into the copy since.
    had_faulted
        || fchmod(file, Mode::SVTX | Mode::RUSR | Mode::WUSR).is_ok()
            // SAFETY: as above, and the new page has the contents of the old.
            && unsafe { mm::mmap(page, bytes, access, MapFlags::PRIVATE | MapFlags::FIXED, file, 0) }.is_ok()
}
