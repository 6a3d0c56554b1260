//! Says of each slower way that a volume has taken it, the first time.

use std::io;
use std::sync::Once;

pub struct Fallbacks {
    name: String,
    ring: Once,
    registration: Once,
}

impl Fallbacks {
    pub fn new(name: String) -> Self {
        Self { name, ring: Once::new(), registration: Once::new() }
    }

    pub fn no_direct_io(&self, why: &str) {
        log::warn!("{}: using the page cache in place of O_DIRECT: {why}", self.name);
    }

    pub fn no_ring(&self, error: &io::Error) {
        self.ring.call_once(|| {
            log::warn!(
                "{}: using threads in place of io_uring, which is not available: {error}",
                self.name
            );
        });
    }

    pub fn no_registration(&self, error: &io::Error) {
        self.registration.call_once(|| {
            log::warn!(
                "{}: using unregistered buffers, which is slower: {error}; io_uring registers them \
                 within the memlock limit (`ulimit -l`)",
                self.name
            );
        });
    }
}
