//! The lists of volumes, pools and snapshots.

use std::time::SystemTime;

use anyhow::{bail, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};
use zcstore_cli::units::approximate_size;
use zcstore_client::{PoolStatus, PoolVolume};

use super::{Flags, Printout};
use crate::status::describe_claim;
use crate::table;

const VOLUME_TITLES: [&str; 8] =
    ["VOLUME", "SIZE", "USED", "SOURCE", "MAX IOPS", "MAX BANDWIDTH", "CLAIM", "HOST"];
const POOL_TITLES: [&str; 7] =
    ["POOL", "KIND", "RIGHTS", "FREE", "TOTAL", "PROVISIONED", "MAX SIZE"];

/// It prints what it can, and then fails if a pool could not be listed. A script must not take that
/// pool's volumes to be gone.
pub fn volumes(flags: &Flags, wanted: Option<&str>) -> anyhow::Result<()> {
    let mut problems = Vec::new();
    flags.run(|client| {
        let (mut pools, targets) = client.pools()?;
        let names = Vec::from_iter(pools.iter().map(|pool| format!("'{}'", pool.name))).join(", ");
        pools.retain(|pool| wanted.is_none_or(|name| name == pool.name));
        let down = Vec::from_iter(targets.iter().filter(|target| !target.is_up).map(|target| &*target.address)).join(" or ");
        match (wanted, &*names, &*down) {
            _ if !pools.is_empty() => {}
            (_, "", "") => bail!("this tenant has no pool; give the target --pool NAME=FOLDER, or a [[pool]] in its --config"),
            (Some(name), names, "") => bail!("this tenant has no pool '{}', only {names}", name.escape_debug()),
            _ => bail!("the target at {down} is not answering, and no other has the pool"),
        }
        if wanted.is_none() && !down.is_empty() {
            problems.push(format!("the target at {down} is not answering, and may have other pools; name a pool to list only that"));
        }

        let (mut volumes, mut listed) = (Vec::new(), Vec::new());
        for pool in &pools {
            let found = pool.space.clone().and_then(|_| client.volumes(&pool.name).map_err(|error| error.to_string()));
            problems.extend(found.as_ref().err().map(|why| format!("pool '{}' is unavailable: {why}", pool.name)));
            listed.push((pool, found.as_deref().map(|its| its.iter().map(|volume| volume.size).fold(0, u64::saturating_add)).map_err(String::clone)));
            volumes.extend(found.unwrap_or_default());
        }
        let text = [table::format(VOLUME_TITLES, volumes.iter().map(volume_row)), table::format(POOL_TITLES, listed.iter().map(pool_row))];
        let object = json!({
            "volumes": Vec::from_iter(volumes.iter().map(describe_volume)),
            "pools": Vec::from_iter(listed.iter().map(describe_pool)),
        });
        Ok(Printout { text: text.join("\n\n"), object })
    })?;
    ensure!(problems.is_empty(), "{}", problems.join("; "));
    Ok(())
}

pub fn snapshots(snapshots: &[PoolVolume]) -> Printout {
    let row = |PoolVolume { name, size, used, created, .. }: &PoolVolume| {
        vec![
            name.clone(),
            approximate_size(*size),
            known(used.map(approximate_size)),
            known(created.map(date)),
        ]
    };
    let describe = |PoolVolume { name, size, used, created, .. }: &PoolVolume| json!({ "name": name, "size": size, "used": used, "created": created.map(date) });
    Printout {
        text: table::format(["SNAPSHOT", "SIZE", "USED", "CREATED"], snapshots.iter().map(row)),
        object: json!({ "snapshots": Vec::from_iter(snapshots.iter().map(describe)) }),
    }
}

fn known(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

fn date(time: SystemTime) -> String {
    Timestamp::try_from(time).unwrap_or_default().to_string()
}

fn volume_row(volume: &PoolVolume) -> Vec<String> {
    let claim = volume.claim.as_ref();
    vec![
        volume.name.clone(),
        approximate_size(volume.size),
        known(volume.used.map(approximate_size)),
        known(volume.source.as_ref()),
        known(volume.max_iops),
        known(volume.max_bandwidth.map(|rate| format!("{}/s", approximate_size(rate)))),
        known(claim.map(|claim| {
            format!("{}{}", claim.tenant, if claim.away_since.is_some() { " (away)" } else { "" })
        })),
        known(claim.map(|claim| &claim.host)),
    ]
}

fn describe_volume(volume: &PoolVolume) -> Value {
    json!({
        "name": volume.name,
        "size": volume.size,
        "used": volume.used,
        "created": volume.created.map(date),
        "source": volume.source,
        "max_iops": volume.max_iops,
        "max_bandwidth": volume.max_bandwidth,
        "claim": volume.claim.as_ref().map(describe_claim),
    })
}

/// With the total size of its volumes, or why they could not be listed.
type ListedPool<'a> = (&'a PoolStatus, Result<u64, String>);

fn kind(pool: &PoolStatus) -> &'static str {
    if pool.is_on_ceph { "rbd" } else { "folder" }
}

fn pool_row((pool, provisioned): &ListedPool<'_>) -> Vec<String> {
    let rights = [pool.may_use.then_some("use"), pool.may_manage.then_some("manage")];
    let space = pool.space.as_ref().ok();
    let sizes = [
        space.map(|space| space.free),
        space.map(|space| space.total),
        provisioned.clone().ok(),
        pool.max_size,
    ];
    let words = [
        pool.name.clone(),
        kind(pool).into(),
        Vec::from_iter(rights.into_iter().flatten()).join(", "),
    ];
    words.into_iter().chain(sizes.map(|size| known(size.map(approximate_size)))).collect()
}

fn describe_pool((pool, provisioned): &ListedPool<'_>) -> Value {
    let space = pool.space.as_ref().ok();
    json!({
        "name": pool.name,
        "kind": kind(pool),
        "may_use": pool.may_use,
        "may_manage": pool.may_manage,
        "free": space.map(|space| space.free),
        "total": space.map(|space| space.total),
        "provisioned": provisioned.as_ref().ok(),
        "max_size": pool.max_size,
        "problem": provisioned.as_ref().err(),
    })
}
