//! Measures the devices of a configuration.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use anyhow::{Context, anyhow};
use zcstore_volume::{CephPool, FileRequest};

use super::errands::{Errands, PATIENCE};
use super::look::{DeviceId, Lookout};
use super::occasion::Occasion;
use crate::config::{CheckedVolume, Config};
use crate::pool_spec::{PoolPlace, PoolSpec};
use crate::qos::{Model, calibrate};
use crate::volume_spec::VolumeSpec;

/// How long each figure of a model is measured for: when asked, and when there is none to use.
const CAREFUL_STEP: Duration = Duration::from_millis(800);
pub const QUICK_STEP: Duration = Duration::from_millis(80);
/// A measurement has some twenty steps, and first writes a scratch file.
const PATIENT_STEPS: u32 = 250;

impl Config {
    /// Measures every device, and returns tables to add to the file.
    pub fn calibrate(&self) -> anyhow::Result<String> {
        let (mut errands, mut devices) = (Errands::default(), Vec::new());
        let mut lookout =
            Lookout { occasion: Occasion::Start, state_folder: None, errands: &mut errands };
        let looks = lookout.look_at(self.volumes.iter());
        for (volume, look) in self.volumes.iter().zip(looks) {
            devices.push(Some(look.map_err(|error| self.blame(volume, error))?.device));
        }
        let mut tables = String::new();
        for volume in first_volumes(&devices).into_values().map(|place| &self.volumes[place]) {
            let name = volume.name.replace('\\', r"\\").replace('"', "\\\"");
            let model = measure(volume, CAREFUL_STEP, &mut errands)?;
            write!(tables, "\n[[calibration]]\nvolume = \"{name}\"\n{model}\n")?;
        }
        Ok(tables)
    }
}

/// The place of the first volume on each device.
pub fn first_volumes(devices: &[Option<DeviceId>]) -> BTreeMap<DeviceId, usize> {
    let places = devices.iter().enumerate().rev();
    places.filter_map(|(volume, device)| Some((device.clone()?, volume))).collect()
}

pub fn measure(
    volume: &CheckedVolume,
    step: Duration,
    errands: &mut Errands,
) -> anyhow::Result<Model> {
    log::info!("measuring the device of {}", volume.title());
    let model = match &volume.spec {
        VolumeSpec::Memory(..) => calibrate::memory(step),
        VolumeSpec::File(request) => {
            let (request, patience) = (request.clone(), PATIENCE + step * PATIENT_STEPS);
            errands.run_one(request.path.clone(), move || calibrate::disk(&request, step), patience)
        }
        VolumeSpec::Rbd(request) => calibrate::pool(request, step),
        VolumeSpec::Pool(PoolSpec { place: PoolPlace::Folder(folder), .. }) => {
            // The scratch file goes beside this one, which need not exist.
            let request =
                FileRequest { path: folder.path.join(".zcstore"), ..FileRequest::default() };
            errands.run_one(
                folder.path.clone(),
                move || calibrate::disk(&request, step),
                PATIENCE + step * PATIENT_STEPS,
            )
        }
        VolumeSpec::Pool(PoolSpec { place: PoolPlace::Rbd(request), .. }) => {
            let image = CephPool::new(request.clone())
                .any_volume()
                .map_err(|problem| anyhow!(problem.why))?;
            calibrate::pool(
                &image.context("it has no volume to read; create one, and fill it")?,
                step,
            )
        }
    };
    model.with_context(|| format!("cannot measure the device of {}", volume.title()))
}
