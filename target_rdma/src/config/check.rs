//! From the file as it is written to volumes and tenants that make sense.

use std::collections::BTreeSet;
use std::path::Path;

use super::names::{find, index_names};
use super::nvme_host::{self, CheckedHost};
use super::pool;
use super::syntax::{self, Mistake};
use super::tenant::{self, CheckedTenant};
use super::volume::{self, CheckedVolume};
use crate::qos::Model;

pub struct CheckedFile {
    pub volumes: Vec<CheckedVolume>,
    pub tenants: Vec<CheckedTenant>,
    pub hosts: Vec<CheckedHost>,
    /// Each with the place of a volume on its device.
    pub models: Vec<(usize, Model)>,
}

/// Paths are relative to `folder`.
pub fn check(file: syntax::File, folder: &Path) -> Result<CheckedFile, Mistake> {
    if file.volume.is_empty() && file.pool.is_empty() {
        return Err(Mistake {
            place: 0..0,
            key: "volume".into(),
            why: "there is no [[volume]], and no [[pool]]".into(),
        });
    }
    let mut places = index_names(file.volume.iter().map(|it| &it.name), "volume")?;
    let mut pools = index_names(file.pool.iter().map(|pool| &pool.name), "pool")?;
    pools.values_mut().for_each(|place| *place += places.len());
    index_names(file.tenant.iter().map(|it| &it.name), "tenant")?;
    let mut taken = BTreeSet::new();
    let volumes = file.volume.into_iter().map(|it| volume::check(it, folder, &mut taken));
    let mut volumes: Vec<_> = volumes.collect::<Result<_, _>>()?;
    for written in file.pool {
        volumes.push(pool::check(written, folder, &volumes)?);
    }
    let tenants = file.tenant.into_iter().map(|it| tenant::check(it, &places, &pools, folder));
    let mut tenants: Vec<_> = tenants.collect::<Result<_, _>>()?;
    if tenants.is_empty() {
        tenants.push(CheckedTenant::default_of(volumes.len()));
    }
    let hosts = nvme_host::check(file.nvme_host, &tenants, folder)?;
    places.extend(pools.into_iter().map(|(name, place)| (format!("{name}/"), place)));
    let models =
        file.calibration.into_iter().map(|syntax::Calibration { volume, read, write, curve }| {
            let model = Model { read, write, curve: curve.get_ref().clone() };
            if !model.is_sound() {
                return Err(Mistake::new(
                    &curve,
                    "curve",
                    "this is no measured calibration; run --calibrate again",
                ));
            }
            Ok((find(&places, &volume, "volume")?, model))
        });
    Ok(CheckedFile { volumes, tenants, hosts, models: models.collect::<Result<_, _>>()? })
}
