//! Checks one `[[tenant]]`.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use toml::Spanned;
use zcstore_control::Quota;
use zcstore_protocol::limits::MAX_TRANSFER;

use super::names::find;
use super::syntax::{self, Mistake, Paths, Size};
use crate::qos::Slo;

const IOPS: RangeInclusive<u64> = 1..=1_000_000_000;
const MAX_COUNT: u64 = 1_000_000;
const MAX_KEYS: usize = 16;

pub struct CheckedTenant {
    pub name: String,
    /// By the place of each volume or pool in the configuration.
    pub grants: Vec<(usize, Rights)>,
    pub terms: Terms,
    pub slo_as_written: Option<syntax::Slo>,
    pub quota: Quota,
    pub key_files: Vec<Spanned<PathBuf>>,
}

#[derive(Clone, Copy, Default)]
pub struct Rights {
    pub may_read: bool,
    pub may_write: bool,
    /// It means nothing for a volume.
    pub may_manage: bool,
}

/// What a tenant asks of the scheduler.
#[derive(Clone, Copy, PartialEq)]
pub struct Terms {
    pub slo: Option<Slo>,
    pub weight: u64,
    pub max_iops: Option<u64>,
}

impl CheckedTenant {
    /// The only tenant where there is no `[[tenant]]`. It has all of this many volumes.
    pub fn default_of(volumes: usize) -> Self {
        Self {
            name: String::new(),
            grants: (0..volumes)
                .map(|volume| {
                    (volume, Rights { may_read: true, may_write: true, may_manage: true })
                })
                .collect(),
            terms: Terms { slo: None, weight: 1, max_iops: None },
            slo_as_written: None,
            quota: Quota::default(),
            key_files: Vec::new(),
        }
    }
}

pub fn check(
    written: syntax::Tenant,
    places: &BTreeMap<String, usize>,
    pool_places: &BTreeMap<String, usize>,
    folder: &Path,
) -> Result<CheckedTenant, Mistake> {
    let syntax::Tenant {
        name,
        volumes,
        read_only_volumes,
        pools,
        read_only_pools,
        managed_pools,
        slo,
        weight,
        max_iops,
        max_connections,
        max_queues,
        max_lent_memory,
        psk_file,
    } = written;
    let mut grants = BTreeMap::new();
    for (key, list, places, may_write) in [
        ("volumes", volumes, places, true),
        ("read_only_volumes", read_only_volumes, places, false),
        ("pools", pools, pool_places, true),
        ("read_only_pools", read_only_pools, pool_places, false),
    ] {
        for name in list {
            let rights = Rights { may_read: true, may_write, may_manage: false };
            if grants.insert(find(places, &name, key)?, rights).is_some() {
                let kind = if key.ends_with("pools") { "pool" } else { "volume" };
                return Err(Mistake::new(
                    &name,
                    key,
                    format_args!("the tenant has this {kind} already"),
                ));
            }
        }
    }
    for pool in managed_pools {
        grants.entry(find(pool_places, &pool, "managed_pools")?).or_default().may_manage = true;
    }
    if grants.is_empty() {
        return Err(Mistake::new(
            &name,
            "name",
            "this tenant needs `volumes` or `read_only_volumes`, or a list of pools",
        ));
    }

    for (key, value) in [("weight", &weight), ("max_iops", &max_iops)] {
        if let (Some(value), Some(_)) = (value, &slo) {
            return Err(Mistake::new(
                value,
                key,
                "it is for best-effort tenants; leave it or `slo` out",
            ));
        }
    }
    let terms = Terms {
        slo: slo.as_ref().map(objective).transpose()?,
        weight: weight.map_or(Ok(1), |it| within(&it, "weight", 1..=10_000))?,
        max_iops: max_iops.map(|it| within(&it, "max_iops", IOPS)).transpose()?,
    };
    let limit =
        |value: Option<_>, key, most| value.map(|it| within(&it, key, 1..=most)).transpose();
    let quota = Quota {
        connections: limit(max_connections, "max_connections", MAX_COUNT)?,
        queues: limit(max_queues, "max_queues", MAX_COUNT)?,
        lent_bytes: limit(max_lent_memory.as_ref().map(bytes), "max_lent_memory", i64::MAX as u64)?,
    };
    Ok(CheckedTenant {
        name: name.into_inner(),
        grants: grants.into_iter().collect(),
        terms,
        slo_as_written: slo,
        quota,
        key_files: psk_file.map_or(Ok(Vec::new()), |written| key_files(&written, folder))?,
    })
}

fn key_files(written: &Spanned<Paths>, folder: &Path) -> Result<Vec<Spanned<PathBuf>>, Mistake> {
    let paths = match written.get_ref() {
        Paths::One(path) => std::slice::from_ref(path),
        Paths::Several(paths) => paths,
    };
    // Taken for no key, it would open the tenant to any relay.
    if paths.is_empty() {
        return Err(Mistake::new(written, "psk_file", "name a key file, or leave the key out"));
    }
    if paths.len() > MAX_KEYS {
        let why = format_args!("a tenant has at most {MAX_KEYS} keys");
        return Err(Mistake::new(written, "psk_file", why));
    }
    Ok(paths.iter().map(|path| Spanned::new(written.span(), folder.join(path))).collect())
}

fn bytes(size: &Spanned<Size>) -> Spanned<i64> {
    Spanned::new(size.span(), size.get_ref().0.try_into().unwrap_or(i64::MAX))
}

fn objective(slo: &syntax::Slo) -> Result<Slo, Mistake> {
    let optional = |value: &Option<_>, key, range, default| {
        value.as_ref().map_or(Ok(default), |it| within(it, key, range))
    };
    let size = slo.request_size.as_ref().map(bytes);
    Ok(Slo {
        iops: within(&slo.iops, "iops", IOPS)?,
        p95_latency_us: within(&slo.p95_latency_us, "p95_latency_us", 1..=60_000_000)?,
        read_percent: optional(&slo.read_percent, "read_percent", 0..=100, 100)? as u8,
        request_bytes: optional(&size, "request_size", 1..=MAX_TRANSFER.into(), 4096)? as u32,
        burst_ms: optional(&slo.burst_ms, "burst_ms", 1..=60_000, 100)?,
    })
}

fn within(value: &Spanned<i64>, key: &str, range: RangeInclusive<u64>) -> Result<u64, Mistake> {
    let (number, least, most) = (*value.get_ref(), range.start(), range.end());
    let outside = || {
        Mistake::new(
            value,
            key,
            format_args!("{number} is outside the allowed range of {least} to {most}"),
        )
    };
    number.try_into().ok().filter(|it| range.contains(it)).ok_or_else(outside)
}
