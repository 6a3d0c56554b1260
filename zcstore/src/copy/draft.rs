//! A file that gets its name only once it is complete.

use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use atomic_write_file::AtomicWriteFile;
use rustix::fs::{
    AtFlags, StatxAttributes, StatxFlags, XattrFlags, fgetxattr, flistxattr, fsetxattr, statx,
};

/// A volume can hold anything, so a new copy is its owner's alone.
pub const NEW_MODE: u32 = 0o600;
/// The draft has a longer name for a moment.
const MAX_NAME_BYTES: usize = 240;

pub struct Draft {
    file: AtomicWriteFile,
    /// Its name, if no file had that.
    new_path: Option<PathBuf>,
}

impl Draft {
    pub fn create(path: &Path) -> anyhow::Result<Self> {
        Ok(Self { file: open(path)?, new_path: Some(path.into()) })
    }

    /// Fails unless a rename would give the copy to whoever uses `old` by any name, and to no others.
    pub fn replace(path: &Path, old: &File) -> anyhow::Result<Self> {
        // Its links can lead to files that this process knows by other names, or by none.
        ensure!(!path.starts_with("/proc"), "it is reached through /proc");
        let (real, was) = (path.canonicalize()?, old.metadata()?);
        let status = statx(rustix::fs::CWD, &real, AtFlags::empty(), StatxFlags::empty());
        ensure!(
            !status.is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)),
            "it is a mount point"
        );
        ensure!(was.nlink() <= 1, "its other hard links would keep the old data");
        let file = open(&real)?;
        let is = file.as_file().metadata()?;
        ensure!(
            (is.uid(), is.gid()) == (was.uid(), was.gid()),
            "it would change its owner or group"
        );
        copy_attributes(old, file.as_file());
        Ok(Self { file, new_path: None })
    }

    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    /// Syncs it, and gives it its name.
    pub fn commit(self) -> anyhow::Result<()> {
        ensure!(
            self.new_path.is_none_or(|path| !path.exists()),
            "another program has created it meanwhile"
        );
        self.file.commit().context("cannot put the copy in its place")
    }
}

fn open(path: &Path) -> anyhow::Result<AtomicWriteFile> {
    ensure!(
        path.file_name().is_some_and(|name| name.len() <= MAX_NAME_BYTES),
        "its name is too long"
    );
    AtomicWriteFile::options().mode(NEW_MODE).open(path).context("its folder takes no new file")
}

/// Keeps its access control list and its labels, as far as this user can. A volume's claim is left behind.
fn copy_attributes(old: &File, new: &File) {
    const MAX_BYTES: usize = 64 << 10;
    let (mut names, mut value) = (vec![0; MAX_BYTES], vec![0; MAX_BYTES]);
    let length = flistxattr(old, &mut names[..]).unwrap_or(0);
    let names = names[..length].split(|&byte| byte == 0);
    for name in names.filter(|name| !name.starts_with(b"user.zcstore.")) {
        let _ = fgetxattr(old, name, &mut value[..])
            .and_then(|length| fsetxattr(new, name, &value[..length], XattrFlags::empty()));
    }
}
