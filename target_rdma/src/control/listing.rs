//! Tells relays which volume a name leads to. A relay with several targets keeps a list of all the
//! names, so that it still knows them while this target is down.

use zcstore_protocol::control::link::{Answer, Listed};
use zcstore_protocol::control::{Access, Fault, Location, Text};
use zcstore_protocol::{ConnectionId, KeyName};

use super::Target;
use super::connection::ConnectionKey;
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
                let location = self.locate(&tenant, &volume, Access::ReadOnly, key);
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
        for (link, Listing { id, .. }) in std::mem::take(&mut self.listings) {
            self.start_listing((link, id));
        }
    }

    fn start_listing(&mut self, (link, id): ConnectionKey) {
        self.listings.insert(link, Listing { id, next: Some(Bookmark::default()) });
        self.answer((link, id), Answer::Listed(Listed::Start));
    }
}
