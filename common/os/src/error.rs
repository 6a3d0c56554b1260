//! System errors that say what was being done, and what to do about a limit.

use std::fmt::Display;
use std::io;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// Adds context to a failed system call.
pub trait Doing<T> {
    /// Turns the error into "cannot `action`: cause", keeping its kind.
    fn doing(self, action: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: impl Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let fix = match Errno::from_io_error(&error) {
                Some(Errno::MFILE) => descriptor_fix(),
                _ => String::new(),
            };
            io::Error::new(error.kind(), format!("cannot {action}: {error}{fix}"))
        })
    }
}

fn descriptor_fix() -> String {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    format!("; all {limit} descriptors are in use: raise `ulimit -n`, or LimitNOFILE under systemd")
}
