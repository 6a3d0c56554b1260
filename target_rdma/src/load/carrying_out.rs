//! From a plan to open volumes, and from those to what is being served.

use std::sync::Arc;
use std::time::Duration;

use zcstore_transport::TargetFabric;
use zcstore_volume::Volume;

use super::course::Course;
use super::errands::PATIENCE;
use super::occasion::Occasion;
use super::open_volume::{LoadedVolume, OpenVolume, Store};
use super::opening::{self, Undo};
use super::plan::Planned;
use super::{Loaded, Loader};
use crate::catalog::{Catalog, ServedVolume};
use crate::config::CheckedVolume;
use crate::volume_spec::VolumeSpec;

/// A plan whose volumes are open, or have their stand-ins.
pub struct Opened {
    plan: Planned,
    volumes: Vec<LoadedVolume>,
    undo: Vec<Undo>,
}

impl Opened {
    pub fn catalog(&self) -> Catalog {
        self.plan.catalog(&self.volumes)
    }
}

/// What a commit has done.
pub struct Committed {
    pub changes: Vec<String>,
    /// The target has yet to learn the new size of each of these.
    pub grown: Vec<Arc<ServedVolume>>,
}

impl Loader {
    /// With a `timeout`, an image on Ceph has to be found within it. Without one, the image is looked
    /// for in the background.
    pub fn open(
        &mut self,
        mut plan: Planned,
        fabrics: &[Arc<dyn TargetFabric>],
        timeout: Option<Duration>,
    ) -> anyhow::Result<Opened> {
        let mut undo = self.extend_files(&plan)?;
        let open_file = |(volume, course): (&CheckedVolume, &Course)| {
            let (VolumeSpec::File(request), Course::Open(..)) = (&volume.spec, course) else {
                return None;
            };
            let (request, folder) = (request.clone(), self.settings.state_folder.clone());
            Some((request.path.clone(), move || opening::open_file(&request, folder.as_deref())))
        };
        let errands = plan.config.volumes.iter().zip(&plan.courses).filter_map(open_file).collect();
        let mut files = self.errands.run(errands, PATIENCE).into_iter().map(|opened| {
            let (file, step) = opened?;
            undo.push(step);
            Ok(file)
        });

        let mut new = Vec::new();
        for (index, (volume, course)) in
            plan.config.volumes.iter().zip(&mut plan.courses).enumerate()
        {
            let Course::Open(device, file) = course else { continue };
            match opening::serve(
                &volume.spec,
                device.clone(),
                &mut files,
                fabrics,
                self.settings.state_folder.as_deref(),
                timeout,
            ) {
                Ok(open) => new.push((index, open)),
                Err(error) => *course = Course::Miss(plan.config.blame(volume, error), *file),
            }
        }
        self.check_misses(&plan)?;
        let mut volumes = plan.volumes(&self.loaded.volumes);
        new.into_iter().for_each(|(index, open)| volumes[index].state = Ok(open));
        Ok(Opened { plan, volumes, undo })
    }

    fn extend_files(
        &mut self,
        Planned { config, courses, .. }: &Planned,
    ) -> anyhow::Result<Vec<Undo>> {
        let mut undo = Vec::new();
        for (volume, course) in config.volumes.iter().zip(courses) {
            if let Course::Keep(OpenVolume { store: Store::File(file), .. }, capacity) = course
                && let VolumeSpec::File(request) = &volume.spec
                && *capacity > file.geometry().capacity
            {
                let (file, capacity) = (file.clone(), *capacity);
                let extend = move || opening::extend(file, capacity);
                let extended = self.errands.run_one(request.path.clone(), extend, PATIENCE);
                undo.push(extended.map_err(|error| config.blame(volume, error))?);
            }
        }
        Ok(undo)
    }

    /// Whether a recovery has come upon anything that the target does not know.
    pub fn has_news(&self, Opened { plan, volumes, .. }: &Opened) -> bool {
        let is_new = |(volume, loaded): (&CheckedVolume, &LoadedVolume)| {
            !Arc::ptr_eq(self.loaded.volumes[&volume.name].served(), loaded.served())
        };
        plan.keys.unreadable() != self.loaded.keys.unreadable()
            || plan.config.volumes.iter().zip(volumes).any(is_new)
    }

    pub fn commit(&mut self, Opened { plan, volumes, undo }: Opened) -> Committed {
        undo.into_iter().for_each(Undo::dismiss);
        let mut grown = Vec::new();
        for (volume, course) in plan.config.volumes.iter().zip(&plan.courses) {
            if let Course::Keep(OpenVolume { served, store: Store::File(file), .. }, capacity) =
                course
                && let VolumeSpec::File(request) = &volume.spec
                && plan.occasion != Occasion::Recovery
            {
                file.set_path(request.path.clone());
                grown.extend((*capacity > file.geometry().capacity).then(|| served.clone()));
                file.grow(*capacity);
            }
        }
        let description = plan.describe(&volumes);
        let changes = description.changes_since(&self.loaded.description);
        let changes = [plan.remarks(&self.loaded.volumes), changes].concat();

        let Planned { occasion, config, keys, schedule, .. } = plan;
        // The target logs its volumes' troubles itself, and a reload prints these.
        if occasion == Occasion::Start {
            keys.troubles(&config).iter().for_each(|trouble| log::error!("{trouble}"));
        } else if occasion == Occasion::Recovery {
            changes.iter().for_each(|change| log::info!("recovered: {change}"));
        }
        let volumes =
            config.volumes.iter().map(|volume| volume.name.clone()).zip(volumes).collect();
        self.loaded = Loaded { config: Some(config), keys, volumes, schedule, description };
        Committed { changes, grown }
    }
}
