//! `--config`: many volumes, and tenants that share them.

mod check;
mod syntax;
mod tenant;
mod volume;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use zcstore_cli::{Usage, read_text};
use zcstore_metrics::Registry;
use zcstore_transport::link::Key;

use self::check::CheckedFile;
use self::syntax::Mistake;
use self::volume::CheckedVolume;
use crate::catalog::{Catalog, Grant};
use crate::qos::{Device, Model, Share, calibrate};
use crate::volume_spec::VolumeSpec;

const MAX_BYTES: u64 = 16 << 20;

/// How long each figure of a model is measured for: when asked, and when starting without one.
const CAREFUL_STEP: Duration = Duration::from_millis(800);
const QUICK_STEP: Duration = Duration::from_millis(80);

/// What volumes compete for: a disk by its device number, or else the memory.
type DeviceId = Option<u64>;

/// A file that has been checked.
pub struct Config {
    path: PathBuf,
    text: String,
    checked: CheckedFile,
    /// Each volume's.
    devices: Vec<DeviceId>,
}

/// By a tenant's place, and a device.
pub type Shares = BTreeMap<(usize, DeviceId), Share>;

impl Config {
    pub fn read(path: &Path) -> Result<Self, Usage> {
        let text = read_text(path, MAX_BYTES)
            .map_err(|error| Usage::new(format!("{}: {error:#}", path.display())))?;
        let checked =
            syntax::parse(&text).and_then(|file| check::check(file, &path.with_file_name("")));
        let checked = checked.map_err(|mistake| report(path, &text, &mistake))?;
        let devices = checked.volumes.iter().map(|it| device_of(&it.spec)).collect();
        Ok(Self { path: path.into(), text, checked, devices })
    }

    /// The tenants' own keys.
    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.checked.tenants.iter().filter_map(|tenant| tenant.key.clone())
    }

    /// Measures every device, and returns tables to add to the file.
    pub fn calibrate(&self) -> anyhow::Result<String> {
        let mut tables = String::new();
        for volume in self.first_volumes().into_values() {
            let name = self.checked.volumes[volume]
                .name
                .get_ref()
                .replace('\\', r"\\")
                .replace('"', "\\\"");
            write!(
                tables,
                "\n[[calibration]]\nvolume = \"{name}\"\n{}\n",
                self.measure(volume, CAREFUL_STEP)?
            )?;
        }
        Ok(tables)
    }

    fn first_volumes(&self) -> BTreeMap<DeviceId, usize> {
        self.devices.iter().enumerate().rev().map(|(volume, &device)| (device, volume)).collect()
    }

    fn measure(&self, volume: usize, step: Duration) -> anyhow::Result<Model> {
        let volume = &self.checked.volumes[volume];
        log::info!("measuring the device of volume '{}'", volume.name.get_ref());
        let model = match &volume.spec {
            VolumeSpec::Memory(..) => calibrate::memory(step),
            VolumeSpec::File(request) => calibrate::disk(request, step),
        };
        model.with_context(|| {
            format!("cannot measure the device of volume '{}'", volume.name.get_ref())
        })
    }

    /// Divides each device among its tenants, unless it has only one and that asks for nothing.
    pub fn schedule(&self, workers: usize) -> anyhow::Result<Shares> {
        let CheckedFile { tenants, models, .. } = &self.checked;
        let (mut shares, epoch) = (Shares::new(), Instant::now());
        for (device, volume) in self.first_volumes() {
            let is_on_it = |&tenant: &usize| {
                tenants[tenant].grants.iter().any(|it| self.devices[it.0] == device)
            };
            let users: Vec<_> = (0..tenants.len()).filter(is_on_it).collect();
            let policies: Vec<_> = users.iter().map(|&it| tenants[it].policy.clone()).collect();
            if policies.len() < 2 && policies.iter().all(|it| it.slo.is_none() && it.cap.is_none())
            {
                continue;
            }
            let kept = models.iter().rfind(|(volume, _)| self.devices[*volume] == device);
            let model =
                kept.map_or_else(|| self.measure(volume, QUICK_STEP), |(_, it)| Ok(it.clone()))?;
            log::debug!("its model:\n{model}");
            // Each worker copies memory by itself, and all use a disk together.
            let parallel = if device.is_none() { workers } else { 1 };
            let divided = Device::divide(model, &policies, parallel, epoch).map_err(|unmet| {
                let tenant = &tenants[users[unmet.policy]];
                let slo = tenant.slo_as_written.as_ref().expect("only an objective can be unmet");
                let value = if unmet.key == "iops" { &slo.iops } else { &slo.p95_latency_us };
                let why = format!(
                    "tenant '{}' asks for {}, which cannot be met: {}",
                    tenant.name,
                    value.get_ref(),
                    unmet.offer
                );
                report(&self.path, &self.text, &Mistake::new(value, unmet.key, why))
            })?;
            shares.extend(users.into_iter().map(|tenant| (tenant, device)).zip(divided));
        }
        Ok(shares)
    }

    /// Opens and creates the volumes. A link with one of `shared_keys` speaks for any tenant that
    /// has no key of its own.
    pub fn open(
        self,
        shares: &Shares,
        shared_keys: &[Key],
        meters: Registry,
        state_folder: Option<&Path>,
    ) -> anyhow::Result<Catalog> {
        let mut catalog = Catalog::new(Some(shared_keys.iter().map(Key::name).collect()), meters);
        let mut names = Vec::new();
        for CheckedVolume { name, spec, read_only } in self.checked.volumes {
            let name = name.into_inner();
            let volume = spec.make(state_folder).with_context(|| format!("volume '{name}'"))?;
            catalog.add_volume(&name, volume, read_only).map_err(anyhow::Error::msg)?;
            names.push(name);
        }
        for (index, tenant) in self.checked.tenants.into_iter().enumerate() {
            let grant = |&(volume, read_only): &(usize, bool)| Grant {
                share: shares.get(&(index, self.devices[volume])).cloned(),
                ..Grant::new(&names[volume], read_only)
            };
            let (key, grants) =
                (tenant.key.as_ref().map(Key::name), tenant.grants.iter().map(grant).collect());
            catalog.set_tenant(&tenant.name, key, grants).map_err(anyhow::Error::msg)?;
        }
        Ok(catalog)
    }
}

fn report(path: &Path, text: &str, mistake: &Mistake) -> Usage {
    let key =
        if mistake.key.is_empty() { String::new() } else { format!(", key `{}`", mistake.key) };
    Usage::new(format!("{}, line {}{key}: {}", path.display(), mistake.line(text), mistake.why))
}

fn device_of(spec: &VolumeSpec) -> DeviceId {
    let VolumeSpec::File(request) = spec else { return None };
    let metadata = request.path.metadata().or_else(|_| request.path.with_file_name(".").metadata());
    Some(metadata.map_or(0, |it| if it.is_file() || it.is_dir() { it.dev() } else { it.rdev() }))
}
