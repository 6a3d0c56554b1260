//! Which volumes of a configuration are open already, and whether they can be what it asks for.
//!
//! A memory volume or an image is known by its name. A file is known by its inode, so that it can be renamed or
//! moved, and so that another file at the same path is another volume.

use std::collections::BTreeMap;
use std::sync::Arc;

use zcstore_cli::Usage;
use zcstore_os::host;
use zcstore_protocol::Geometry;
use zcstore_volume::{FileKey, FileRequest, FileVolume, Volume};

use super::open_volume::{OpenVolume, Store};
use crate::catalog::ServedVolume;
use crate::config::{CheckedVolume, Config, Mistake};
use crate::volume_spec::VolumeSpec;

const REOPEN: &str = "remove the volume with one reload, and add it with the next";

/// A volume that stays open.
pub struct Kept {
    pub open: OpenVolume,
    /// The size to serve.
    pub capacity: u64,
}

impl Kept {
    /// Returns the volume if it has grown.
    pub fn commit(&self, spec: &VolumeSpec) -> Option<Arc<ServedVolume>> {
        let (Store::File(file), VolumeSpec::File(request)) = (&self.open.store, spec) else {
            return None;
        };
        file.set_path(request.path.clone());
        let has_grown = self.capacity > file.geometry().capacity;
        file.grow(self.capacity);
        has_grown.then(|| self.open.served.clone())
    }
}

/// An entry for each volume of `config`. Those that have none have been checked for opening.
pub fn find_kept(
    config: &Config,
    open: &BTreeMap<String, OpenVolume>,
) -> Result<Vec<Option<Kept>>, Usage> {
    let matched = config.volumes.iter().zip(match_volumes(config, open));
    let check = |(volume, open): (&CheckedVolume, Option<&OpenVolume>)| match (open, &volume.spec) {
        (Some(open), _) => keep(volume, open).map(Some),
        (None, VolumeSpec::File(request)) => {
            request.check().map(|()| None).map_err(|error| volume.mistake("capacity", error))
        }
        (None, VolumeSpec::Memory(..) | VolumeSpec::Rbd(_)) => Ok(None),
    };
    let kept: Vec<_> =
        matched.map(check).collect::<Result<_, _>>().map_err(|it| config.report(&it))?;
    // For flags, allocating reports it, with another exit status.
    if config.is_file() {
        let new = config.volumes.iter().zip(&kept).filter(|it| it.1.is_none()).map(|it| it.0);
        check_memory(
            config,
            new,
            host::kibibytes("/proc/meminfo", "MemAvailable:").unwrap_or(u64::MAX),
        )?;
    }
    Ok(kept)
}

pub fn check_memory<'a>(
    config: &Config,
    volumes: impl Iterator<Item = &'a CheckedVolume>,
    available: u64,
) -> Result<(), Usage> {
    let mut bytes = 0_u64;
    for volume in volumes {
        let VolumeSpec::Memory(size, _) = volume.spec else { continue };
        bytes = bytes.saturating_add(size.capacity);
        if bytes > available {
            let why =
                format_args!("{bytes} bytes of memory are needed and {available} are available");
            return Err(config.report(&volume.mistake("memory", why)));
        }
    }
    Ok(())
}

fn match_volumes<'a>(
    config: &Config,
    open: &'a BTreeMap<String, OpenVolume>,
) -> Vec<Option<&'a OpenVolume>> {
    let file_key = |volume: &CheckedVolume| match &volume.spec {
        VolumeSpec::File(request) => request.path.metadata().ok().map(|it| FileKey::of(&it)),
        VolumeSpec::Memory(..) | VolumeSpec::Rbd(_) => None,
    };
    let keys: Vec<_> = config.volumes.iter().map(file_key).collect();
    let mut unmatched: BTreeMap<_, _> = open.iter().collect();
    let by_name = |(volume, key): (&CheckedVolume, &Option<FileKey>)| {
        let is_same = match &open.get(&volume.name)?.store {
            Store::Memory(_) => matches!(volume.spec, VolumeSpec::Memory(..)),
            Store::File(file) => Some(file.key()) == *key,
            Store::Rbd(request) => {
                matches!(&volume.spec, VolumeSpec::Rbd(asked) if asked == request)
            }
        };
        is_same.then(|| unmatched.remove(&volume.name))?
    };
    let named: Vec<_> = config.volumes.iter().zip(&keys).map(by_name).collect();
    let with_key = |open: &'a OpenVolume| match &open.store {
        Store::File(file) => Some((file.key(), open)),
        Store::Memory(_) | Store::Rbd(_) => None,
    };
    let mut by_key: BTreeMap<_, _> = unmatched.into_values().filter_map(with_key).collect();
    named.into_iter().zip(keys).map(|(open, key)| open.or_else(|| by_key.remove(&key?))).collect()
}

fn keep(volume: &CheckedVolume, open: &OpenVolume) -> Result<Kept, Mistake> {
    let capacity = match (&open.store, &volume.spec) {
        (Store::File(file), VolumeSpec::File(request)) => size_to_serve(volume, request, file)?,
        // It follows its image by itself.
        (Store::Rbd(_), _) => 0,
        (Store::Memory(size), VolumeSpec::Memory(asked, _)) if size == asked => size.capacity,
        _ => {
            let why = format_args!(
                "a memory volume keeps its size and its block size; {REOPEN}, which empties it"
            );
            return Err(volume.mistake("memory", why));
        }
    };
    Ok(Kept { open: open.clone(), capacity })
}

fn size_to_serve(
    volume: &CheckedVolume,
    request: &FileRequest,
    file: &FileVolume,
) -> Result<u64, Mistake> {
    let refuse =
        |key, why: &str| volume.mistake(key, format_args!("{}: {why}", request.path.display()));
    let Geometry { capacity: served, block_size, read_only, .. } = file.geometry();
    let block_size = u64::from(block_size);
    if request.block_size.is_some_and(|it| it != block_size) {
        return Err(refuse(
            "block_size",
            &format!("it is open with blocks of {block_size}; {REOPEN}"),
        ));
    }
    if read_only && !request.read_only {
        return Err(refuse("read_only", &format!("it is open only for reading; {REOPEN}")));
    }
    let bytes = file.file_bytes().map_err(|error| refuse("file", &error.to_string()))?;
    if bytes < served {
        let why = format!(
            "it has been shrunk from {served} to {bytes} bytes, which has lost data; remove the volume, or restore its size"
        );
        return Err(refuse("file", &why));
    }
    let why = match request.capacity.filter(|&it| it > bytes) {
        None => return Ok(bytes - bytes % block_size),
        Some(_) if file.is_device() => {
            format!("the device has {bytes} bytes; grow it with its own tools, and then reload")
        }
        Some(_) if request.read_only => "a read-only volume is not grown".into(),
        Some(asked) if !asked.is_multiple_of(block_size) => {
            format!("{asked} is not a multiple of its block size, {block_size}")
        }
        Some(asked) => return Ok(asked),
    };
    Err(refuse("capacity", &why))
}
