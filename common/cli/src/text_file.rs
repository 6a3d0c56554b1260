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

    // Windows PowerShell writes UTF-16 unless told otherwise.
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, []) = bytes.as_chunks() else { return None };
        char::decode_utf16(pairs.iter().copied().map(unit)).map(Result::ok).collect()
    };
    let text = match bytes.as_slice() {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8(rest.into()).ok(),
    };
    let text = text.filter(|text| !text.contains('\0'));
    // A lone carriage return would not end a comment.
    Ok(text
        .context("it is not UTF-8 text; save it as that")?
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}
