//! Tells clients which volumes there are, and relays which volume a name leads to.
//! A relay with several targets keeps a list of all the
//! names, so that it still knows them while this target is down.

use zcstore_protocol::control::link::{Answer, Listed};
use zcstore_protocol::control::{Access, Fault, Location, Name, Summary, Text};
use zcstore_protocol::{ConnectionId, KeyName};

use super::Target;
use super::connection::{Connection, ConnectionKey};
use crate::catalog::Bookmark;

/// Where a tenant that has several volumes names none. No other target's volume may pass for it.
const ANY_OF_SEVERAL: Location = Location { id: None, is_shared: false, has_lock: false };

/// How far a relay has read the list.
pub struct Listing {
    id: ConnectionId,
    /// `None` at the end.
    next: Option<Bookmark>,
}

impl Target {
    pub(super) fn locate(
        &self,
        tenant: &Text,
        volume: &Text,
        access: Access,
        key: Option<KeyName>,
    ) -> Result<Location, Fault> {
        match self.catalog.grant(tenant, volume, access, key) {
            Ok(grant) if grant.pool.is_some() && *grant.name != *volume.as_str() => {
                let key =
                    Name::parse_any(volume.as_str()).ok().map(|name| (grant.served.key, name));
                key.as_ref().map_or(Ok(()), |key| self.check_draft(key, tenant))?;
                let open = key.and_then(|key| self.pooled_volume(&key));
                let has_lock =
                    open.is_some_and(|served| self.volumes[&served.key].admissions.has_lock());
                // A target that knew the id would be preferred to every standby, even if it were failing.
                Ok(Location { id: None, is_shared: grant.served.is_multi_target(), has_lock })
            }
            Ok(grant) => Ok(self.volumes[&grant.served.key].location()),
            Err(_) if volume.as_str().is_empty() && self.catalog.admits(tenant.as_str(), key) => {
                Ok(ANY_OF_SEVERAL)
            }
            Err(fault) => Err(fault),
        }
    }

    /// Sends the next step of the list. The first call subscribes to it.
    pub(super) fn list(&mut self, (link, id): ConnectionKey) {
        let key = self.links[&link].peer.key;
        let Some(listing) = self.listings.get_mut(&link) else {
            return self.start_listing((link, id));
        };
        let Some(bookmark) = &mut listing.next else { return };
        let listed = match self.catalog.next_name(bookmark, key) {
            Some((tenant, volume)) => {
                // An observer that names nothing would be given any volume, and only one can name a pool.
                let access =
                    if volume.as_str().is_empty() { Access::ReadOnly } else { Access::Observe };
                let location = self.locate(&tenant, &volume, access, key);
                Listed::Volume(tenant, volume, location.unwrap_or(ANY_OF_SEVERAL))
            }
            None => {
                listing.next = None;
                Listed::End
            }
        };
        self.answer((link, id), Answer::Listed(listed));
    }

    /// What a name leads to may have changed.
    pub(super) fn restart_listings(&mut self) {
        self.announce_subsystems(None);
        for (link, Listing { id, .. }) in std::mem::take(&mut self.listings) {
            self.start_listing((link, id));
        }
    }

    fn start_listing(&mut self, (link, id): ConnectionKey) {
        self.listings.insert(link, Listing { id, next: Some(Bookmark::default()) });
        self.answer((link, id), Answer::Listed(Listed::Start));
    }

    /// One of a tenant's volumes, by number. Of its pools' volumes, those count that are open. They come
    /// and go, so a connection that uses one is told only of that.
    pub(super) fn summarize(&self, connection: &Connection, index: usize) -> Option<Summary> {
        let tenant = &connection.initiator.tenant;
        let grants = &self.catalog.tenant(tenant)?.grants;
        let (volumes, pools) =
            grants.split_at(grants.partition_point(|grant| grant.pool.is_none()));
        let grant = if connection.grant.pool.is_some() && connection.presence.is_some() {
            (index == 0).then(|| connection.grant.clone())?
        } else if let Some(grant) = volumes.get(index) {
            grant.clone()
        } else {
            let usable = pools.iter().filter(|pool| pool.pool.is_some_and(|rights| rights.may_use));
            let mut open = usable.flat_map(|pool| {
                self.open_volumes_of(pool.served.key).map(move |open| (pool, open))
            });
            let (pool, (name, served)) = open.nth(index - volumes.len())?;
            pool.for_volume(name, served.clone())
        };
        let volume = &self.volumes[&grant.served.key];
        Some(Summary {
            tenant: tenant.clone(),
            volume: Text::of(&grant.name),
            geometry: grant.geometry(),
            is_durable: grant.served.volume.identity().lineage.is_durable,
            activity: grant.meter(tenant, &self.meters).activity(),
            has_writer: volume.admissions.has_writer(),
            location: volume.location(),
            problem: volume.problem().map(|problem| problem.why.into()),
            claim: volume.admissions.claim_summary(),
            is_scratch: grant.served.volume.is_scratch(),
            writers: volume.admissions.writers_summary(),
        })
    }
}
