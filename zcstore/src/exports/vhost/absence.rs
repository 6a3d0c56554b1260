//! A guest that does not reconnect hangs without a word, so the export speaks for it.

use std::time::{Duration, Instant};

use super::page::Page;

pub struct Absence {
    patience: Duration,
    /// When to report the guest, if it is missing and has not been reported.
    due: Option<Instant>,
}

impl Absence {
    pub fn new(patience: Duration) -> Self {
        Self { patience, due: None }
    }

    /// Call often while the guest `is_missing`.
    pub fn note(&mut self, is_missing: bool, page: &Page) {
        let now = Instant::now();
        if page.is_guest_missing.set(is_missing) != is_missing {
            self.due = now.checked_add(self.patience).filter(|_| is_missing);
        }
        if self.due.take_if(|due| now >= *due).is_some() {
            log::error!(
                "the guest that was using this disk has not reconnected after {:?}, so its requests \
                 hang. QEMU must have been started with reconnect=1, which libvirt can leave out \
                 for a disk that is hot-plugged; if it was not, shut the guest down and start it again",
                self.patience
            );
        }
    }
}
