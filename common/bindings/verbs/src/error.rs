//! Errors that name the verb that failed, with its arguments.

use std::ffi::c_int;
use std::fmt::Display;
use std::io;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use zcstore_os::{Doing, host};

use crate::MEMLOCK_FIX;

/// How many bytes this process may lock; `None` for any number.
pub fn memlock_limit() -> Option<u64> {
    let exempt = capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    // A capability inside a user namespace does not lift the limit.
    let is_contained = std::fs::read_to_string("/proc/self/uid_map")
        .is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]));
    getrlimit(Resource::Memlock).current.filter(|_| !exempt || is_contained)
}

/// The result of a verb that returns an error number, or -1 with `errno` set.
pub fn check(code: c_int, verb: impl Display) -> io::Result<()> {
    let error = match code {
        0 => return Ok(()),
        1.. => io::Error::from_raw_os_error(code),
        _ => io::Error::last_os_error(),
    };
    Err(error).doing(format_args!("run {verb}"))
}

/// Explains the failure of a verb that would have pinned about `bytes`, which the kernel reports
/// as a lack of memory or of permission however much memory is free.
pub fn blame_memlock(error: io::Error, bytes: usize) -> io::Error {
    let suspect =
        matches!(error.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied);
    let Some(limit) = memlock_limit().filter(|_| suspect) else { return error };
    let needed = host::kibibytes("/proc/self/status", "VmPin:").unwrap_or(0) + bytes as u64;
    let explained = format!(
        "{error}; this process needs about {needed} bytes of locked memory and the memlock limit \
         is {limit}: {MEMLOCK_FIX}"
    );
    io::Error::new(error.kind(), explained)
}
