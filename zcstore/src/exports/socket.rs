//! The flags of an export that listens on a Unix socket.

use std::path::PathBuf;

use clap::Args;
use zcstore_cli::ListeningSocket;
use zcstore_client::{Disk, DiskOptions};

use super::{ExportFlags, open_disk};

#[derive(Debug, Args)]
pub struct SocketFlags {
    /// The path of the Unix socket to listen on; anyone who may write to the socket can use the
    /// volume
    #[arg(long, value_name = "PATH")]
    pub socket: PathBuf,

    #[command(flatten)]
    pub common: ExportFlags,
}

impl SocketFlags {
    pub fn state_path(&self) -> PathBuf {
        self.common.state.clone().unwrap_or_else(|| {
            let mut name = self.socket.clone().into_os_string();
            name.push(".state");
            name.into()
        })
    }

    /// Opens the disk, and then the socket.
    pub fn open(&self, options: &DiskOptions) -> anyhow::Result<(Disk, ListeningSocket)> {
        // Otherwise a volume could be claimed or taken over for nothing.
        ListeningSocket::check_free(&self.socket, "--socket")?;
        let disk = open_disk(options, &self.state_path())?;
        match ListeningSocket::open(&self.socket, "--socket") {
            Ok(socket) => Ok((disk, socket)),
            Err(error) => {
                // This removes a state file that nothing needs.
                let _ = disk.close();
                Err(error)
            }
        }
    }
}
