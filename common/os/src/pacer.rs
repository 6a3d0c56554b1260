//! How a polling thread waits: spin briefly, then yield. Sleeping is its owner's next step.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// Empty polls between two yields, on a core that nobody else wants.
const SPINS: u32 = 32;

/// A yield that takes longer than this ran another thread.
const SWITCHED: Duration = Duration::from_nanos(1200);

/// Paces a polling loop.
#[derive(Debug, Default)]
pub struct Pacer {
    spun: u32,
    /// The thread that we wait for may be the one that wants this core, and spinning delays it.
    core_is_shared: bool,
}

impl Pacer {
    /// How long to go on polling after the last work. A sleep and its wake-up cost as much as a few
    /// hundred system calls, so a busy queue must not take one between batches. On a slow core or
    /// in an emulator both take longer, and so does this. A queue that is `expecting` an answer
    /// waits longer still, since its sleep would certainly be cut short.
    pub fn linger(expecting: bool) -> Duration {
        static LINGER: LazyLock<Duration> = LazyLock::new(|| {
            let system_call = |_| {
                let start = Instant::now();
                let _ = rustix::process::getppid();
                start.elapsed()
            };
            let fastest = (0..32).map(system_call).min().unwrap_or_default();
            (fastest * 1000).clamp(Duration::from_micros(200), Duration::from_millis(5))
        });
        if expecting { *LINGER * 4 } else { *LINGER }
    }

    /// How long to sleep between polls of something that has no event and has been idle for `idle`.
    pub fn back_off(idle: Duration) -> Duration {
        (idle / 8).clamp(Duration::from_micros(20), Duration::from_millis(5))
    }

    /// The last poll found work.
    #[inline]
    pub fn worked(&mut self) {
        self.spun = 0;
    }

    /// The last poll found none.
    #[inline]
    pub fn idle(&mut self) {
        if !self.core_is_shared && self.spun < SPINS {
            self.spun += 1;
            std::hint::spin_loop();
            return;
        }
        self.spun = 0;
        let before = Instant::now();
        std::thread::yield_now();
        self.core_is_shared = before.elapsed() > SWITCHED;
    }
}
