//! The call that asks which ranges of a volume hold data.
//!
//! "All data" is never wrong. So that is the answer whenever the volume fails, or is slow, and a stuck
//! disk costs the connection nothing.

use std::time::Duration;

use zcstore_protocol::VolumeOffset;
use zcstore_protocol::control::link::Answer;
use zcstore_protocol::control::{Allocation, Cause, Fault, Role};

use super::connection::{Connection, MapId, Open, Pending, Progress};
use super::{Message, Source, Target};

const TIMEOUT: Duration = Duration::from_secs(1);
/// How many jobs may wait for one volume.
const MAX_JOBS: usize = 256;

impl Target {
    pub(super) fn start_map(
        &mut self,
        connection: &Connection,
        VolumeOffset(start): VolumeOffset,
        length: u64,
    ) -> Result<Progress, Fault> {
        let (key, served) = (connection.key, connection.grant.served.clone());
        let is_allowed = |end: &u64| {
            length > 0 && *end <= served.capacity.get() && connection.presence.is_some()
        };
        let end = start.checked_add(length).filter(is_allowed).ok_or_else(|| {
            let reason = "asked for a map of bytes that its volume does not have";
            Fault::new(Role::Relay, Cause::Invalid, reason)
        })?;
        let (volume, all_data) = (self.volume_mut(served.key), Allocation::all_data(&(start..end)));
        if volume.unfinished_maps == MAX_JOBS {
            return Ok(Progress::Answered(Answer::Allocation(all_data)));
        }
        volume.unfinished_maps += 1;
        volume.latest_map.0 += 1;
        let id = volume.latest_map;
        self.reactor.set_deadline(Source::Map(key), Some(self.now + TIMEOUT));
        self.background.run(served.key.job_group(), move || {
            let found = served.volume.map(start..end);
            let found =
                found.inspect_err(|error| log::debug!("a volume cannot be mapped: {error}"));
            Message::Mapped(served.key, key, id, found.unwrap_or(all_data))
        });
        Ok(Progress::Waits(Pending::Map(id, start..end)))
    }

    pub(super) fn on_mapped(
        &mut self,
        connection: &Connection,
        open: &Open,
        found: Option<(MapId, Allocation)>,
    ) -> Option<Progress> {
        let Some(Pending::Map(awaited, range)) = &open.call else { return None };
        let allocation = match found {
            Some((id, allocation)) => (id == *awaited).then_some(allocation)?,
            None => Allocation::all_data(range),
        };
        self.reactor.set_deadline(Source::Map(connection.key), None);
        Some(Progress::Answered(Answer::Allocation(allocation)))
    }
}
