//! What the programs call their build.

/// The release of all four programs.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What `--version` prints after a program's name.
pub const VERSION_LINE: &str = if cfg!(feature = "doca") {
    concat!(env!("CARGO_PKG_VERSION"), " (with DOCA)")
} else {
    concat!(env!("CARGO_PKG_VERSION"), " (without DOCA)")
};
