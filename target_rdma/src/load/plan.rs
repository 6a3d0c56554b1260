//! A configuration on its way to being served, and the catalog that it makes.

use std::path::Path;
use std::sync::Arc;

use zcstore_admin::Description;
use zcstore_nvme::auth::{Host, Hosts};
use zcstore_protocol::control::shown_name;

use super::course::{Course, LoadedVolumes};
use super::describe::describe;
use super::errands::PATIENCE;
use super::keys::Keys;
use super::occasion::Occasion;
use super::open_volume::{AbsentVolume, LoadedVolume, Place};
use super::pools;
use super::schedule::Schedule;
use crate::catalog::{Catalog, Grant, PoolRights, ServedVolume, Tenant};
use crate::config::{CheckedHost, CheckedVolume, Config, Rights};
use crate::volume_spec::VolumeSpec;

/// A configuration that can be served, as far as can be told without opening anything.
pub struct Planned {
    pub(super) occasion: Occasion,
    pub(super) config: Arc<Config>,
    pub(super) keys: Keys,
    pub(super) schedule: Schedule,
    /// One for each volume.
    pub(super) courses: Vec<Course>,
    pub(super) serves_any_host: bool,
}

impl Planned {
    /// Whether a recovery has to follow, to open again what it closes.
    pub fn needs_recovery(&self) -> bool {
        self.courses.iter().any(|course| matches!(course, Course::Close(_)))
    }

    /// Asks Ceph for the images that it would open.
    pub(super) fn check_images(&self) -> anyhow::Result<()> {
        for (volume, course) in self.config.volumes.iter().zip(&self.courses) {
            if let (VolumeSpec::Pool(spec), Course::Open(..)) = (&volume.spec, course) {
                pools::check_ceph(&spec.place, PATIENCE)
                    .map_err(|error| self.config.blame(volume, error))?;
            }
            let (VolumeSpec::Rbd(request), Course::Open(..)) = (&volume.spec, course) else {
                continue;
            };
            let image = request.check().map_err(|error| self.config.blame(volume, error))?;
            // An image at a standby site is like that, and is valid.
            if let Some(why) = image.why_read_only
                && !volume.read_only
                && request.name.snapshot.is_none()
            {
                log::warn!("volume '{}' can only be read: {why}", shown_name(&volume.name));
            }
        }
        Ok(())
    }

    /// Its catalog, with a stand-in for each volume that has yet to be opened.
    pub fn draft(&self) -> Catalog {
        self.catalog(&self.volumes(&LoadedVolumes::new()))
    }

    /// Each volume as its course leaves it. A stand-in that says the same as before stays.
    pub(super) fn volumes(&self, former: &LoadedVolumes) -> Vec<LoadedVolume> {
        let loaded = |(volume, course): (&CheckedVolume, &Course)| {
            let absent = |why: String, file| {
                let is_same = |served: &&Arc<ServedVolume>| served.absence().as_ref() == Some(&why);
                let same = former.get(&volume.name).map(LoadedVolume::served).filter(is_same);
                let is_durable = !matches!(volume.spec, VolumeSpec::Memory(..));
                let stand_in =
                    same.cloned().unwrap_or_else(|| ServedVolume::absent(why, is_durable));
                Err(AbsentVolume { stand_in, file })
            };
            let state = match course {
                Course::Keep(open, _) | Course::Leave(open, _) => Ok(open.clone()),
                Course::Wait(absent) => Err(absent.clone()),
                Course::Miss(error, file) => absent(format!("{error:#}"), *file),
                Course::Open(_, file) | Course::Close(file) => {
                    absent("it is being opened".into(), *file)
                }
            };
            LoadedVolume { place: Place::of(&volume.spec), state }
        };
        self.config.volumes.iter().zip(&self.courses).map(loaded).collect()
    }

    pub(super) fn catalog(&self, volumes: &[LoadedVolume]) -> Catalog {
        let Self { config, keys, schedule, courses, .. } = self;
        let mut catalog = Catalog::default();
        let add = |(volume, loaded): (&CheckedVolume, &LoadedVolume)| match &volume.spec {
            VolumeSpec::Pool(spec) => {
                catalog.add_pool(&volume.name, loaded.served().clone(), spec.max_bytes)
            }
            _ => catalog.add_volume(&volume.name, loaded.served().clone()),
        };
        let grants: Vec<_> = config.volumes.iter().zip(volumes).map(add).collect();
        for tenant in &config.tenants {
            let grant = |&(volume, rights): &(usize, Rights)| Grant {
                read_only: !rights.may_write || config.volumes[volume].read_only,
                pool: grants[volume].pool.map(|pool| PoolRights {
                    may_use: rights.may_read,
                    may_manage: rights.may_manage && !config.volumes[volume].read_only,
                    ..pool
                }),
                share: courses[volume]
                    .device()
                    .and_then(|device| schedule.share(&tenant.name, &device)),
                ..grants[volume].clone()
            };
            let keys: Vec<_> = keys.of(tenant).map(|(_, key)| key.clone()).collect();
            let (lacks_key, quota) = (keys.len() < tenant.key_files.len(), tenant.quota);
            let grants = tenant.grants.iter().map(grant).collect();
            catalog.add_tenant(&tenant.name, Tenant { keys, lacks_key, grants, quota });
        }
        keys.shared.iter().for_each(|(_, key)| catalog.add_shared_key(key.clone()));
        catalog.nvme_hosts = Arc::new(self.nvme_hosts());
        catalog
    }

    fn nvme_hosts(&self) -> Hosts {
        let entry = |host: &CheckedHost| {
            let keys = self.keys.of_host(host);
            let lacks_key = keys.iter().flatten().count() < host.key_files.iter().flatten().count();
            let ([tls_key, dhchap_key, dhchap_controller_key], tenant) =
                (keys.map(Option::<&_>::cloned), host.tenant.clone());
            (
                host.nqn.clone(),
                Arc::new(Host { tenant, tls_key, dhchap_key, dhchap_controller_key, lacks_key }),
            )
        };
        let open = self.config.hosts.iter().filter(|host| host.open_discovery);
        Hosts {
            open_discovery: open.map(|host| host.nqn.clone()).collect(),
            listed: self.config.hosts.iter().map(entry).collect(),
            others: self.serves_any_host.then(Arc::default),
        }
    }

    /// `volumes` are as [`Self::volumes`] gives them, or have been opened since.
    pub(super) fn describe(&self, volumes: &[LoadedVolume]) -> Description {
        let size = |index: usize| {
            let served =
                volumes[index].state.as_ref().ok().map(|open| open.served.volume.geometry());
            let planned = match (&self.courses[index], &self.config.volumes[index].spec) {
                (Course::Keep(_, capacity), _) => Some(*capacity),
                (Course::Open(_, file) | Course::Close(file), VolumeSpec::File(request)) => {
                    file.map_or(request.capacity, |file| file.bytes)
                }
                _ => None,
            };
            served.map(|geometry| geometry.capacity).max(planned)
        };
        describe(&self.config, &self.keys, size)
    }

    /// Where it gives a volume's name to one that is empty, as a typo in a path does.
    pub(super) fn blankings(&self, former: &LoadedVolumes) -> Vec<String> {
        let blanking = |(volume, course): (&CheckedVolume, &Course)| {
            let blank = match (former.get(&volume.name)?, &volume.spec, course) {
                // It has never had data.
                (LoadedVolume { place: Place::Memory(_), state: Err(_) }, ..) => return None,
                (LoadedVolume { place, .. }, spec, _) if *place == Place::of(spec) => return None,
                (_, VolumeSpec::Memory(..), Course::Open(..)) => "one in memory".into(),
                _ => format!("file, since {} does not exist", new_file(volume, course)?.display()),
            };
            Some(format!("replace volume '{}' with an empty {blank}", shown_name(&volume.name)))
        };
        self.config.volumes.iter().zip(&self.courses).filter_map(blanking).collect()
    }

    /// A line for each open volume that is replaced or that the reload cannot look after, and for each
    /// file that is created.
    pub(super) fn remarks(&self, former: &LoadedVolumes) -> Vec<String> {
        let remark = |(volume, course): (&CheckedVolume, &Course)| {
            former.get(&volume.name)?.state.as_ref().ok()?;
            let what = match course {
                Course::Open(..) => "replaced by another".into(),
                Course::Close(_) => "closed, to be opened as it is now".into(),
                Course::Leave(_, why) => format!("left as it is: {why}"),
                Course::Keep(..) | Course::Miss(..) | Course::Wait(_) => return None,
            };
            Some(format!("{}: {what}", volume.title()))
        };
        let creation = |(volume, course): (&CheckedVolume, &Course)| {
            let path = new_file(volume, course)?.display();
            Some(format!("volume '{}': created {path}, which is empty", shown_name(&volume.name)))
        };
        let all = self.config.volumes.iter().zip(&self.courses);
        all.clone().filter_map(remark).chain(all.filter_map(creation)).collect()
    }
}

/// The file that a course creates.
fn new_file<'a>(volume: &'a CheckedVolume, course: &Course) -> Option<&'a Path> {
    match (&volume.spec, course) {
        (VolumeSpec::File(request), Course::Open(_, None)) => Some(&request.path),
        _ => None,
    }
}
