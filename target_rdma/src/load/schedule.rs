//! From a configuration to each tenant's share of each device.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use zcstore_cli::Usage;

use super::calibration::{QUICK_STEP, first_volumes, measure};
use super::errands::Errands;
use super::look::DeviceId;
use super::occasion::Occasion;
use crate::config::{CheckedTenant, Config, Mistake, Terms};
use crate::qos::{self, Bucket, Device, Model, Policy, Share, calibrate};

/// How often a device is measured before an SLO is refused, since anything can disturb a quick look.
const MEASUREMENTS: usize = 3;

/// What a schedule is made for.
pub struct Demand<'a> {
    pub config: &'a Config,
    /// Each volume's, unless it is unavailable.
    pub devices: Vec<Option<DeviceId>>,
    pub workers: usize,
    pub occasion: Occasion,
    pub errands: &'a mut Errands,
}

impl<'a> Demand<'a> {
    fn is_on(&self, volume: usize, device: &DeviceId) -> bool {
        self.devices[volume].as_ref() == Some(device)
    }

    fn users_of(&self, device: &DeviceId) -> Vec<&'a CheckedTenant> {
        let is_on_it = |tenant: &&CheckedTenant| {
            tenant.grants.iter().any(|&(volume, _)| self.is_on(volume, device))
        };
        self.config.tenants.iter().filter(is_on_it).collect()
    }

    fn written_model(&self, device: &DeviceId) -> Option<&'a Model> {
        let written = self.config.models.iter().rfind(|(volume, _)| self.is_on(*volume, device));
        written.map(|(_, model)| model)
    }
}

/// A device that could not be divided. It stays as it was.
pub struct Undivided {
    pub device: DeviceId,
    pub error: anyhow::Error,
    /// Whether the file alone shows that. Another measurement may turn out better.
    pub is_mistake: bool,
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
    pub fn share(&self, tenant: &str, device: &DeviceId) -> Option<Share> {
        Some(self.divisions.get(device)?.shares.get(tenant)?.1.clone())
    }

    /// Divides each device among its tenants, unless it has only one and that asks for nothing.
    pub fn next(&self, demand: &mut Demand<'_>) -> (Self, Vec<Undivided>) {
        let cap = |tenant: &CheckedTenant| {
            let key = (tenant.name.clone(), tenant.terms.max_iops?);
            let bucket = self.caps.get(&key).cloned().unwrap_or_else(|| qos::cap(key.1));
            Some((key, bucket))
        };
        let caps = demand.config.tenants.iter().filter_map(cap).collect();
        let mut next = Self {
            epoch: self.epoch,
            measured: self.measured.clone(),
            caps,
            divisions: BTreeMap::new(),
        };
        let mut undivided = Vec::new();
        for (device, volume) in first_volumes(&demand.devices) {
            let (users, earlier) = (demand.users_of(&device), self.divisions.get(&device));
            let asks =
                |user: &&CheckedTenant| user.terms.slo.is_some() || user.terms.max_iops.is_some();
            if users.len() < 2 && !users.iter().any(asks) {
                continue;
            }
            let division =
                next.division(demand, &device, volume, &users, earlier).unwrap_or_else(|error| {
                    let is_mistake = demand.written_model(&device).is_some()
                        || matches!(device, DeviceId::Pool(_));
                    undivided.push(Undivided { device: device.clone(), error, is_mistake });
                    earlier.cloned()
                });
            next.divisions.extend(division.map(|division| (device, division)));
        }
        (next, undivided)
    }

    /// That of the device under `volume`, unless it needs no model now.
    fn division(
        &mut self,
        demand: &mut Demand<'_>,
        device: &DeviceId,
        volume: usize,
        users: &[&CheckedTenant],
        earlier: Option<&Arc<Division>>,
    ) -> anyhow::Result<Option<Arc<Division>>> {
        // Each worker copies memory by itself, and all use a disk together.
        let parallel = if *device == DeviceId::Memory { demand.workers } else { 1 };
        let mut measurements = 1;
        loop {
            let Some(model) = self.model(demand, device, volume, users)? else { return Ok(None) };
            let is_measured = self.measured.get(device) == Some(&model);
            let earlier = earlier.filter(|earlier| earlier.model == model);
            if let Some(same) = earlier.filter(|earlier| earlier.is_among(users)) {
                return Ok(Some(same.clone()));
            }
            match self.divide(demand.config, model, users, parallel, earlier.map(Arc::as_ref)) {
                // Measuring at every retry would load the device for as long as the SLO stands.
                Err(unmet)
                    if is_measured
                        && measurements < MEASUREMENTS
                        && demand.occasion != Occasion::Recovery =>
                {
                    log::info!(
                        "{unmet}. Measuring again, in case the machine was busy; --calibrate avoids that"
                    );
                    self.measured.remove(device);
                    measurements += 1;
                }
                division => return Ok(Some(Arc::new(division?))),
            }
        }
    }

    fn model(
        &mut self,
        demand: &mut Demand<'_>,
        device: &DeviceId,
        volume: usize,
        users: &[&CheckedTenant],
    ) -> anyhow::Result<Option<Model>> {
        if let Some(known) = demand.written_model(device).or(self.measured.get(device)) {
            return Ok(Some(known.clone()));
        }
        match (device, users.iter().find_map(|user| user.slo_as_written.as_ref())) {
            // A cluster that is away must not hold up the start, so none is measured unless that is asked for.
            (DeviceId::Pool(_), None) => Ok(Some(calibrate::typical_pool())),
            (DeviceId::Pool(pool), Some(slo)) => {
                let why = format_args!(
                    "an SLO on pool '{pool}' needs a [[calibration]]; run --calibrate"
                );
                Err(demand.config.report(&Mistake::new(&slo.iops, "slo", why)).into())
            }
            // Any model will do for weights and limits.
            (_, None) if demand.occasion.is_only_asking() => Ok(None),
            _ => {
                let model = measure(&demand.config.volumes[volume], QUICK_STEP, demand.errands)?;
                log::debug!("its model:\n{model}");
                Ok(Some(self.measured.entry(device.clone()).or_insert(model).clone()))
            }
        }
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
