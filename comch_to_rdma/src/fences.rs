//! Keeps a new connection from overtaking the end of an old one.
//!
//! Until the target acknowledges a close, that connection's writes may still land. A connection
//! that was asked for later therefore waits for every close that came before it, but not for those
//! that come after, which could keep it waiting for ever.

use std::collections::BTreeSet;

/// A place in the order of closes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fence(u64);

#[derive(Debug, Default)]
pub struct Fences {
    next: Fence,
    unacknowledged: BTreeSet<Fence>,
}

impl Fences {
    /// The place of a connection that is asked for now.
    pub fn present(&self) -> Fence {
        self.next
    }

    pub fn raise(&mut self) -> Fence {
        let fence = self.next;
        self.next.0 += 1;
        self.unacknowledged.insert(fence);
        fence
    }

    pub fn acknowledge(&mut self, fence: Fence) {
        self.unacknowledged.remove(&fence);
    }

    pub fn is_clear_before(&self, place: Fence) -> bool {
        self.unacknowledged.first().is_none_or(|&oldest| oldest >= place)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_waits_for_earlier_closes_only() {
        let mut fences = Fences::default();
        let earlier = fences.raise();
        let place = fences.present();
        fences.raise();
        assert!(!fences.is_clear_before(place));
        fences.acknowledge(earlier);
        assert!(fences.is_clear_before(place));
    }
}
