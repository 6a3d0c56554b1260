//! Which volumes of a configuration are open already, and whether they can be what it asks for.
//!
//! A memory volume or an image is known by its name. A file is known by its inode, so that it can be renamed or
//! moved, and so that another file at the same path is another volume.

use std::collections::BTreeMap;

use zcstore_protocol::Geometry;
use zcstore_volume::{FileKey, FileRequest, FileVolume, Volume};

use super::open_volume::{LoadedVolume, OpenVolume, Place, Store};
use crate::config::{CheckedVolume, Config, Mistake};
use crate::volume_spec::VolumeSpec;

const REOPEN: &str = "remove the volume with one reload, and add it with the next";

/// For each volume, the open one that it is and where that was. `keys` are those of their files.
pub fn match_volumes<'a>(
    config: &Config,
    loaded: &'a BTreeMap<String, LoadedVolume>,
    keys: &[Option<FileKey>],
) -> Vec<Option<(&'a Place, &'a OpenVolume)>> {
    let open = |(name, volume): (&'a String, &'a LoadedVolume)| {
        Some((name, (&volume.place, volume.state.as_ref().ok()?)))
    };
    let mut unmatched: BTreeMap<_, _> = loaded.iter().filter_map(open).collect();
    let by_name = |(volume, key): (&CheckedVolume, &Option<FileKey>)| {
        let &(place, open) = unmatched.get(&volume.name)?;
        let is_same = match (&open.store, key) {
            (Store::Memory, _) => matches!(volume.spec, VolumeSpec::Memory(..)),
            (Store::File(file), Some(key)) => file.key() == *key,
            // A file that cannot be found now has not been replaced either.
            (Store::File(_), None) | (Store::Rbd | Store::Pool, _) => {
                *place == Place::of(&volume.spec)
            }
        };
        is_same.then(|| unmatched.remove(&volume.name))?
    };
    let named: Vec<_> = config.volumes.iter().zip(keys).map(by_name).collect();
    let with_key = |former: (&'a Place, &'a OpenVolume)| match &former.1.store {
        Store::File(file) => Some((file.key(), former)),
        Store::Memory | Store::Rbd | Store::Pool => None,
    };
    let mut by_key: BTreeMap<_, _> = unmatched.into_values().filter_map(with_key).collect();
    named.into_iter().zip(keys).map(|(open, &key)| open.or_else(|| by_key.remove(&key?))).collect()
}

/// That of an open file, which now has this many `bytes`.
pub fn capacity_to_serve(
    volume: &CheckedVolume,
    request: &FileRequest,
    file: &FileVolume,
    bytes: u64,
) -> Result<u64, Mistake> {
    let refuse =
        |key, why: &str| volume.mistake(key, format_args!("{}: {why}", request.path.display()));
    let Geometry { block_size, read_only, .. } = file.geometry();
    let block_size = u64::from(block_size);
    if request.block_size.is_some_and(|asked| asked != block_size) {
        return Err(refuse(
            "block_size",
            &format!("it is open with blocks of {block_size}; {REOPEN}"),
        ));
    }
    if read_only && !request.read_only {
        return Err(refuse("read_only", &format!("it is open only for reading; {REOPEN}")));
    }
    let why = match request.capacity.filter(|&asked| asked > bytes) {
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
