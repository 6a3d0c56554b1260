//! Where an export keeps its state file.
//!
//! A claim outlasts its connection only if its client can come back for it, and an eviction binds
//! only a client that keeps its id. So by default the file lies where a reboot leaves it alone.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use atomic_write_file::AtomicWriteFile;
use clap::Args;
use zcstore_cli::usual_state_folder;
use zcstore_client::{DiskOptions, StateFile};
use zcstore_os::{AccessLock, Pacer, host};

/// It is not the target's folder, which belongs to the target's user.
const FOLDER_NAME: &str = "zcstore-exports";

/// A boot empties these, whatever file system they are on.
const EMPTIED_AT_BOOT: [&str; 2] = ["/run", "/tmp"];

#[derive(Debug, Args)]
pub struct StateFlag {
    /// The file in which the export keeps its identity, so that it can resume after a restart
    ///
    /// The default is the socket's path plus .state, if that outlasts a reboot. Otherwise, and for
    /// ublk, it is a file in $STATE_DIRECTORY if that is set, or else in /var/lib/zcstore-exports
    /// for root and ~/.local/state/zcstore-exports for other users.
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
}

impl StateFlag {
    /// The file of the export that listens on `socket`.
    pub fn for_socket(&self, socket: &Path, options: &DiskOptions) -> anyhow::Result<PathBuf> {
        if let Some(path) = &self.state {
            return Ok(path.clone());
        }
        let unusable = || format!("cannot listen on {}", socket.display());
        let name = socket.file_name().with_context(unusable)?;
        let folder = socket.with_file_name(".").canonicalize().with_context(unusable)?;
        let socket = folder.join(name);
        let beside = socket.with_added_extension("state");
        if outlasts_reboot(&folder) {
            return Ok(beside);
        }
        let digest = u128::from_le_bytes(host::digest(&socket.to_string_lossy())) as u64;
        self.in_state_folder(&format!("{}-{digest:016x}.state", name.display()), &beside, options)
    }

    /// The file of this `name` in the state folder. One that an export has left at `volatile`,
    /// where the default used to be, is moved there.
    pub fn in_state_folder(
        &self,
        name: &str,
        volatile: &Path,
        options: &DiskOptions,
    ) -> anyhow::Result<PathBuf> {
        if let Some(path) = &self.state {
            return Ok(path.clone());
        }
        let folder = usual_state_folder(FOLDER_NAME)
            .context("this user has no home folder for a state file; name a file with --state")?;
        DirBuilder::new().recursive(true).mode(0o700).create(&folder).with_context(|| {
            format!("cannot create {}; name a state file elsewhere with --state", folder.display())
        })?;
        let path = folder.join(name);
        if volatile.symlink_metadata().is_ok() {
            relocate(volatile, &path, options.connection.control_timeout).with_context(|| {
                format!("cannot move {} to {}", volatile.display(), path.display())
            })?;
        }
        Ok(path)
    }
}

/// An export's state file, which no other process can open while this lasts.
pub struct State {
    pub file: StateFile,
    pub path: PathBuf,
    /// Whether an earlier export has left it.
    pub is_inherited: bool,
}

impl State {
    pub fn open(path: PathBuf) -> anyhow::Result<Self> {
        let is_inherited = holds_state(&path);
        let file = StateFile::open(&path)
            .map_err(|error| anyhow!("{error} (--state names the export's state file)"))?;
        Ok(Self { file, path, is_inherited })
    }

    /// For an export that ends before it has opened its disk.
    pub fn remove_if_new(&self) {
        if !self.is_inherited {
            // One that is left holds no client, and does no harm.
            let _ = fs::remove_file(&self.path);
        }
    }
}

pub fn holds_state(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.len() > 0)
}

/// `folder` must be canonical.
fn outlasts_reboot(folder: &Path) -> bool {
    let is_emptied = EMPTIED_AT_BOOT.iter().any(|emptied| folder.starts_with(emptied));
    let state_folder = usual_state_folder(FOLDER_NAME).and_then(|path| path.canonicalize().ok());
    (StateFile::is_persistent_at(folder) && !is_emptied)
        || state_folder.is_some_and(|path| path == folder)
}

/// After a kill at any point, the next call finds `from` and starts again, or finds only `to`.
fn relocate(from: &Path, to: &Path, patience: Duration) -> anyhow::Result<()> {
    let _locked = StateFile::open(from)?;
    let (mut old, start) = (File::open(from)?, Instant::now());
    // The predecessor's peers lock this very file while they can reach its memory. A copy would
    // not show their locks.
    while AccessLock::is_held(&old, 0..u32::MAX) {
        ensure!(
            start.elapsed() < patience,
            "the relay or target of the last export can still reach its memory; if that process is frozen, continue it or kill it"
        );
        std::thread::sleep(Pacer::back_off(start.elapsed()));
    }
    let mut new = AtomicWriteFile::options().mode(0o600).open(to)?;
    io::copy(&mut old, &mut new)?;
    new.commit()?;
    fs::remove_file(from)?;
    log::info!("moved the state file to {}, where it outlasts a reboot", to.display());
    Ok(())
}
