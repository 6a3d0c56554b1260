//! The name that a listening socket has in the file system.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Dropping it removes the name, unless a successor has that by now. Drop it before its socket, which
/// keeps the inode's number from being used again.
#[derive(Debug)]
pub struct SocketFile {
    path: PathBuf,
    inode: Option<(u64, u64)>,
}

impl SocketFile {
    /// That of a socket that has just been bound to `path`.
    pub fn new(path: &Path) -> Self {
        Self { path: path.into(), inode: inode(path) }
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if inode(&self.path) == self.inode {
            // A file left behind is taken over by the next listener.
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn inode(path: &Path) -> Option<(u64, u64)> {
    path.symlink_metadata().ok().map(|it| (it.dev(), it.ino()))
}
