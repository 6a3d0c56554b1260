//! `--psk-file`.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use zcstore_transport::link::Key;

use crate::{Usage, read_text};

/// Room for any comments around the key.
const MAX_BYTES: u64 = 64 << 10;

const OPEN_TO_OTHERS: u32 = 0o006;

/// The key in the file at `path`.
pub fn read_key(path: &Path) -> Result<Key, Usage> {
    if path.to_string_lossy().contains(Key::PREFIX) {
        return Err(Usage::new(
            "a key was given in place of its file's path, where other users may have seen it; \
             make a new one with `zcstore keygen FILE`",
        ));
    }
    let key = read_text(path, MAX_BYTES).and_then(|text| Ok(text.parse()?)).map_err(|error| {
        let fix = "copy the other end's file, or make one with `zcstore keygen`";
        Usage::new(format!("key file {}: {error:#}; {fix}", path.display()))
    })?;
    if path.metadata().is_ok_and(|file| file.mode() & OPEN_TO_OTHERS != 0) {
        log::warn!("key file {} is open to every user; `chmod 600` it", path.display());
    }
    Ok(key)
}
