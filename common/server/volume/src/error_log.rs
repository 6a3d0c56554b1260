//! Logs why a volume's requests fail. A client is told only a status, and may fail thousands a second.

use std::io::{self, ErrorKind};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use zcstore_protocol::{Operation, Status};

const INTERVAL: Duration = Duration::from_secs(60);

pub fn status_of(error: &io::Error) -> Status {
    match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            Status::NO_SPACE
        }
        _ => Status::IO_ERROR,
    }
}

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
