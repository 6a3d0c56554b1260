//! A guest that does not reconnect hangs without a word, so the export speaks for it.

use std::fmt::{self, Display, Formatter};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use zcstore_metrics::write_metric;

use crate::exports::counters::Counters;

/// It prints as a page of Prometheus metrics.
#[derive(Default)]
pub struct Page {
    pub counters: Arc<Counters>,
    is_guest_missing: AtomicBool,
    has_guest: AtomicBool,
}

pub struct Absence {
    page: Arc<Page>,
    patience: Duration,
    /// When to report the guest, if it is missing and has not been reported.
    due: Option<Instant>,
}

impl Absence {
    pub fn new(page: Arc<Page>, patience: Duration) -> Self {
        Self { page, patience, due: None }
    }

    /// Says whether a front end is connected.
    pub fn set_guest(&self, has_guest: bool) {
        self.page.has_guest.store(has_guest, Relaxed);
    }

    /// Call often while the guest `is_missing`.
    pub fn note(&mut self, is_missing: bool) {
        let now = Instant::now();
        if self.page.is_guest_missing.swap(is_missing, Relaxed) != is_missing {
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

impl Display for Page {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.counters.fmt(f)?;
        let (help, value) = ("1 while a guest is connected.", self.has_guest.load(Relaxed).into());
        write_metric(f, "zcstore_export_guest_connected", "gauge", help, value)?;
        let help = "1 while a guest that was cut off is running and has not reconnected.";
        let value = self.is_guest_missing.load(Relaxed).into();
        write_metric(f, "zcstore_export_guest_missing", "gauge", help, value)
    }
}
