//! Whether a volume's file is still where its user looks for it.
//!
//! A file that has only been renamed is still the user's data, and a reload can follow it. One that
//! has no name any more, or whose place another file has taken, is not.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{FileKey, probe};

#[derive(Clone, Debug, PartialEq, Eq)]
enum Finding {
    InPlace,
    Moved(PathBuf),
    Deleted,
    /// Another file has the path, or no path leads to ours.
    Displaced,
}

/// The path, and what was last found there. It is never locked while a disk is asked.
pub struct Whereabouts(Mutex<(PathBuf, Finding)>);

impl Whereabouts {
    pub fn new(path: &Path) -> io::Result<Self> {
        Ok(Self(Mutex::new((path::absolute(path)?, Finding::InPlace))))
    }

    pub fn path(&self) -> PathBuf {
        self.state().0.clone()
    }

    pub fn set_path(&self, path: PathBuf) {
        self.state().0 = path::absolute(&path).unwrap_or(path);
    }

    /// Looks for `file`, which was opened by its own name, and returns whether its user would find it.
    pub fn look(&self, file: &File) -> bool {
        let path = self.path();
        let finding = find(&path, file);
        let is_found = matches!(finding, Finding::InPlace | Finding::Moved(_));
        let last = std::mem::replace(&mut self.state().1, finding.clone());
        if let Finding::Moved(now) = &finding
            && finding != last
        {
            log::warn!(
                "{}: it has been moved to {}, and is served from there. Give the target the new \
                 path, or its next start will not find the volume",
                path.display(),
                now.display()
            );
        }
        is_found
    }

    /// What was wrong at the last look.
    pub fn trouble(&self, file: &File) -> Option<String> {
        match self.state().1 {
            Finding::InPlace | Finding::Moved(_) => None,
            Finding::Deleted => Some(format!(
                "it has been deleted or replaced. To keep the old data, copy {} before you reload or \
                 stop the target. Then put the right file in place, and reload",
                probe::descriptor_path(file).display()
            )),
            Finding::Displaced => Some(
                "the path no longer leads to the file that was opened; check its links and mounts. \
                 Put that file back, or reload to serve the one that is there now"
                    .into(),
            ),
        }
    }

    fn state(&self) -> MutexGuard<'_, (PathBuf, Finding)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What cannot be found out, as behind a folder that we may not enter, raises no alarm.
fn find(path: &Path, file: &File) -> Finding {
    let Ok(ours) = file.metadata() else { return Finding::InPlace };
    // `None` if there is nothing.
    let is_at = |path: &Path| match path.metadata() {
        Ok(found) => Some(FileKey::of(&found) == FileKey::of(&ours)),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            None
        }
        Err(_) => Some(true),
    };
    let present_name = || probe::descriptor_path(file).read_link().ok();
    match is_at(path) {
        _ if ours.nlink() == 0 => Finding::Deleted,
        Some(true) => Finding::InPlace,
        Some(false) => Finding::Displaced,
        None => match present_name() {
            Some(name) if is_awaiting_removal(&name) => Finding::Deleted,
            // It may be renamed again between the two calls.
            Some(name) if is_at(&name) == Some(true) || present_name().as_ref() != Some(&name) => {
                Finding::Moved(name)
            }
            _ => Finding::Displaced,
        },
    }
}

/// NFS and FUSE only rename a file that is deleted while it is open.
fn is_awaiting_removal(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    [".nfs", ".fuse_hidden"].iter().any(|prefix| name.starts_with(prefix))
}
