//! The metrics that every export has.

use std::fmt::{self, Display, Formatter};
use std::sync::{Arc, OnceLock, Weak};

use zcstore_client::{Disk, DiskOutages, DiskStatus};
use zcstore_metrics::write_metric;

/// It prints as a page of Prometheus metrics. It is served before the disk is opened.
#[derive(Default)]
pub struct HealthPage(OnceLock<Weak<Disk>>);

impl HealthPage {
    /// Shows `disk` until that is dropped, so that the page never keeps a disk open.
    pub fn show(&self, disk: &Arc<Disk>) {
        self.0.get_or_init(|| Arc::downgrade(disk));
    }
}

impl Display for HealthPage {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let disk = self.0.get().and_then(Weak::upgrade);
        let is_connected = disk.as_ref().is_some_and(|disk| {
            matches!(disk.status(), DiskStatus::Connected | DiskStatus::StandingBy)
        });
        let DiskOutages { reconnects, time, .. } =
            disk.map(|disk| disk.outages()).unwrap_or_default();
        for (name, kind, help, value) in [
            ("connected", "gauge", "1 while the export has a connection.", is_connected.into()),
            (
                "disconnected_seconds_total",
                "counter",
                "How long it has had none.",
                time.as_secs_f64(),
            ),
            ("reconnects_total", "counter", "How often it has connected again.", reconnects as f64),
        ] {
            write_metric(f, &format!("zcstore_export_{name}"), kind, help, value)?;
        }
        Ok(())
    }
}
