//! Checks one `[[tenant]]`, and reads its key.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::Path;

use toml::Spanned;
use zcstore_cli::read_key;
use zcstore_protocol::limits::MAX_TRANSFER;
use zcstore_transport::link::Key;

use super::check::find;
use super::syntax::{self, Mistake};
use crate::qos::{self, Policy, Slo};

const IOPS: RangeInclusive<u64> = 1..=1_000_000_000;

pub struct CheckedTenant {
    pub name: String,
    /// Each volume's place in the file, and whether the tenant may only read it.
    pub grants: Vec<(usize, bool)>,
    pub policy: Policy,
    pub slo_as_written: Option<syntax::Slo>,
    pub key: Option<Key>,
}

pub fn check(
    written: syntax::Tenant,
    places: &BTreeMap<String, usize>,
    folder: &Path,
) -> Result<CheckedTenant, Mistake> {
    let syntax::Tenant { name, volumes, read_only_volumes, slo, weight, max_iops, psk_file } =
        written;
    let mut grants = BTreeMap::new();
    for (key, list, read_only) in
        [("volumes", volumes, false), ("read_only_volumes", read_only_volumes, true)]
    {
        for volume in list {
            if grants.insert(find(places, &volume, key)?, read_only).is_some() {
                return Err(Mistake::new(&volume, key, "the tenant has this volume already"));
            }
        }
    }
    if grants.is_empty() {
        return Err(Mistake::new(
            &name,
            "name",
            "this tenant needs `volumes` or `read_only_volumes`",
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
    let policy = Policy {
        slo: slo.as_ref().map(objective).transpose()?,
        weight: weight.map_or(Ok(1), |it| within(&it, "weight", 1..=10_000))?,
        cap: max_iops.map(|it| within(&it, "max_iops", IOPS)).transpose()?.map(qos::cap),
    };
    let key = psk_file.map(|it| {
        read_key(&folder.join(it.get_ref())).map_err(|why| Mistake::new(&it, "psk_file", why))
    });
    Ok(CheckedTenant {
        name: name.into_inner(),
        grants: grants.into_iter().collect(),
        policy,
        slo_as_written: slo,
        key: key.transpose()?,
    })
}

fn objective(slo: &syntax::Slo) -> Result<Slo, Mistake> {
    let optional = |value: &Option<_>, key, range, default| {
        value.as_ref().map_or(Ok(default), |it| within(it, key, range))
    };
    let size = slo.request_size.as_ref().map(|it| Spanned::new(it.span(), it.get_ref().0 as i64));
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
