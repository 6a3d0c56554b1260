//! Writes that find no room wait for it, as they do on QEMU's own disks. A guest takes an error for a
//! broken disk.

use std::time::{Duration, Instant};

use super::page::Page;
use super::workers::Workers;

const RETRY_INTERVAL: Duration = Duration::from_millis(400);

/// After this long without a write that finds no room, there is taken to be some.
const RELIEF_TIME: Duration = Duration::from_millis(1500);

#[derive(Default)]
pub struct FullDisk {
    retried_at: Option<Instant>,
}

impl FullDisk {
    /// Call often.
    pub fn tend(&mut self, workers: &Workers, page: &Page) {
        if self.retried_at.is_some_and(|time| time.elapsed() < RETRY_INTERVAL) {
            return;
        }
        if workers.retry_postponed() {
            if self.retried_at.replace(Instant::now()).is_none() {
                log::error!(
                    "the volume's storage is full, so the guest's writes wait; make room there"
                );
            }
        } else if self.retried_at.take_if(|time| time.elapsed() >= RELIEF_TIME).is_some() {
            log::info!("no write waits for room any more");
        }
        page.is_waiting_for_space.set(self.retried_at.is_some());
    }
}
