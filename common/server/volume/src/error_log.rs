//! Logs why a volume's requests fail. A client is told only a status, and may fail thousands a second.

use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use zcstore_protocol::{Operation, Status};

use crate::file::status_of;

const INTERVAL: Duration = Duration::from_secs(60);

/// When a full disk, and when any other error, was last logged.
#[derive(Default)]
pub struct ErrorLog(Mutex<[Option<Instant>; 2]>);

impl ErrorLog {
    #[cold]
    pub fn note(&self, volume: &str, operation: Operation, error: &io::Error) {
        let is_full = status_of(error) == Status::NO_SPACE;
        let logged =
            &mut self.0.lock().unwrap_or_else(PoisonError::into_inner)[usize::from(is_full)];
        if logged.is_none_or(|it| it.elapsed() >= INTERVAL) {
            *logged = Some(Instant::now());
            let fix = if is_full { "; make room for it on its disk" } else { "" };
            log::error!(
                "{volume}: a {} failed: {error}{fix}. This is logged once a minute",
                operation.name()
            );
        }
    }
}
