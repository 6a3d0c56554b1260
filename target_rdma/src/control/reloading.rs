//! A new catalog takes the place of the old. Only the connections that it treats differently notice.

use zcstore_control::JobGroup;
use zcstore_protocol::control::Notice;
use zcstore_protocol::control::link::Answer;

use super::Target;
use super::connection::{Closing, Connection, ConnectionKey, Event, Stage, State};
use super::consequences::present_grant;
use super::links::withdrawn_key;
use crate::catalog::{Catalog, ServedVolume, VolumeKey};
use crate::qos::Share;
use crate::queue::Order;

/// No tenant's jobs wait behind the closing of a volume.
const CATALOG_JOBS: JobGroup = JobGroup(u64::MAX);

/// What came of replacing a catalog. Dropping it may block, since that closes volumes.
pub struct Reloaded {
    /// A line for each connection that has been ended.
    pub ended: Vec<String>,
    _former: Catalog,
}

impl Target {
    /// Replaces the catalog, or changes nothing. `force` lets it do what an edit may not have meant.
    pub fn reload(&mut self, catalog: Catalog, force: bool) -> Result<Reloaded, String> {
        let consequences = self.foresee(&catalog);
        if let Some(why) = consequences.refusal(force) {
            self.background.discard(CATALOG_JOBS, catalog);
            return Err(why);
        }
        let former = self.install(catalog);
        for key in self.connections.keys().copied().collect::<Vec<_>>() {
            // One that has failed still has its queues, until its relay closes it.
            let (connection, state) = &self.connections[&key];
            if matches!(
                state,
                State::Closing(Closing { stage: Stage::Fencing | Stage::Releasing, .. })
            ) {
                continue;
            }
            match present_grant(&self.catalog, connection) {
                Ok(grant) => self.change_share(key, grant.share.clone()),
                Err(fault) => self.events.push_back((key, Event::End(fault))),
            }
        }
        self.settle();
        self.review_hosts();
        let is_withdrawn = |key| !self.catalog.has_key(key);
        let links = self.links.iter().filter(|(_, it)| it.peer.key.is_some_and(is_withdrawn));
        for id in links.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.end_link(id, Some(withdrawn_key()));
        }
        self.settle();
        Ok(Reloaded { ended: consequences.ended, _former: former })
    }

    /// Returns the former catalog.
    pub(super) fn install(&mut self, catalog: Catalog) -> Catalog {
        self.volumes.values_mut().for_each(|it| it.is_in_catalog = false);
        for served in catalog.volumes() {
            self.add_volume(served).is_in_catalog = true;
        }
        if let Some(listener) = &mut self.listener {
            listener.set_keys(catalog.keys());
        }
        catalog.update_meters(&self.meters);
        let former = std::mem::replace(&mut self.catalog, catalog);
        former.volumes().for_each(|it| self.close_if_unused(it.key));
        for key in Vec::from_iter(self.pooled.keys().cloned()) {
            self.advance_pooled(&key, true);
        }
        for (name, served) in self.catalog.pools() {
            if let Some(why) =
                served.absence().filter(|_| former.volumes().all(|other| other.key != served.key))
            {
                log::error!("pool '{name}' is unavailable: {why}");
            }
        }
        self.report_health();
        self.restart_listings();
        former
    }

    /// Lets go of a volume that is not in the catalog, once nothing needs it.
    pub(super) fn close_if_unused(&mut self, key: VolumeKey) {
        let Some(volume) =
            self.volumes.get(&key).filter(|volume| !volume.is_in_catalog && volume.is_at_rest())
        else {
            return;
        };
        if let Some(pooled) = volume.pooled.clone() {
            return self.advance_pooled(&pooled, false);
        }
        let closed = self.remove_volume(key);
        self.background.discard(CATALOG_JOBS, closed);
    }

    fn change_share(&mut self, key: ConnectionKey, share: Option<Share>) {
        let Some((Connection { grant, was_admitted, .. }, state)) = self.connections.get_mut(&key)
        else {
            return;
        };
        match (&grant.share, &share) {
            (None, None) => return,
            (Some(former), Some(share)) if former.is_same_division(share) => return,
            _ => {}
        }
        state
            .tasks()
            .for_each(|task| self.workers.order(task, Order::ChangeShare(share.clone(), self.now)));
        let [was_urgent, is_urgent] =
            [&grant.share, &share].map(|it| it.as_ref().is_some_and(Share::is_reserved));
        grant.share = share;
        if was_urgent != is_urgent && *was_admitted {
            self.answer(key, Answer::Urgency(is_urgent));
        }
    }

    /// Has a volume's queues accept its present size, and tells its connections if it has grown.
    pub fn update_capacity(&mut self, served: &ServedVolume) {
        let bytes = served.volume.geometry().capacity;
        let Some(volume) = self.volumes.get(&served.key).filter(|_| served.capacity.grow(bytes))
        else {
            return;
        };
        for key in volume.connections.clone() {
            if matches!(self.connections[&key].1, State::Open(_)) {
                self.answer(key, Answer::Notice(Notice::Grown(bytes)));
            }
        }
    }
}
