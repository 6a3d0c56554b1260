//! Small text files, however an editor has saved them.

use std::collections::btree_map::{BTreeMap, Entry};
use std::fs::{File, Metadata};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::fs::OFlags;
use zcstore_os::{Event, wait_for_any};

use crate::strangers::{check_place, check_settings};

/// How long to wait for a named pipe or a device, which may have no writer at all.
const PATIENCE: Duration = Duration::from_secs(5);
/// The command in a shell's `<(...)` may be asking for a passphrase.
const PATIENCE_WITH_A_COMMAND: Duration = Duration::from_secs(120);

/// What each `<(...)` has given, by its inode. It has nothing more for a reload, or for a second
/// tenant with the same key.
static PIPED: Mutex<BTreeMap<u64, Vec<u8>>> = Mutex::new(BTreeMap::new());

/// The text of a file of settings, of at most `max_bytes`, with plain line feeds. A limit also stops
/// a wrong path, such as a disk's.
pub fn read_text(path: &Path, max_bytes: u64) -> anyhow::Result<String> {
    read_checked(path, max_bytes, check_settings)
}

/// The same for a file whose owner and mode must pass `check`.
pub fn read_checked(
    path: &Path,
    max_bytes: u64,
    check: fn(&Metadata) -> anyhow::Result<()>,
) -> anyhow::Result<String> {
    // Opening a named pipe would otherwise wait for a writer.
    let flags = if path.is_file() { OFlags::empty() } else { OFlags::NONBLOCK | OFlags::NOCTTY };
    let file = File::options().read(true).custom_flags(flags.bits().cast_signed()).open(path);
    let file = file.map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => {
            anyhow::anyhow!("cannot read it: {error}; give this user a copy of its own")
        }
        _ => anyhow::Error::new(error).context("cannot read it"),
    })?;
    let metadata = file.metadata()?;
    // The mode of a terminal or of /dev/null says nothing about what it gives.
    if metadata.is_file() || metadata.file_type().is_fifo() {
        check(&metadata)?;
        check_place(path)?;
    }
    let bytes = if metadata.file_type().is_fifo() && path.canonicalize().is_err() {
        let mut piped = PIPED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Entry::Vacant(entry) = piped.entry(metadata.ino()) {
            entry.insert(read_all(&file, max_bytes, PATIENCE_WITH_A_COMMAND)?);
        }
        piped[&metadata.ino()].clone()
    } else {
        read_all(&file, max_bytes, PATIENCE)?
    };

    // A byte-order mark overrides UTF-8. Windows PowerShell writes UTF-16 unless told otherwise.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed && !text.contains('\0'), "it is not UTF-8 text; save it as that");
    // A lone carriage return would not end a comment.
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn read_all(file: &File, max_bytes: u64, patience: Duration) -> anyhow::Result<Vec<u8>> {
    let (mut bytes, mut rest) = (Vec::new(), file.take(max_bytes + 1));
    let deadline = Instant::now() + patience;
    loop {
        let time_left = deadline.checked_duration_since(Instant::now()).with_context(|| {
            format!("it is a pipe or a device, and has not ended within {patience:?}; use a file")
        })?;
        // A pipe that has had no writer yet would read as empty.
        if wait_for_any([Event::input(file)], Some(time_left)) == [true] {
            match rest.read_to_end(&mut bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                outcome => outcome.context("cannot read it")?,
            };
            ensure!(rest.limit() > 0, "it is larger than the {max_bytes} bytes allowed");
            return Ok(bytes);
        }
    }
}
