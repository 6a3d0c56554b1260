//! `--psk-file`.

use std::path::Path;

use anyhow::anyhow;
use zcstore_transport::link::Key;

use crate::Usage;
use crate::strangers::check_secret;
use crate::text_file::read_checked;

/// Room for any comments around the key.
const MAX_BYTES: u64 = 64 << 10;

/// The key in the file at `path`, unless other users can get at it.
pub fn read_key(path: &Path) -> Result<Key, Usage> {
    if path.to_string_lossy().contains(Key::PREFIX) {
        return Err(Usage::new(
            "a key was given in place of its file's path, where other users may have seen it; \
             make a new one with `zcstore keygen FILE`",
        ));
    }
    let parse = |text: String| {
        let fix = "copy the other end's file, or make one with `zcstore keygen`";
        text.parse().map_err(|error| anyhow!("{error}; {fix}"))
    };
    read_checked(path, MAX_BYTES, check_secret)
        .and_then(parse)
        .map_err(|error| Usage::new(format!("key file {}: {error:#}", path.display())))
}
