//! What a load does with each volume of a configuration.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Error, anyhow};
use zcstore_cli::Usage;
use zcstore_os::host;
use zcstore_volume::Volume;

use super::look::{DeviceId, FoundFile, Look, Lookout};
use super::matching::{capacity_to_serve, match_volumes};
use super::occasion::Occasion;
use super::open_volume::{AbsentVolume, LoadedVolume, OpenVolume, Place, Store};
use crate::config::{CheckedVolume, Config};
use crate::volume_spec::VolumeSpec;

pub type LoadedVolumes = BTreeMap<String, LoadedVolume>;

pub enum Course {
    /// It stays open, and grows if it is a file that has less than this capacity.
    Keep(OpenVolume, u64),
    /// It stays open as it is, since its file gives this reason for doubt.
    Leave(OpenVolume, String),
    Open(DeviceId, Option<FoundFile>),
    /// It cannot be opened, for this reason.
    Miss(Error, Option<FoundFile>),
    /// It stays unavailable, for the reason that it had.
    Wait(AbsentVolume),
    /// It has been spoilt while it was open. A recovery opens it again once it has been closed.
    Close(Option<FoundFile>),
}

impl Course {
    /// Its device, if it is going to be served.
    pub fn device(&self) -> Option<DeviceId> {
        match self {
            Self::Keep(open, _) | Self::Leave(open, _) => Some(open.device.clone()),
            Self::Open(device, _) => Some(device.clone()),
            Self::Miss(..) | Self::Wait(_) | Self::Close(_) => None,
        }
    }
}

/// The courses for a configuration that has just been read.
pub fn choose(
    config: &Config,
    loaded: &LoadedVolumes,
    mut lookout: Lookout<'_>,
) -> Result<Vec<Course>, Usage> {
    let looks = lookout.look_at(config.volumes.iter());
    let keys: Vec<_> = looks.iter().map(|look| Some(look.as_ref().ok()?.file?.key)).collect();
    let mut taken = BTreeSet::new();
    if let Some(second) = keys.iter().position(|key| key.is_some_and(|key| !taken.insert(key))) {
        let why = "another volume has this file, by this name or through a link; give both tenants that one";
        return Err(config.report(&config.volumes[second].mistake("file", why)));
    }
    let matched = match_volumes(config, loaded, &keys);
    let course = |((volume, look), former)| match former {
        Some(former) => go_on_with(config, volume, look, former),
        None => Ok(open_if_fit(config, volume, look)),
    };
    let volumes = config.volumes.iter().zip(looks).zip(matched);
    let mut courses = volumes.map(course).collect::<Result<Vec<_>, _>>()?;
    // For flags, allocating reports it, with another exit status.
    if config.is_file() {
        check_memory(config, &mut courses, lookout.occasion);
    }
    Ok(courses)
}

/// The courses for another try at the unavailable volumes. A file that has appeared may still be
/// being copied, so it is opened only once it has been left alone for `quiet`.
pub fn choose_again(
    config: &Config,
    loaded: &LoadedVolumes,
    quiet: Duration,
    mut lookout: Lookout<'_>,
) -> Vec<Course> {
    let absent = config.volumes.iter().filter(|volume| loaded[&volume.name].state.is_err());
    let mut looks = lookout.look_at(absent).into_iter();
    let is_quiet = |file: FoundFile| !file.modified.elapsed().is_ok_and(|age| age < quiet);
    let course = |volume: &CheckedVolume| {
        let absent = match loaded[&volume.name].state.clone() {
            Ok(open) => return Course::Keep(open, 0),
            Err(absent) => absent,
        };
        match looks.next().expect("each has had a look") {
            Ok(Look { file: Some(file), .. }) if absent.file != Some(file) || !is_quiet(file) => {
                Course::Wait(AbsentVolume { file: Some(file), ..absent })
            }
            // Somebody may be about to put the right one there.
            Ok(Look { device: DeviceId::Disk(_), file: None, obstacle: None })
                if !volume.is_pool() =>
            {
                let why = "its file does not exist; put it in place, or reload to create it";
                Course::Miss(config.report(&volume.mistake("file", why)).into(), None)
            }
            look => open_if_fit(config, volume, look),
        }
    };
    let mut courses: Vec<_> = config.volumes.iter().map(course).collect();
    check_memory(config, &mut courses, Occasion::Recovery);
    courses
}

fn open_if_fit(config: &Config, volume: &CheckedVolume, look: anyhow::Result<Look>) -> Course {
    let miss = |key, why, file| Course::Miss(config.report(&volume.mistake(key, why)).into(), file);
    match look {
        Ok(Look { device, file, obstacle: None }) => Course::Open(device, file),
        Ok(Look { file, obstacle: Some((key, why)), .. }) => miss(key, why, file),
        Err(error) => miss("file", format!("{error:#}"), None),
    }
}

fn go_on_with(
    config: &Config,
    volume: &CheckedVolume,
    look: anyhow::Result<Look>,
    (place, open): (&Place, &OpenVolume),
) -> Result<Course, Usage> {
    let (Store::File(file), VolumeSpec::File(request)) = (&open.store, &volume.spec) else {
        if *place == Place::of(&volume.spec) {
            return Ok(Course::Keep(open.clone(), 0));
        }
        let why = "a memory volume keeps its size and its block size; remove the volume with one \
                   reload, and add it with the next, which empties it";
        return Err(config.report(&volume.mistake("memory", why)));
    };
    let (path, served) = (request.path.display(), file.geometry().capacity);
    let measure = |look: Look| {
        let found = look.file.ok_or_else(|| anyhow!("{path}: it does not exist"))?;
        Ok((found, found.bytes.map_or_else(|| file.file_bytes(), Ok)?))
    };
    let is_spoilt = *place == Place::of(&volume.spec) && file.problem().is_some();
    Ok(match look.and_then(measure) {
        Err(error) => Course::Leave(open.clone(), format!("{error:#}")),
        Ok((_, bytes)) if bytes < served => {
            let why = format!(
                "{path}: it has been shrunk from {served} to {bytes} bytes, which has lost data; \
                 remove the volume, or restore its size"
            );
            Course::Leave(open.clone(), why)
        }
        Ok((found, _)) if is_spoilt => Course::Close(Some(found)),
        Ok((_, bytes)) => {
            let capacity = capacity_to_serve(volume, request, file, bytes);
            Course::Keep(open.clone(), capacity.map_err(|mistake| config.report(&mistake))?)
        }
    })
}

fn check_memory(config: &Config, courses: &mut [Course], occasion: Occasion) {
    // A running target may have allocated the volumes that are being checked.
    let figure = if occasion == Occasion::Check { "MemTotal:" } else { "MemAvailable:" };
    let mut available = host::kibibytes("/proc/meminfo", figure).unwrap_or(u64::MAX);
    for (volume, course) in config.volumes.iter().zip(courses) {
        let (VolumeSpec::Memory(size, _), Course::Open(..)) = (&volume.spec, &course) else {
            continue;
        };
        match available.checked_sub(size.capacity) {
            Some(left) => available = left,
            None => {
                let why = format_args!("{} bytes of memory are not available", size.capacity);
                *course = Course::Miss(config.report(&volume.mistake("memory", why)).into(), None);
            }
        }
    }
}
