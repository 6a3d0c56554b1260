//! Programs that run as other users, which takes root.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::{Process, binary};

/// Copies of the programs that any user can run, in a folder that any user can write.
pub struct Public(TempDir);

impl Public {
    /// Copies the four programs.
    #[expect(clippy::new_without_default, reason = "it copies files")]
    pub fn new() -> Self {
        let folder = crate::tempdir().unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o1777)).unwrap();
        for program in ["target_rdma", "comch_to_rdma", "initiator_comch", "zcstore"] {
            let copy = folder.path().join(program);
            fs::copy(binary(program), &copy).unwrap();
            fs::set_permissions(copy, Permissions::from_mode(0o755)).unwrap();
        }
        Self(folder)
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Starts `program` as `user`, with `group` as a supplementary one.
    pub fn start(&self, user: u32, group: u32, program: &str, flags: &str) -> Process {
        let ids = format!("--reuid {user} --regid {user} --groups {group}");
        let mut command = Command::new("setpriv");
        command.args(ids.split(' ')).arg(self.path().join(program)).args(flags.split_whitespace());
        Process::spawn(&mut command)
    }
}
