//! The export's metrics.

use std::fmt::{self, Display, Formatter};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use zcstore_metrics::write_metric;

use crate::exports::counters::Counters;

/// It prints as a page of Prometheus metrics.
#[derive(Default)]
pub struct Page {
    pub counters: Arc<Counters>,
    pub has_guest: Flag,
    pub is_guest_missing: Flag,
    pub is_waiting_for_claim: Flag,
    pub is_waiting_for_space: Flag,
}

#[derive(Default)]
pub struct Flag(AtomicBool);

impl Flag {
    /// Returns what it was.
    pub fn set(&self, value: bool) -> bool {
        self.0.swap(value, Relaxed)
    }
}

impl Display for Page {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.counters.fmt(f)?;
        for (name, help, Flag(flag)) in [
            ("guest_connected", "1 while a guest is connected.", &self.has_guest),
            (
                "guest_missing",
                "1 while a guest that was cut off is running and has not reconnected.",
                &self.is_guest_missing,
            ),
            (
                "waiting_for_claim",
                "1 while a migratable guest's requests wait for the claim.",
                &self.is_waiting_for_claim,
            ),
            (
                "waiting_for_space",
                "1 while a guest's writes wait for room in the volume's storage.",
                &self.is_waiting_for_space,
            ),
        ] {
            write_metric(
                f,
                &format!("zcstore_export_{name}"),
                "gauge",
                help,
                flag.load(Relaxed).into(),
            )?;
        }
        Ok(())
    }
}
