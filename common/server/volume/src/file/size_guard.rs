//! Notices a file that has been truncated or deleted under its target.
//!
//! A write beyond the end would extend the file again, and what was cut off would then read as zeros.
//! No file system does such a write without waiting, so only the volume's threads have to check.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

pub struct SizeGuard {
    served: AtomicU64,
    /// The smallest size that the file has been found with, if that was too small.
    cut_at: AtomicU64,
    deletion: Once,
}

impl SizeGuard {
    pub fn new(served: u64) -> Self {
        Self { served: served.into(), cut_at: u64::MAX.into(), deletion: Once::new() }
    }

    pub fn served(&self) -> u64 {
        self.served.load(SeqCst)
    }

    /// The file must have this many bytes already.
    pub fn grow(&self, bytes: u64) {
        self.served.fetch_max(bytes, SeqCst);
    }

    #[inline]
    pub fn is_whole(&self) -> bool {
        self.cut_at.load(SeqCst) == u64::MAX
    }

    /// Looks at the file, and returns whether it has always been whole.
    pub fn check(&self, file: &File, name: &str) -> bool {
        let served = self.served();
        let Ok(metadata) = file.metadata() else { return self.is_whole() };
        let bytes = metadata.len();
        if bytes < served && self.cut_at.fetch_min(bytes, SeqCst) > bytes {
            log::error!(
                "{name}: it has been truncated from {served} to {bytes} bytes, which has lost data. Requests beyond that fail, and so does every flush. Restore the file, and restart the target"
            );
        }
        if metadata.nlink() == 0 {
            self.deletion.call_once(|| log::error!("{name}: it has been deleted or replaced. The old file is still served, and is lost when the target stops; save it with `zcstore get`"));
        }
        self.is_whole()
    }

    /// Fails if any byte before `end` has been cut off.
    pub fn require(&self, end: u64) -> io::Result<()> {
        match end <= self.cut_at.load(SeqCst) {
            true => Ok(()),
            false => Err(io::Error::other("the file has been truncated")),
        }
    }

    /// For a file that has no name on purpose.
    pub fn expect_deletion(&self) {
        self.deletion.call_once(|| ());
    }
}
