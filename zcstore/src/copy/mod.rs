//! `zcstore put` and `zcstore get`: a file or a pipe into the volume, and out of it. Both keep holes.

mod destination;
mod draft;
pub mod get;
pub mod import;
pub mod put;
mod reader;
mod reservation;
mod source;
mod stillness;
mod writer;

use std::fs::File;
use std::os::fd::AsFd;

use anyhow::ensure;
use indicatif::{ProgressBar, ProgressStyle};
use zcstore_cli::Usage;
use zcstore_client::Disk;
use zcstore_os::host;

pub use self::source::Format;

/// A copy keeps this many requests of this size in flight.
const DEPTH: usize = 16;
const CHUNK_BYTES: usize = 256 << 10;

/// Nothing depends on it: a writer has flushed, and its claim ends with its connection.
fn close(disk: Disk) {
    if let Err(error) = disk.close() {
        log::debug!("{error}");
    }
}

/// The file that `-` stands for.
fn standard_stream(stream: impl AsFd) -> anyhow::Result<File> {
    ensure!(!host::was_closed(&stream.as_fd()), "it is closed");
    Ok(stream.as_fd().try_clone_to_owned()?.into())
}

fn check_range(offset: u64, length: u64, capacity: u64) -> Result<(), Usage> {
    match offset.checked_add(length) {
        Some(end) if end <= capacity => Ok(()),
        _ => Err(Usage::new(format!(
            "{length} bytes at --offset {offset} reach outside the volume, which has {capacity}; nothing was copied"
        ))),
    }
}

/// It shows only on a terminal.
pub fn progress(length: Option<u64>) -> ProgressBar {
    let (bar, template) = match length {
        Some(length) => (
            ProgressBar::new(length),
            "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left",
        ),
        None => (ProgressBar::no_length(), "{spinner} {bytes}, {bytes_per_sec}"),
    };
    bar.with_style(ProgressStyle::with_template(template).expect("the template is well formed"))
}
