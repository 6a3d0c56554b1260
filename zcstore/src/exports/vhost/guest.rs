//! Whether a guest uses the export, or used its predecessor and will come back.
//!
//! Such a guest needs the claim to stay through a stop, and must never be given another volume.
//! The answer is noted beside the state file, as one line: the format's version, the boot's id,
//! and then `absent`, or `present` with the front end's process namespace and process if those are
//! known. A note that is missing or cannot be read means that there may be a guest.

use std::fs;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use atomic_write_file::AtomicWriteFile;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use zcstore_os::{Credentials, host};

use crate::exports::state::State;

const VERSION: &str = "1";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Guest {
    Absent,
    /// With the front end's process, if this one can see it.
    Present(Option<Pid>),
}

/// The note goes once this is dropped, if the state file has gone.
pub struct GuestNote {
    guest: Guest,
    path: PathBuf,
    state_path: PathBuf,
}

impl GuestNote {
    pub fn open(state: &State) -> Self {
        let path = state.path.with_added_extension("guest");
        let guest = match state.is_inherited {
            true => decode(&fs::read_to_string(&path).unwrap_or_default()),
            false => Guest::Absent,
        };
        let mut note = Self { guest, path, state_path: state.path.clone() };
        note.set(guest);
        note
    }

    pub fn is_present(&self) -> bool {
        match self.guest {
            Guest::Absent => false,
            Guest::Present(None) => true,
            Guest::Present(Some(process)) => test_kill_process(process) != Err(Errno::SRCH),
        }
    }

    /// The front end at the other end of `socket` has begun to set the device up.
    pub fn arrive(&mut self, socket: &impl AsFd) {
        let peer = Credentials::of(socket.as_fd()).ok();
        self.set(Guest::Present(peer.and_then(|peer| Pid::from_raw(peer.process))));
    }

    pub fn leave(&mut self) {
        self.set(Guest::Absent);
    }

    fn set(&mut self, guest: Guest) {
        self.guest = guest;
        if let Err(error) = self.write() {
            log::warn!("cannot write {}: {error}", self.path.display());
            // The old note could say that there is no guest.
            let _ = fs::remove_file(&self.path);
        }
    }

    fn write(&self) -> io::Result<()> {
        let guest = match self.guest {
            Guest::Absent => "absent".into(),
            Guest::Present(None) => "present".into(),
            Guest::Present(Some(process)) => {
                format!("present {} {}", process_namespace(), process.as_raw_nonzero())
            }
        };
        let mut file = AtomicWriteFile::open(&self.path)?;
        writeln!(file, "{VERSION} {} {guest}", boot())?;
        file.commit()
    }
}

impl Drop for GuestNote {
    fn drop(&mut self) {
        if !self.state_path.exists() {
            // One that is left does no harm, since it counts only beside an inherited state file.
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn decode(line: &str) -> Guest {
    match Vec::from_iter(line.split_whitespace())[..] {
        [VERSION, _, "absent"] => Guest::Absent,
        [VERSION, its_boot, "present", ..] if its_boot != boot() => Guest::Absent,
        [VERSION, _, "present", namespace, process] if namespace == process_namespace() => {
            let process = process.parse().ok().filter(|&number| number > 0);
            Guest::Present(process.and_then(Pid::from_raw))
        }
        _ => Guest::Present(None),
    }
}

fn boot() -> String {
    host::boot().map_or("unknown".into(), |id| id.trim().into())
}

/// A process's number means nothing in another namespace.
fn process_namespace() -> String {
    fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino()).to_string()
}
