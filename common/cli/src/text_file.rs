//! Small text files, however an editor has saved them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};

/// The text of a file of at most `max_bytes`, with plain line feeds. A limit also stops a wrong
/// path, such as a disk's.
pub fn read_text(path: &Path, max_bytes: u64) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(max_bytes + 1).read_to_end(&mut bytes))
        .context("cannot read it")?;
    ensure!(bytes.len() as u64 <= max_bytes, "it is larger than the {max_bytes} bytes allowed");

    // A byte-order mark overrides UTF-8. Windows PowerShell writes UTF-16 unless told otherwise.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed && !text.contains('\0'), "it is not UTF-8 text; save it as that");
    // A lone carriage return would not end a comment.
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
