//! A block device with a write cache, and a view of what a loss of power would leave of it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use zcstore_harness::{Process, wait_for};

use crate::rig::{CAPACITY, Folder};

/// A loop device that the kernel takes away with its last user, even if the test is killed.
pub struct Loop {
    pub path: String,
    _user: File,
}

impl Loop {
    fn over(file: impl AsRef<Path>) -> Self {
        Self::with("", file)
    }

    pub fn with(flags: &str, file: impl AsRef<Path>) -> Self {
        let run = |command: &mut Command| Process::spawn(command).wait().exited(0).stdout;
        let path = run(Command::new("losetup")
            .args(["--find", "--show"])
            .args(flags.split_whitespace())
            .arg(file.as_ref()));
        let path = path.trim().to_owned();
        let _user = File::open(&path).unwrap();
        run(Command::new("losetup").args(["--detach", &path]));
        Self { path, _user }
    }
}

/// One loop device on another, whose page cache is the write cache, on a file, which is the medium.
pub struct Drive {
    device: Loop,
    _cache: Loop,
    medium: File,
    _folder: Folder,
}

impl Drive {
    pub fn new() -> Self {
        let folder = Folder::under("/dev/shm");
        folder.write("medium", &vec![0xEE; CAPACITY]);
        let medium = File::open(folder.path("medium")).unwrap();
        let cache = Loop::over(folder.path("medium"));
        Self { device: Loop::over(&cache.path), _cache: cache, medium, _folder: folder }
    }

    /// A target's flags to serve it.
    pub fn flags(&self) -> String {
        format!("--backing-file {}", self.device.path)
    }

    fn flushes(&self) -> u64 {
        let stat = self.device.path.replace("/dev/", "/sys/block/") + "/stat";
        fs::read_to_string(stat).unwrap().split_whitespace().nth(15).unwrap().parse().unwrap()
    }

    fn has_saved(&self, offset: usize, data: &[u8]) -> bool {
        let mut saved = vec![0; data.len()];
        self.medium.read_exact_at(&mut saved, offset as u64).unwrap();
        saved == data
    }

    /// Asserts that `data` is on the medium when `change` returns. Zeroing can bypass the cache, so
    /// there must have been a flush too.
    #[track_caller]
    pub fn is_forced_by(&self, what: &str, offset: usize, data: &[u8], change: impl FnOnce()) {
        assert!(!self.has_saved(offset, data), "{what} would change nothing");
        let before = self.flushes();
        change();
        assert!(self.has_saved(offset, data), "{what} completed before it was on the medium");
        assert!(self.flushes() > before, "{what} completed without a flush");
    }

    /// Asserts that what `write` puts at offset 0 stays in the cache, without which a forced write
    /// would prove nothing.
    #[track_caller]
    pub fn caches(&self, mut write: impl FnMut(&[u8])) {
        // Anybody's `sync` may spoil a try.
        wait_for("a write that stays in the cache", || {
            let (data, before) = (fastrand::u64(..).to_le_bytes().repeat(512), self.flushes());
            write(&data);
            (!self.has_saved(0, &data) && self.flushes() == before).then_some(())
        });
    }
}
