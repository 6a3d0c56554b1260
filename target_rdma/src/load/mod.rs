//! From the target's files to its catalog, at the start and at each reload.
//!
//! 1. [`Loader::plan`] reads and checks everything, and changes nothing.
//! 2. [`Loader::open`] opens what is new and extends what grows. Dropping its result undoes that.
//! 3. The target takes the new catalog, which is the only step that it can refuse.
//! 4. [`Loader::commit`] keeps the result, and says what has changed.

mod describe;
mod matching;
mod open_volume;
mod opening;
mod schedule;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use zcstore_admin::Description;
use zcstore_cli::{Usage, read_key};
use zcstore_os::host;
use zcstore_protocol::control::shown_name;
use zcstore_rbd::Login;
use zcstore_transport::TargetFabric;
use zcstore_transport::link::Key;

use self::matching::Kept;
use self::open_volume::OpenVolume;
use self::opening::Undo;
use self::schedule::{Measuring, Schedule};
use crate::catalog::{Catalog, Grant, ServedVolume, Tenant};
use crate::config::Config;
use crate::volume_spec::VolumeSpec;

/// Where the configuration comes from.
pub enum Source {
    File(PathBuf),
    /// The flags' volume, and whether it is read-only.
    Flags(VolumeSpec, bool),
}

/// What the flags say about loading.
pub struct LoadSettings {
    pub source: Source,
    pub psk_files: Vec<PathBuf>,
    /// How many workers there are, unless there is no scheduler.
    pub scheduled_workers: Option<usize>,
    pub state_folder: Option<PathBuf>,
    /// For volumes on Ceph that do not say.
    pub login: Login,
}

pub struct Loader {
    settings: LoadSettings,
    loaded: Loaded,
}

/// What is being served.
#[derive(Default)]
struct Loaded {
    volumes: BTreeMap<String, OpenVolume>,
    schedule: Schedule,
    description: Description,
}

/// A configuration that can be served, as far as can be told without opening anything.
pub struct Planned {
    config: Config,
    shared_keys: Vec<(PathBuf, Key)>,
    schedule: Schedule,
    /// For each volume of the configuration that is open already.
    kept: Vec<Option<Kept>>,
}

/// A plan whose volumes are all open.
pub struct Opened {
    plan: Planned,
    volumes: Vec<OpenVolume>,
    undo: Undo,
}

/// What a commit has done.
pub struct Committed {
    pub changes: Vec<String>,
    /// The target has yet to learn the new size of each of these.
    pub grown: Vec<Arc<ServedVolume>>,
}

impl Loader {
    pub fn new(settings: LoadSettings) -> Self {
        Self { settings, loaded: Loaded::default() }
    }

    /// Checks a configuration beside a running target. That may have the volumes open and their
    /// memory allocated, and would grow a file that is smaller than its capacity.
    pub fn check(mut self) -> anyhow::Result<()> {
        let (config, _) = self.read()?;
        let memory = host::kibibytes("/proc/meminfo", "MemTotal:").unwrap_or(u64::MAX);
        matching::check_memory(&config, config.volumes.iter(), memory)?;
        for volume in &config.volumes {
            let VolumeSpec::File(request) = &volume.spec else { continue };
            request.check_access().map_err(|error| config.blame(volume, error))?;
            if request.check().is_err() {
                log::warn!(
                    "volume '{}' is smaller than its capacity: a reload grows it, and a start refuses it",
                    volume.name
                );
            }
        }
        self.schedule(&config, Measuring::OnlyMemory).map(drop)
    }

    pub fn plan(&mut self) -> anyhow::Result<Planned> {
        let (config, shared_keys) = self.read()?;
        let kept = matching::find_kept(&config, &self.loaded.volumes)?;
        let schedule = self.schedule(&config, Measuring::AnyDevice)?;
        Ok(Planned { config, shared_keys, schedule, kept })
    }

    fn read(&mut self) -> Result<(Config, Vec<(PathBuf, Key)>), Usage> {
        let keys = self.settings.psk_files.iter().map(|path| Ok((path.clone(), read_key(path)?)));
        let keys = keys.collect::<Result<_, Usage>>()?;
        let config = match &mut self.settings.source {
            Source::File(path) => Config::read(path)?,
            Source::Flags(spec, read_only) => {
                Config::single(std::mem::replace(spec, spec.without_content()), *read_only)
            }
        };
        Ok((config.with_login(&self.settings.login), keys))
    }

    fn schedule(&self, config: &Config, measuring: Measuring) -> anyhow::Result<Schedule> {
        match self.settings.scheduled_workers {
            Some(workers) => self.loaded.schedule.next(config, workers, measuring),
            None => Ok(Schedule::default()),
        }
    }

    /// With a `timeout`, an image on Ceph has to be found within it. Without one, the image is looked
    /// for in the background.
    pub fn open(
        &self,
        plan: Planned,
        fabrics: &[Arc<dyn TargetFabric>],
        timeout: Option<Duration>,
    ) -> anyhow::Result<Opened> {
        let mut undo = Undo::default();
        let open = |(volume, kept): (_, &Option<Kept>)| {
            let opened = match kept {
                Some(kept) => undo.extend(kept),
                None => undo.open(volume, self.settings.state_folder.as_deref(), fabrics, timeout),
            };
            opened.map_err(|error| plan.config.blame(volume, error))
        };
        let volumes =
            plan.config.volumes.iter().zip(&plan.kept).map(open).collect::<anyhow::Result<_>>()?;
        Ok(Opened { plan, volumes, undo })
    }

    pub fn commit(&mut self, Opened { plan, volumes, undo }: Opened) -> Committed {
        undo.dismiss();
        let (mut grown, mut replaced) = (Vec::new(), Vec::new());
        for (volume, kept) in plan.config.volumes.iter().zip(&plan.kept) {
            match kept {
                Some(kept) => grown.extend(kept.commit(&volume.spec)),
                None if self.loaded.volumes.contains_key(&volume.name) => replaced
                    .push(format!("volume '{}': replaced by another", shown_name(&volume.name))),
                None => {}
            }
        }
        let description = describe::describe(&plan.config, &plan.shared_keys, &volumes);
        let changes = [replaced, description.changes_since(&self.loaded.description)].concat();
        let volumes = plan.config.volumes.into_iter().map(|it| it.name).zip(volumes).collect();
        self.loaded = Loaded { volumes, schedule: plan.schedule, description };
        Committed { changes, grown }
    }
}

impl Planned {
    /// A catalog of only the volumes that stay.
    pub fn kept_volumes(&self) -> Catalog {
        let volumes = self.config.volumes.iter().zip(&self.kept);
        Catalog::of(
            volumes.filter_map(|(it, kept)| Some((&*it.name, kept.as_ref()?.open.served.clone()))),
        )
    }
}

impl Opened {
    pub fn catalog(&self) -> Catalog {
        let Planned { config, shared_keys, schedule, .. } = &self.plan;
        let mut catalog = Catalog::default();
        let volumes = config.volumes.iter().zip(&self.volumes);
        let grants: Vec<_> =
            volumes.map(|(it, open)| catalog.add_volume(&it.name, open.served.clone())).collect();
        for tenant in &config.tenants {
            let grant = |&(volume, read_only): &(usize, bool)| Grant {
                read_only: read_only || config.volumes[volume].read_only,
                share: schedule.share(config, &tenant.name, volume),
                ..grants[volume].clone()
            };
            let keys = tenant.keys.iter().map(|it| it.1.clone()).collect();
            let grants = tenant.grants.iter().map(grant).collect();
            catalog.add_tenant(&tenant.name, Tenant { keys, grants, quota: tenant.quota });
        }
        shared_keys.iter().for_each(|it| catalog.add_shared_key(it.1.clone()));
        catalog
    }
}
