//! What a new catalog would do to the connections and the data that there are.
//!
//! An edit that only takes a client's access away means what it says. Any other that ends a
//! connection may be a slip, such as a rename or a file that is half saved, and has to be forced.

use std::collections::BTreeSet;

use zcstore_admin::Consequences;
use zcstore_protocol::control::{Access, Cause, ClaimSummary, Fault, Role, Text, shown_name};

use super::Target;
use super::connection::Connection;
use crate::catalog::{Catalog, Grant};

impl Target {
    pub(crate) fn foresee(&self, next: &Catalog) -> Consequences {
        let mut consequences = Consequences::default();
        let loses_one_tenant = self.catalog.differs_by_one_tenant_from(next);
        for (connection, state) in self.connections.values() {
            if connection.presence.is_some()
                && !state.has_ended()
                && let Err(fault) = present_grant(next, connection)
            {
                let is_lost_anyway = self.volumes[&connection.volume()].unavailability().is_some();
                let is_meant = self.only_takes_away(next, connection, loses_one_tenant);
                consequences.end(connection, fault, is_meant || is_lost_anyway);
            }
        }
        let kept: BTreeSet<_> = next.volumes().map(|served| served.key).collect();
        for (name, served) in self.catalog.named_volumes() {
            let is_closed = !kept.contains(&served.key);
            let is_replaced = next.volume(name).is_some_and(|next| next.key != served.key);
            let (name, volume) = (shown_name(name), &self.volumes[&served.key]);
            if is_closed && served.volume.pages().is_some() && volume.has_had_writer {
                consequences.harm(format!("discard the data of memory volume '{name}'"));
            }
            let Some(ClaimSummary { tenant, host, away_since }) = volume.admissions.claim_summary()
            else {
                continue;
            };
            match volume.unavailability().map(|fault| fault.cause()) {
                // It has no connection only because its file has gone, and goes on if that is put back.
                Some(Cause::Unavailable) if is_closed => consequences.harm(format!(
                    "give up the former file of volume '{name}', for which tenant '{tenant}' on host '{host}' is waiting"
                )),
                None if is_replaced && away_since.is_some() => consequences.harm(format!(
                    "replace volume '{name}', which tenant '{tenant}' on host '{host}' has claimed and may return to"
                )),
                _ => {}
            }
        }
        self.catalog.exposures_by(next).for_each(|exposure| consequences.harm(exposure));
        consequences
    }

    fn only_takes_away(
        &self,
        next: &Catalog,
        connection: &Connection,
        loses_one_tenant: bool,
    ) -> bool {
        let Connection { initiator, grant, .. } = connection;
        let tenant = initiator.tenant.as_str();
        if !next.has_volume_of(grant) {
            false
        } else if next.tenant(&initiator.tenant).is_none() {
            loses_one_tenant
        } else if let Some(origin) = &initiator.nvme {
            let is_gone = next.nvme_hosts.get(&origin.nqn).is_none();
            origin.check(next).is_ok() || (is_gone && self.catalog.differs_by_one_host_from(next))
        } else {
            // If it is still admitted, it has lost its grant, or the right to write.
            next.admits(tenant, initiator.key) || next.has_only_fewer_keys(&self.catalog, tenant)
        }
    }
}

/// The grant that lets a connection go on as it is, or why there is none.
pub fn present_grant<'a>(
    catalog: &'a Catalog,
    connection: &Connection,
) -> Result<&'a Grant, Fault> {
    let Connection { initiator, grant, .. } = connection;
    let name = shown_name(&grant.name);
    let refusal = |cause, reason: String| Err(Fault::new(Role::Target, cause, reason));
    // Only an observer has a stand-in, and it goes on with whatever takes the place of that.
    if !catalog.has_volume_of(grant) && !grant.served.is_absent {
        return refusal(
            Cause::NoSuchVolume,
            format!("has removed, renamed or replaced volume '{name}'"),
        );
    }
    if initiator.key.is_some_and(|key| !catalog.has_key(key)) {
        return refusal(Cause::Denied, "has withdrawn the key of this connection's link".into());
    }
    let is_for_pool = grant.pool.is_some() && connection.presence.is_none();
    let access = if is_for_pool { Access::Observe } else { Access::ReadOnly };
    let wanted = Text::of(&grant.name);
    let present = match (&initiator.nvme, catalog.tenant(&initiator.tenant)) {
        (Some(origin), Some(tenant)) => origin.check(catalog).and(tenant.grant(&wanted, access))?,
        _ => catalog.grant(&initiator.tenant, &wanted, access, initiator.key)?,
    };
    if (connection.is_writer() || connection.is_standby()) && present.is_read_only_as(grant) {
        return refusal(Cause::Denied, format!("now lets this tenant only read volume '{name}'"));
    }
    Ok(present)
}
