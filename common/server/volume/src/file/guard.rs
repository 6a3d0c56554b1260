//! Notices that another program has changed a volume's contents, which spoils the volume for good.
//!
//! Three signs add up. The [`Tripwire`] knows of every truncation of the file as it was opened, which
//! is how `cp` starts. The size shows one of a part that was added since, or a device that has gone.
//! The [`WriteWatch`] sees writes in place.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread::Thread;

use zcstore_os::disk::Tripwire;

use super::write_watch::WriteWatch;

pub struct Guard {
    served: AtomicU64,
    tripwire: Option<Tripwire>,
    watch: Option<WriteWatch>,
}

impl Guard {
    pub fn new(served: u64, tripwire: Option<Tripwire>, watch: Option<WriteWatch>) -> Self {
        Self { served: served.into(), tripwire, watch }
    }

    pub fn served(&self) -> u64 {
        self.served.load(SeqCst)
    }

    /// The file must have this many bytes already.
    pub fn grow(&self, bytes: u64) {
        self.served.fetch_max(bytes, SeqCst);
        if let Some(watch) = &self.watch {
            watch.grow(bytes);
        }
    }

    /// Unparks this thread whenever [`Self::inspect`] may find something new, if the file is watched.
    pub fn wake(&self, inspector: &Thread) {
        self.watch.iter().for_each(|watch| watch.wake(inspector));
    }

    /// Whether [`Self::inspect`] is certain to find something. It makes no system call.
    #[inline]
    pub fn is_alarmed(&self) -> bool {
        self.tripwire.as_ref().is_some_and(Tripwire::is_tripped)
            || self.watch.as_ref().is_some_and(WriteWatch::has_seen_writes)
    }

    /// What has been done to the file, if anything.
    pub fn inspect(&self, mut file: &File) -> Option<String> {
        if let Some(watch) = &self.watch {
            watch.catch_up();
        }
        let served = self.served();
        match file.seek(SeekFrom::End(0)) {
            Ok(bytes) if bytes < served => {
                Some(format!("it has been truncated from {served} to {bytes} bytes"))
            }
            _ => self.is_alarmed().then(|| "another program has overwritten it".into()),
        }
    }
}
