//! `--psk-file`.

use std::fmt::Display;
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
    read_secret(path, Key::PREFIX, "zcstore keygen", |text| text.parse::<Key>())
}

/// The same for any kind of key. It starts with `prefix`, and the command `maker` makes one.
pub fn read_secret<T, E: Display>(
    path: &Path,
    prefix: &str,
    maker: &str,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<T, Usage> {
    if path.to_string_lossy().contains(prefix) {
        return Err(Usage::new(format!(
            "a key was given in place of its file's path, where other users may have seen it; \
             make a new one in a file, with `{maker}`",
        )));
    }
    let explain = |error| anyhow!("{error}; copy the other end's file, or make one with `{maker}`");
    read_checked(path, MAX_BYTES, check_secret)
        .and_then(|text| parse(&text).map_err(explain))
        .map_err(|error| Usage::new(format!("key file {}: {error:#}", path.display())))
}
