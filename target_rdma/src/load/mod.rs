//! From the target's files to its catalog: at the start, at each reload, and when it tries again
//! what was unavailable.
//!
//! 1. [`Loader::plan`] reads and checks everything, and changes nothing.
//! 2. [`Loader::open`] opens what is new and extends what grows. Dropping its result undoes that.
//! 3. The target takes the new catalog, which is the only step that it can refuse.
//! 4. [`Loader::commit`] keeps the result, and says what has changed.
//!
//! A mistake in the text fails the whole load. A volume whose storage cannot be used gets a stand-in
//! that says why, if the [`Occasion`] allows that.

mod calibration;
mod carrying_out;
mod course;
mod describe;
mod errands;
mod keys;
mod look;
mod matching;
mod occasion;
mod open_volume;
mod opening;
mod plan;
mod pools;
mod schedule;
mod supplier;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Error, anyhow};
use zcstore_admin::Description;
use zcstore_cli::Usage;
use zcstore_protocol::control::shown_name;
use zcstore_rbd::Login;

use self::course::{Course, LoadedVolumes};
pub use self::errands::{Errands, PATIENCE};
use self::keys::Keys;
use self::look::Lookout;
pub use self::occasion::Occasion;
use self::open_volume::{LoadedVolume, OpenVolume, Place, Store};
pub use self::plan::Planned;
use self::schedule::{Demand, Schedule, Undivided};
pub use self::supplier::Supplier;
use crate::config::{CheckedVolume, Config};

/// Where the configuration comes from.
pub enum Source {
    File(PathBuf),
    /// The flags' volume and pools.
    Flags(Vec<CheckedVolume>),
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
    /// Whether NVMe hosts that are not listed act for the default tenant.
    pub serves_any_host: bool,
}

pub struct Loader {
    settings: LoadSettings,
    loaded: Loaded,
    errands: Errands,
}

/// What is being served.
#[derive(Default)]
struct Loaded {
    config: Option<Arc<Config>>,
    keys: Keys,
    volumes: LoadedVolumes,
    schedule: Schedule,
    description: Description,
}

impl Loader {
    pub fn new(settings: LoadSettings) -> Self {
        Self { settings, loaded: Loaded::default(), errands: Errands::default() }
    }

    pub fn check(mut self) -> anyhow::Result<()> {
        self.plan_for(Occasion::Check).map(drop)
    }

    pub fn plan(&mut self) -> anyhow::Result<Planned> {
        self.plan_for(Occasion::Start)
    }

    /// Reads the files again.
    pub fn plan_for(&mut self, occasion: Occasion) -> anyhow::Result<Planned> {
        let config = match &mut self.settings.source {
            Source::File(path) => Config::read(path)?,
            Source::Flags(volumes) => {
                let next = volumes.iter().map(CheckedVolume::without_content).collect();
                Config::of_flags(std::mem::replace(volumes, next))
            }
        };
        let config = Arc::new(config.with_login(&self.settings.login));
        if self.settings.serves_any_host
            && config.tenants.iter().all(|tenant| !tenant.name.is_empty())
        {
            let why = "with --nvme-no-auth, nothing says which [[tenant]] a host is; leave the flag out, \
                       and give each host a [[nvme_host]], which can have `no_auth = true`";
            return Err(Usage::new(why).into());
        }
        pools::check_folders(&config, &mut self.errands)?;
        self.inspect_files();
        let state_folder = self.settings.state_folder.as_deref();
        let lookout = Lookout { occasion, state_folder, errands: &mut self.errands };
        let courses = course::choose(&config, &self.loaded.volumes, lookout)?;
        self.complete_plan(occasion, config, courses)
    }

    /// Finds out what has just been done to the open files.
    fn inspect_files(&mut self) {
        let errand = |volume: &LoadedVolume| match volume.clone() {
            LoadedVolume {
                place: Place::File(path),
                state: Ok(OpenVolume { store: Store::File(file), .. }),
            } => Some((path, move || {
                file.inspect();
                Ok(())
            })),
            _ => None,
        };
        self.errands.run(self.loaded.volumes.values().filter_map(errand).collect(), PATIENCE);
    }

    /// Plans another try at whatever is unavailable, if anything is. See [`course::choose_again`].
    pub fn plan_recovery(&mut self, quiet: Duration) -> anyhow::Result<Option<Planned>> {
        let Loaded { config, keys, volumes, .. } = &self.loaded;
        let is_whole =
            keys.unreadable() == 0 && volumes.values().all(|volume| volume.state.is_ok());
        let Some(config) = config.clone().filter(|_| !is_whole) else { return Ok(None) };
        let (occasion, state_folder) = (Occasion::Recovery, self.settings.state_folder.as_deref());
        let lookout = Lookout { occasion, state_folder, errands: &mut self.errands };
        let courses = course::choose_again(&config, volumes, quiet, lookout);
        self.complete_plan(occasion, config, courses).map(Some)
    }

    fn complete_plan(
        &mut self,
        occasion: Occasion,
        config: Arc<Config>,
        courses: Vec<Course>,
    ) -> anyhow::Result<Planned> {
        let psk_files = &self.settings.psk_files;
        let keys = self.loaded.keys.next(&config, psk_files, occasion, &mut self.errands)?;
        let (schedule, serves_any_host) = (Schedule::default(), self.settings.serves_any_host);
        let mut plan = Planned { occasion, config, keys, schedule, courses, serves_any_host };
        self.check_misses(&plan)?;
        if occasion.is_only_asking() {
            plan.check_images()?;
        }
        if let Some(workers) = self.settings.scheduled_workers {
            self.schedule(&mut plan, workers)?;
            self.check_misses(&plan)?;
        }
        Ok(plan)
    }

    /// A device that cannot be divided takes no further volume.
    fn schedule(&mut self, plan: &mut Planned, workers: usize) -> anyhow::Result<()> {
        let Planned { occasion, config, schedule, courses, .. } = plan;
        let (devices, errands) = (courses.iter().map(Course::device).collect(), &mut self.errands);
        let mut demand = Demand { config, devices, workers, occasion: *occasion, errands };
        let undivided;
        (*schedule, undivided) = self.loaded.schedule.next(&mut demand);
        for Undivided { device, error, is_mistake } in undivided {
            let mut on_it: Vec<_> = courses
                .iter_mut()
                .filter(|course| course.device().as_ref() == Some(&device))
                .collect();
            let is_in_use = on_it.iter().any(|course| !matches!(course, Course::Open(..)));
            if (is_mistake || is_in_use) && *occasion != Occasion::Recovery {
                return Err(error);
            }
            for course in &mut on_it {
                if let Course::Open(_, file) = **course {
                    **course = Course::Miss(copy_of(&error), file);
                }
            }
        }
        Ok(())
    }

    /// Fails if the plan leaves out a volume that it must not.
    fn check_misses(
        &self,
        Planned { occasion, config, courses, .. }: &Planned,
    ) -> anyhow::Result<()> {
        let is_newly_named = |volume: &CheckedVolume| {
            self.loaded.volumes.get(&volume.name).is_none_or(|former| {
                // One that is served would be lost to its replacement.
                former.place != Place::of(&volume.spec)
                    || former.served().volume.problem().is_none()
            })
        };
        // Whoever starts a target with flags expects all that they name to be served.
        let is_needed = *occasion == Occasion::Start && !config.is_file();
        for (volume, course) in config.volumes.iter().zip(courses) {
            if let Course::Miss(error, _) = course
                && (is_needed || !occasion.goes_on_without(is_newly_named(volume)))
            {
                return Err(copy_of(error));
            }
        }
        Ok(())
    }

    /// What a plan would do that has to be forced, whoever is connected.
    pub fn harms(&self, plan: &Planned) -> Vec<String> {
        plan.blankings(&self.loaded.volumes)
    }

    /// A line for each change that a plan would make, and for what would stay unavailable.
    pub fn rehearse(&self, plan: &Planned) -> Vec<String> {
        let volumes = plan.volumes(&self.loaded.volumes);
        let changes = plan.describe(&volumes).changes_since(&self.loaded.description);
        let all = plan.config.volumes.iter().zip(&volumes).zip(&plan.courses);
        let unavailable = all
            .filter(|(_, course)| !matches!(course, Course::Open(..) | Course::Close(_)))
            .filter_map(|((volume, loaded), _)| unavailability(&volume.name, loaded));
        let troubles = unavailable.chain(plan.keys.troubles(&plan.config)).collect();
        [plan.remarks(&self.loaded.volumes), changes, troubles].concat()
    }

    /// A line for each volume and key that is unavailable.
    pub fn troubles(&self) -> Vec<String> {
        let Loaded { config, keys, volumes, .. } = &self.loaded;
        let unavailable = volumes.iter().filter_map(|(name, volume)| unavailability(name, volume));
        unavailable.chain(config.iter().flat_map(|config| keys.troubles(config))).collect()
    }
}

fn unavailability(name: &str, volume: &LoadedVolume) -> Option<String> {
    let problem = volume.served().volume.problem()?;
    Some(format!("volume '{}': unavailable: {}", shown_name(name), problem.why))
}

/// The same text, and the same exit status.
fn copy_of(error: &Error) -> Error {
    let text = format!("{error:#}");
    if error.is::<Usage>() { Usage::new(text).into() } else { anyhow!(text) }
}
