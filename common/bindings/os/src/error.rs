//! System errors that say what was being done, and what to do about a limit.

use std::fmt::Display;
use std::io;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::host;
use crate::rlimit::{MappingLimit, mapping_limits};

/// Adds context to a failed system call.
pub trait Doing<T> {
    /// Turns the error into "cannot `action`: cause", keeping its kind. Every shortage, of
    /// descriptors too, gets the kind `OutOfMemory`.
    fn doing(self, action: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: impl Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let fix = match Errno::from_io_error(&error) {
                Some(Errno::MFILE) => descriptor_fix(),
                Some(Errno::NFILE) => "; raise the sysctl fs.file-max".into(),
                Some(Errno::NOMEM) => memory_fix(),
                Some(Errno::FBIG) => file_size_fix(),
                _ => String::new(),
            };
            let kind = if fix.is_empty() { error.kind() } else { io::ErrorKind::OutOfMemory };
            io::Error::new(kind, format!("cannot {action}: {error}{fix}"))
        })
    }
}

fn descriptor_fix() -> String {
    let limit = host::descriptor_limit();
    format!("; all {limit} descriptors are in use: raise `ulimit -n`, or LimitNOFILE under systemd")
}

/// Shared memory is a file too.
fn file_size_fix() -> String {
    getrlimit(Resource::Fsize).current.map_or(String::new(), |limit| {
        format!(
            "; files are limited to {limit} bytes: raise `ulimit -f`, or LimitFSIZE under systemd"
        )
    })
}

/// Fails as growing a file to `bytes` would, but without raising `SIGXFSZ`.
pub fn check_file_size(bytes: usize) -> Result<(), Errno> {
    let is_allowed = getrlimit(Resource::Fsize).current.is_none_or(|limit| bytes as u64 <= limit);
    if is_allowed { Ok(()) } else { Err(Errno::FBIG) }
}

/// Names the limit that a mapping most likely ran into.
fn memory_fix() -> String {
    if let Some(MappingLimit { limit, used, flag, setting }) = mapping_limits(true).next() {
        return format!(
            "; {used} bytes are mapped and the limit is {limit}: raise `ulimit {flag}`, or \
             Limit{setting} under systemd"
        );
    }
    let available = host::kibibytes("/proc/meminfo", "MemAvailable:").unwrap_or(0);
    format!("; {available} bytes are available: free some, or raise the sysctl vm.max_map_count")
}
