//! Waiting for a process that was killed a moment ago to let go of what it held.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

/// The kernel frees a process's memory, and finishes its disk I/O, before its ports and locks.
const TIMEOUT: Duration = Duration::from_millis(1500);

/// Repeats `take` for a moment if its address is in use or its resource busy.
pub fn outwait_predecessor<T>(mut take: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match take() {
            Err(error) if is_held(&error) && start.elapsed() < TIMEOUT => {
                std::thread::sleep(TIMEOUT / 100)
            }
            taken => return taken,
        }
    }
}

fn is_held(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::ResourceBusy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_held_is_tried_again() {
        let mut errors =
            [ErrorKind::AddrInUse, ErrorKind::ResourceBusy, ErrorKind::NotFound].into_iter();
        let outcome = outwait_predecessor(|| errors.next().map_or(Ok(()), |it| Err(it.into())));
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::NotFound);
    }
}
