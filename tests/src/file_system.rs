//! A file system of a test's own, which takes root.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::Process;

/// One that is mounted from a loop device until it is dropped.
pub struct FileSystem {
    /// Where it is mounted.
    pub path: PathBuf,
    _image: TempDir,
}

impl FileSystem {
    /// An empty one of this `kind`, such as `ext4`.
    pub fn new(kind: &str, bytes: u64) -> Self {
        let folder = crate::tempdir().unwrap();
        let [image, path] = ["image", "mount"].map(|name| folder.path().join(name));
        File::create(&image).unwrap().set_len(bytes).unwrap();
        fs::create_dir(&path).unwrap();
        Process::spawn(Command::new(format!("mkfs.{kind}")).arg("-q").arg(&image)).wait().exited(0);
        Process::spawn(Command::new("mount").args(["-o", "loop"]).args([&image, &path]))
            .wait()
            .exited(0);
        Self { path, _image: folder }
    }
}

impl Drop for FileSystem {
    fn drop(&mut self) {
        // The kernel closes a dead target's io_uring a little later.
        Process::spawn(Command::new("umount").arg("--lazy").arg(&self.path)).wait().exited(0);
    }
}
