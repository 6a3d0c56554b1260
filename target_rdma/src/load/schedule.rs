//! From a configuration to each tenant's share of each device.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use zcstore_cli::Usage;

use crate::config::{CheckedTenant, Config, DeviceId, Mistake, Terms};
use crate::qos::{self, Bucket, Device, Model, Policy, Share, calibrate};
use crate::volume_spec::VolumeSpec;

/// How long each figure of a model is measured for: when asked, and when there is none to use.
const CAREFUL_STEP: Duration = Duration::from_millis(800);
const QUICK_STEP: Duration = Duration::from_millis(80);
/// How often a device is measured before an SLO is refused, since anything can disturb a quick look.
const MEASUREMENTS: usize = 3;

/// Which devices may be measured if the file has no calibration for them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measuring {
    AnyDevice,
    /// Measuring a disk would create a file.
    OnlyMemory,
}

/// How the devices are divided. The next schedule keeps as much of it as it can.
#[derive(Clone)]
pub struct Schedule {
    epoch: Instant,
    measured: BTreeMap<DeviceId, Model>,
    /// By a tenant's name and its `max_iops`.
    caps: BTreeMap<(String, u64), Arc<Bucket>>,
    divisions: BTreeMap<DeviceId, Arc<Division>>,
}

struct Division {
    model: Model,
    /// By a tenant's name.
    shares: BTreeMap<String, (Terms, Share)>,
}

impl Default for Schedule {
    /// One that limits nobody.
    fn default() -> Self {
        let (measured, caps, divisions) = Default::default();
        Self { epoch: Instant::now(), measured, caps, divisions }
    }
}

impl Schedule {
    /// A tenant's share of the device of the volume at this place in the file.
    pub fn share(&self, config: &Config, tenant: &str, volume: usize) -> Option<Share> {
        Some(self.divisions.get(&config.devices[volume])?.shares.get(tenant)?.1.clone())
    }

    /// Divides each device among its tenants, unless it has only one and that asks for nothing.
    pub fn next(
        &self,
        config: &Config,
        workers: usize,
        measuring: Measuring,
    ) -> anyhow::Result<Self> {
        let cap = |tenant: &CheckedTenant| {
            let key = (tenant.name.clone(), tenant.terms.max_iops?);
            let bucket = self.caps.get(&key).cloned().unwrap_or_else(|| qos::cap(key.1));
            Some((key, bucket))
        };
        let caps = config.tenants.iter().filter_map(cap).collect();
        let mut next = Self {
            epoch: self.epoch,
            measured: self.measured.clone(),
            caps,
            divisions: BTreeMap::new(),
        };
        for (device, volume) in config.first_volumes() {
            let is_on_it = |tenant: &&CheckedTenant| {
                tenant.grants.iter().any(|it| config.devices[it.0] == device)
            };
            let users: Vec<_> = config.tenants.iter().filter(is_on_it).collect();
            if users.len() < 2
                && users.iter().all(|it| it.terms.slo.is_none() && it.terms.max_iops.is_none())
            {
                continue;
            }
            let division = next.division(
                config,
                volume,
                &users,
                workers,
                measuring,
                self.divisions.get(&device),
            )?;
            next.divisions.extend(division.map(|it| (device, it)));
        }
        Ok(next)
    }

    /// That of a volume's device, if its model can be had.
    fn division(
        &mut self,
        config: &Config,
        volume: usize,
        users: &[&CheckedTenant],
        workers: usize,
        measuring: Measuring,
        earlier: Option<&Arc<Division>>,
    ) -> anyhow::Result<Option<Arc<Division>>> {
        let device = &config.devices[volume];
        // Each worker copies memory by itself, and all use a disk together.
        let parallel = if *device == DeviceId::Memory { workers } else { 1 };
        let mut measurements = 1;
        loop {
            let Some(model) = self.model(config, volume, measuring)? else { return Ok(None) };
            let is_measured = self.measured.get(device) == Some(&model);
            let earlier = earlier.filter(|it| it.model == model);
            if let Some(same) = earlier.filter(|it| it.is_among(users)) {
                return Ok(Some(same.clone()));
            }
            match self.divide(config, model, users, parallel, earlier.map(|it| &**it)) {
                Err(unmet) if is_measured && measurements < MEASUREMENTS => {
                    log::warn!(
                        "{unmet}. Measuring again, in case the machine was busy; --calibrate avoids that"
                    );
                    self.measured.remove(device);
                    measurements += 1;
                }
                division => return Ok(Some(Arc::new(division?))),
            }
        }
    }

    /// The model of a volume's device, if it can be had.
    fn model(
        &mut self,
        config: &Config,
        volume: usize,
        measuring: Measuring,
    ) -> anyhow::Result<Option<Model>> {
        let device = config.devices[volume].clone();
        let written = config.models.iter().rfind(|it| config.devices[it.0] == device);
        if let Some(known) = written.map(|it| &it.1).or(self.measured.get(&device)) {
            return Ok(Some(known.clone()));
        }
        // A cluster that is away must not hold up the start, so none is measured unless that is asked for.
        if let DeviceId::Pool(pool) = &device {
            let mut users = config
                .tenants
                .iter()
                .filter(|it| it.grants.iter().any(|it| config.devices[it.0] == device));
            let Some(slo) = users.find_map(|it| it.slo_as_written.as_ref()) else {
                return Ok(Some(calibrate::typical_pool()));
            };
            let why =
                format_args!("an SLO on pool '{pool}' needs a [[calibration]]; run --calibrate");
            return Err(config.report(&Mistake::new(&slo.iops, "slo", why)).into());
        }
        if measuring == Measuring::OnlyMemory && device != DeviceId::Memory {
            let name = &config.volumes[volume].name;
            log::warn!(
                "no [[calibration]] covers the disk of volume '{name}', so no SLO on it is checked"
            );
            return Ok(None);
        }
        let model = config.measure(volume, QUICK_STEP)?;
        log::debug!("its model:\n{model}");
        Ok(Some(self.measured.entry(device).or_insert(model).clone()))
    }

    fn divide(
        &self,
        config: &Config,
        model: Model,
        users: &[&CheckedTenant],
        parallel: usize,
        earlier: Option<&Division>,
    ) -> Result<Division, Usage> {
        let policy = |tenant: &&CheckedTenant| {
            let Terms { slo, weight, max_iops } = tenant.terms;
            Policy {
                slo,
                weight,
                cap: max_iops.map(|it| self.caps[&(tenant.name.clone(), it)].clone()),
            }
        };
        let policies: Vec<_> = users.iter().map(policy).collect();
        let shares =
            Device::divide(model.clone(), &policies, parallel, self.epoch).map_err(|unmet| {
                let tenant = users[unmet.policy];
                let slo = tenant.slo_as_written.as_ref().expect("only an objective can be unmet");
                let value = if unmet.key == "iops" { &slo.iops } else { &slo.p95_latency_us };
                let why = format!(
                    "tenant '{}' asks for {}, which cannot be met: {}",
                    tenant.name,
                    value.get_ref(),
                    unmet.offer
                );
                config.report(&Mistake::new(value, unmet.key, why))
            })?;
        let entry = |(tenant, mut share): (&&CheckedTenant, Share)| {
            if let Some(earlier) = earlier.and_then(|it| it.share_on_same_terms(tenant)) {
                share.keep_reservation(earlier);
            }
            (tenant.name.clone(), (tenant.terms, share))
        };
        Ok(Division { model, shares: users.iter().zip(shares).map(entry).collect() })
    }
}

impl Division {
    fn share_on_same_terms(&self, tenant: &CheckedTenant) -> Option<&Share> {
        self.shares.get(&tenant.name).filter(|it| it.0 == tenant.terms).map(|it| &it.1)
    }

    fn is_among(&self, tenants: &[&CheckedTenant]) -> bool {
        self.shares.len() == tenants.len()
            && tenants.iter().all(|it| self.share_on_same_terms(it).is_some())
    }
}

impl Config {
    /// Measures every device, and returns tables to add to the file.
    pub fn calibrate(&self) -> anyhow::Result<String> {
        let mut tables = String::new();
        for volume in self.first_volumes().into_values() {
            let name = self.volumes[volume].name.replace('\\', r"\\").replace('"', "\\\"");
            write!(
                tables,
                "\n[[calibration]]\nvolume = \"{name}\"\n{}\n",
                self.measure(volume, CAREFUL_STEP)?
            )?;
        }
        Ok(tables)
    }

    fn first_volumes(&self) -> BTreeMap<DeviceId, usize> {
        self.devices
            .iter()
            .enumerate()
            .rev()
            .map(|(volume, device)| (device.clone(), volume))
            .collect()
    }

    fn measure(&self, volume: usize, step: Duration) -> anyhow::Result<Model> {
        let volume = &self.volumes[volume];
        log::info!("measuring the device of volume '{}'", volume.name);
        let model = match &volume.spec {
            VolumeSpec::Memory(..) => calibrate::memory(step),
            VolumeSpec::File(request) => calibrate::disk(request, step),
            VolumeSpec::Rbd(request) => calibrate::pool(request, step),
        };
        model.with_context(|| format!("cannot measure the device of volume '{}'", volume.name))
    }
}
