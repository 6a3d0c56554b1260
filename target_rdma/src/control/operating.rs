//! What an operator can learn of connections and claims, and do to them.

use std::sync::{Arc, mpsc};

use zcstore_admin::{AwayClaim, ConnectionInfo, ConnectionNumber};
use zcstore_control::ConnectionTables;
use zcstore_protocol::control::{ClaimSummary, ClientId, Text, shown_name};

use super::connection::{Connection, Initiator, State};
use super::nvme::cache_name;
use super::{PooledKey, Target};
use crate::admission::{Command, CommandResult, Event};
use crate::catalog::{ServedVolume, VolumeKey};

/// An eviction that has been asked for.
pub struct Evicting {
    /// Those that its client has to the volume.
    pub connections: Vec<ConnectionNumber>,
    pub keeps_id: bool,
    /// Gets a message once they are being fenced, or the eviction has failed.
    pub result: mpsc::Receiver<CommandResult>,
}

impl Target {
    /// In no particular order. An observer is left out, since it uses no volume.
    pub fn connections(&self) -> Vec<ConnectionInfo> {
        let describe = |(connection, state): &(Connection, State)| {
            let Initiator { tenant, relay, process, host, .. } = &connection.initiator;
            let name_of_state = match state {
                State::Attaching(_) | State::Applying(..) => "opening",
                State::Open(_) if connection.is_standby() => "standby",
                State::Open(_) => "open",
                State::Closing(_) => "closing",
            };
            Some(ConnectionInfo {
                in_flight: Some(connection.presence.as_ref()?.in_flight()),
                id: connection.number,
                state: name_of_state.into(),
                tenant: shown_name(tenant.as_str()).into(),
                volume: shown_name(&connection.grant.name).into(),
                host: known(&host.name),
                relay: Some(relay.to_string()),
                process: process.map(|process| process.id),
                user: process.map(|process| process.user),
                fabric: connection.fabric(),
                claim: connection.claim,
                age_seconds: (self.now - connection.since).as_secs_f64(),
                queues: state.tasks().count() as u64,
                lent_bytes: state.tables().map_or(0, ConnectionTables::lent_bytes),
            })
        };
        self.connections.values().filter_map(describe).collect()
    }

    /// The claims that keep writers out although their clients are not connected.
    pub fn away_claims(&self) -> Vec<AwayClaim> {
        let describe = |(name, served): (&str, &Arc<ServedVolume>)| {
            away_claim(name, self.volumes[&served.key].admissions.claim_summary()?)
        };
        self.open_volumes().filter_map(describe).collect()
    }

    /// Keeps a connection's client out of its volume, and fences its connections to that.
    pub fn evict(&mut self, number: ConnectionNumber) -> Option<Evicting> {
        let all = || self.connections.values().map(|(connection, _)| connection);
        let chosen = all().find(|connection| connection.number == number)?;
        let (volume, client) = (chosen.volume(), chosen.initiator.client);
        let keeps_id = chosen.initiator.host.keeps_id;
        let own =
            all().filter(|other| (other.volume(), other.initiator.client) == (volume, client));
        let connections = own.map(|connection| connection.number).collect();
        Some(Evicting {
            connections,
            keeps_id,
            result: self.command(volume, Command::Evict(client)),
        })
    }

    /// Frees the claim of a client that is gone.
    pub fn release_claim(
        &mut self,
        served: &ServedVolume,
    ) -> Option<mpsc::Receiver<CommandResult>> {
        self.volumes
            .contains_key(&served.key)
            .then(|| self.command(served.key, Command::Release(self.date())))
    }

    /// Lets an NVMe host back that has been evicted or displaced.
    pub fn readmit(
        &mut self,
        served: &ServedVolume,
        host: ClientId,
    ) -> Option<mpsc::Receiver<CommandResult>> {
        let command = Command::Readmit(host, cache_name(served));
        self.volumes.contains_key(&served.key).then(|| self.command(served.key, command))
    }

    fn command(&mut self, volume: VolumeKey, command: Command) -> mpsc::Receiver<CommandResult> {
        let (tell, result) = mpsc::channel();
        self.volume_mut(volume).commands.push_back(tell);
        self.tell_admissions(volume, Event::Command(command));
        self.settle();
        result
    }

    /// Whether a request of any of these connections could still land.
    pub(crate) fn has_any_of(&self, numbers: &[ConnectionNumber]) -> bool {
        self.connections.values().any(|(connection, _)| numbers.contains(&connection.number))
    }

    /// A configured volume, by the name that people are shown.
    pub fn volume(&self, name: &str) -> Option<Arc<ServedVolume>> {
        self.catalog.volume(name).cloned()
    }

    /// The key of a pool's volume.
    pub(crate) fn pooled_key(&self, name: &str) -> Option<PooledKey> {
        Some((self.catalog.pool_of(name)?.key, name.parse().ok()?))
    }

    /// Holds a volume's writes. The result gets a message once the volume has no change under way.
    pub fn hold_writes(
        &mut self,
        served: &ServedVolume,
    ) -> Result<mpsc::Receiver<()>, &'static str> {
        let volume = self.volumes.get_mut(&served.key).ok_or("it has been removed")?;
        if volume.admissions.is_holding_writes() {
            return Err("another snapshot of it is being made; try again");
        }
        let (on_held, held) = mpsc::channel();
        volume.latest_hold.0 += 1;
        volume.on_held = Some(on_held);
        self.tell_admissions(served.key, Event::HoldWrites);
        self.settle();
        Ok(held)
    }

    /// Ends that hold.
    pub fn resume_writes(&mut self, served: &ServedVolume) {
        self.tell_admissions(served.key, Event::ResumeWrites);
        self.settle();
    }
}

/// A volume's claim as an operator is shown it, if its client is away.
pub fn away_claim(volume: &str, claim: ClaimSummary) -> Option<AwayClaim> {
    Some(AwayClaim {
        volume: shown_name(volume).into(),
        tenant: claim.tenant.to_string(),
        host: known(&claim.host),
        last_connected: jiff::Timestamp::from_second(claim.away_since? as i64)
            .unwrap_or_default()
            .to_string(),
    })
}

fn known(name: &Text) -> Option<String> {
    Some(name.to_string()).filter(|name| !name.is_empty())
}
