//! The fuzz targets' way to the flag file's reader.

use std::ffi::OsString;
use std::path::Path;

use clap::{ArgMatches, Command};

/// The arguments that the file at `path` adds to those `given`, unless it is refused.
pub fn flag_file_arguments(
    path: &Path,
    command: &Command,
    given: &ArgMatches,
) -> Option<Vec<OsString>> {
    crate::flag_file::arguments(path, command, given).ok()
}
