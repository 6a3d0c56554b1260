//! Makes a snapshot at one moment of its volume. This waits, so no control thread calls it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Error};
use zcstore_admin::SnapshotInfo;
use zcstore_control::Handle;
use zcstore_volume::{Progress, Snapshot};

use crate::Target;
use crate::catalog::ServedVolume;

/// The volume may take `timeout` to finish the requests that it has.
pub fn make(
    target: &Handle<Target>,
    served: Arc<ServedVolume>,
    mut snapshot: Box<dyn Snapshot>,
    timeout: Duration,
    progress: &Progress,
) -> anyhow::Result<SnapshotInfo> {
    let start = Instant::now();
    if snapshot.needs_hold() {
        let volume = served.clone();
        let held = target.call(move |target| target.hold_writes(&volume))?.map_err(Error::msg)?;
        let idle = held.recv_timeout(timeout).ok();
        let captured = idle
            .with_context(|| format!("its requests have not ended within {timeout:?}"))
            .and_then(|()| snapshot.capture());
        target.call(move |target| target.resume_writes(&served))?;
        captured?;
    } else {
        snapshot.capture()?;
    }
    let held_seconds = start.elapsed().as_secs_f64();
    Ok(SnapshotInfo { snapshot: snapshot.finish(progress)?, held_seconds })
}
