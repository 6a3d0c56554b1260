//! Names, addresses and data for a test to start from.

use std::io;
use std::path::Path;

use rustix::fs::Mode;
use tempfile::{NamedTempFile, TempDir};
use zcstore_os::host;
use zcstore_protocol::{Opcode, RegionId, RegionOffset, Request, Tag, VolumeOffset};

/// A target's flags for a free port that no other machine can reach.
pub const FREE_PORT: &str = "--listen-address 127.0.0.1 --listen-port 0";

/// A read of the first 4 KiB as it travels, for tests that bypass the client library.
pub const READ: Request = Request {
    tag: Tag { slot: 0, generation: 0 },
    length: 4096,
    opcode: Opcode(1),
    flags: 0,
    region: RegionId(0),
    landing: 0,
    region_offset: RegionOffset(0),
    volume_offset: VolumeOffset(0),
};

/// A channel name that no other test has.
pub fn unique_channel() -> String {
    format!("test-{:016x}", u64::from_le_bytes(host::random().unwrap()))
}

/// A loopback address of its own, so that no other test takes a port while its target is away.
pub fn private_host() -> String {
    let [a, b, c] = [(); 3].map(|()| fastrand::u8(1..255));
    format!("127.{a}.{b}.{c}")
}

/// A CPU that `--cpu` may name.
pub fn any_cpu() -> usize {
    host::allowed_cpus().unwrap()[0]
}

/// Bytes that repeat nowhere.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A temporary folder, whose files have the same modes whatever umask the tests were started with.
pub fn tempdir() -> io::Result<TempDir> {
    let usual = std::env::temp_dir();
    // A target refuses to keep a volume in memory unless it is told to.
    let is_volatile = zcstore_os::disk::is_in_memory(&rustix::fs::statfs(&usual)?);
    tempdir_in(if is_volatile { "/var/tmp".into() } else { usual })
}

/// The same under `parent`.
pub fn tempdir_in(parent: impl AsRef<Path>) -> io::Result<TempDir> {
    rustix::process::umask(Mode::WGRP | Mode::WOTH);
    tempfile::tempdir_in(parent)
}

/// A file that holds `bytes`, and `flag` with its path.
pub fn file_flag(flag: &str, bytes: impl AsRef<[u8]>) -> (NamedTempFile, String) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let flag = format!("{flag} {}", file.path().display());
    (file, flag)
}
