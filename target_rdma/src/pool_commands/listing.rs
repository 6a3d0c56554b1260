//! The commands that change nothing.

use std::collections::BTreeMap;

use zcstore_protocol::control::Text;
use zcstore_protocol::control::pool::{Entry, PoolInfo};
use zcstore_volume::Problem;

use super::{Done, Job, parse};
use crate::load::{Errands, PATIENCE};

impl Job {
    pub(super) fn list_pools(&self) -> Done {
        let pools =
            Vec::from_iter(self.grants.iter().filter_map(|grant| Some((grant, grant.pool?))));
        let errands = pools.iter().map(|(grant, _)| {
            let served = grant.served.clone();
            let look = move || match &served.pool {
                Some(pool) => Ok(pool.storage.space().map_err(|problem| problem.why)),
                None => Ok(Err(served.absence().unwrap_or_default())),
            };
            (grant.name.to_string().into(), look)
        });
        let spaces = Errands::default().run(errands.collect(), PATIENCE);
        let entries = pools.into_iter().zip(spaces).map(|((grant, rights), space)| {
            Entry::Pool(PoolInfo {
                tenant: self.tenant.clone(),
                name: Text::of(grant.name.trim_end_matches('/')),
                is_multi_target: grant.served.is_multi_target(),
                may_use: rights.may_use,
                may_manage: rights.may_manage,
                max_bytes: rights.max_bytes,
                space: space
                    .unwrap_or(Err("its storage does not answer".into()))
                    .map_err(Text::from),
            })
        });
        Ok(entries.collect())
    }

    pub(super) fn list(&self) -> Done {
        let granted = self.pool_of(self.subject.as_str())?;
        let (storage, key) = (&granted.pool.storage, granted.rights.key);
        if !self.subject.as_str().ends_with('/') {
            let name = parse(&self.subject, Some(false))?;
            let snapshots = storage.snapshots(&name)?;
            if snapshots.is_empty() && storage.size_of(&name)?.is_none() {
                return Err(Problem::missing(&name));
            }
            return Ok(snapshots.into_iter().map(Entry::Volume).collect());
        }

        let mut volumes = storage.volumes()?;
        // A record cannot say whether its client is still connected.
        let present = self.call(move |target| target.present_claims(key))?;
        let mut present = BTreeMap::from_iter(
            present.into_iter().map(|(name, claim)| (name.within_pool(), claim)),
        );
        for volume in &mut volumes {
            volume.claim = present.remove(volume.name.as_str()).unwrap_or(volume.claim.take());
        }
        Ok(volumes.into_iter().map(Entry::Volume).collect())
    }
}
