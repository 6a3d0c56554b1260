//! What other users of the machine can do to a file that we are told to use.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path};

use anyhow::ensure;
use rustix::fs::{Mode, StatVfsMountFlags, statvfs};
use zcstore_os::UserId;

/// As many as Linux follows.
const MAX_LINKS: u32 = 40;

fn has(file: &Metadata, any_of: Mode) -> bool {
    Mode::from_raw_mode(file.mode()).intersects(any_of)
}

/// Whoever has started us through `sudo` is no stranger.
fn is_trusted(owner: UserId) -> bool {
    let caller = std::env::var("SUDO_UID").ok().and_then(|number| number.parse().ok());
    owner.is_trusted() || (UserId::ours() == UserId::ROOT && caller.map(UserId) == Some(owner))
}

/// Refuses settings that every user can change, and so give themselves a volume.
pub fn check_settings(file: &Metadata) -> anyhow::Result<()> {
    ensure!(!has(file, Mode::WOTH), "every user can change it; `chmod o-w` it");
    Ok(())
}

/// Refuses a secret that other users can read or change. As in PostgreSQL, root may let a group read
/// its file. An ACL shows in the group's bits, so that also admits systemd's credentials.
pub fn check_secret(file: &Metadata) -> anyhow::Result<()> {
    let owner = UserId(file.uid());
    ensure!(
        is_trusted(owner),
        "it belongs to {owner}, who can read and change it; give each server's user a copy of its \
         own, and `chown {}` this one",
        UserId::ours().0
    );
    let readers = if owner == UserId::ROOT { Mode::empty() } else { Mode::RGRP };
    ensure!(
        !has(file, readers | Mode::WGRP | Mode::ROTH | Mode::WOTH),
        "other users can read or change it (mode {:03o}); `chmod 600` it, and make a new key if \
         you do not trust them",
        file.mode() & 0o777
    );
    Ok(())
}

/// Refuses a path at which any user can put a file or a socket in place of ours, or may have done.
pub fn check_place(path: &Path) -> anyhow::Result<()> {
    check_way(&path::absolute(path)?, true, MAX_LINKS)
}

/// `path` ends in the file itself if `is_file`, and otherwise in a folder on the way to it.
fn check_way(path: &Path, is_file: bool, links_left: u32) -> anyhow::Result<()> {
    for entry in path.ancestors().filter(|entry| entry.file_name().is_some()) {
        // What is missing or shut is for the caller to report, when it uses the path.
        let Some(Ok(folder)) = entry.parent().map(Path::canonicalize) else { continue };
        let is_file = is_file && entry == path;
        check_entry(&folder, entry, is_file)?;
        if let (Ok(link), Some(links_left)) = (entry.read_link(), links_left.checked_sub(1)) {
            check_way(&folder.join(link), is_file, links_left)?;
        }
    }
    Ok(())
}

fn check_entry(folder: &Path, entry: &Path, is_file: bool) -> anyhow::Result<()> {
    let (rights, name) = (folder.metadata()?, folder.display());
    // Kubernetes mounts settings in a read-only folder of mode 777.
    if !has(&rights, Mode::WOTH) || statvfs(folder)?.f_flag.contains(StatVfsMountFlags::RDONLY) {
        return Ok(());
    }
    ensure!(
        !is_file || has(&rights, Mode::SVTX),
        "every user can replace it in {name}; `chmod o-w` or `chmod +t` that folder, or use another"
    );
    if let Ok(owner) = entry.symlink_metadata().map(|entry| entry.uid()) {
        ensure!(
            is_trusted(UserId(owner)) || owner == rights.uid(),
            "every user can create files in {name}, and {} belongs to user {owner}; use another folder",
            entry.display()
        );
    }
    Ok(())
}
