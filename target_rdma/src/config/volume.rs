//! Checks one `[[volume]]`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use toml::Spanned;

use super::syntax::{self, Mistake, Size};
use crate::volume_size::{DEFAULT_BLOCK_SIZE, VolumeSize, check_block_size};
use crate::volume_spec::VolumeSpec;
use zcstore_volume::FileRequest;

pub struct CheckedVolume {
    pub name: Spanned<String>,
    pub spec: VolumeSpec,
    pub read_only: bool,
}

/// `paths` and `memory_bytes` are what the volumes before it have taken.
pub fn check(
    written: syntax::Volume,
    folder: &Path,
    paths: &mut BTreeSet<PathBuf>,
    memory_bytes: &mut u64,
) -> Result<CheckedVolume, Mistake> {
    let syntax::Volume { name, file, memory, capacity, block_size, read_only } = written;
    let bytes = |size: &Option<Spanned<Size>>| size.as_ref().map(|it| it.get_ref().0);
    let spec = match (&file, &memory, &capacity) {
        (Some(file), None, _) => {
            let path = folder.join(file.get_ref());
            let request = FileRequest {
                path,
                capacity: bytes(&capacity),
                block_size: bytes(&block_size),
                read_only,
            };
            let in_our_words = |error: String| error.replace("--capacity", "`capacity`");
            request
                .check()
                .map_err(|error| Mistake::new(file, "file", in_our_words(error.to_string())))?;
            let path = resolve(&request.path).map_err(|error| {
                Mistake::new(file, "file", format_args!("its folder cannot be used: {error}"))
            })?;
            if !paths.insert(path) {
                return Err(Mistake::new(
                    file,
                    "file",
                    "another volume has this file; give both tenants that one",
                ));
            }
            VolumeSpec::File(request)
        }
        (None, Some(memory), None) => {
            let size = check_block_size(bytes(&block_size).unwrap_or(DEFAULT_BLOCK_SIZE));
            let block_size = size.map_err(|rule| {
                Mistake::new(block_size.as_ref().unwrap_or(memory), "block_size", rule)
            })?;
            let capacity = memory.get_ref().0;
            if capacity == 0 || !capacity.is_multiple_of(block_size.into()) {
                return Err(Mistake::new(
                    memory,
                    "memory",
                    format_args!("it must be a positive multiple of the block size, {block_size}"),
                ));
            }
            *memory_bytes = memory_bytes.saturating_add(capacity);
            zcstore_os::host::check_available_memory(*memory_bytes)
                .map_err(|error| Mistake::new(memory, "memory", error))?;
            VolumeSpec::Memory(VolumeSize { capacity, block_size }, None)
        }
        (None, Some(_), Some(capacity)) => {
            return Err(Mistake::new(
                capacity,
                "capacity",
                "it is for a file; `memory` is a size itself",
            ));
        }
        (Some(_), Some(memory), _) => {
            return Err(Mistake::new(
                memory,
                "memory",
                "a volume has `file` or `memory`, not both",
            ));
        }
        (None, None, _) => {
            return Err(Mistake::new(&name, "name", "this volume needs `file` or `memory`"));
        }
    };
    Ok(CheckedVolume { name, spec, read_only })
}

/// The same for every way of writing a path, of which the last part need not exist.
fn resolve(path: &Path) -> std::io::Result<PathBuf> {
    let name = path.file_name().unwrap_or_default();
    path.canonicalize().or_else(|_| Ok(path.with_file_name(".").canonicalize()?.join(name)))
}
