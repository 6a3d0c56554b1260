//! The flags that the exports share.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use zcstore_cli::{ListeningSocket, MetricsFlags, Usage, prepare_for_writeback};
use zcstore_client::{Access, DiskOptions};
use zcstore_os::GroupId;

use super::state::{State, StateFlag};
use super::users::{Lifetime, Users};
use crate::connect::DiskFlags;

#[derive(Debug, Args)]
pub struct ExportFlags {
    /// Export the volume read-only; other clients can still write it
    #[arg(long, conflicts_with = "shared")]
    read_only: bool,

    /// Let other clients write the volume too; mounting an ordinary file system twice destroys it
    ///
    /// A shared export takes only writes of whole blocks of the volume.
    #[arg(long)]
    shared: bool,

    /// Disconnect any client that is writing the volume, and become its only writer
    ///
    /// Use this flag to replace a client that has hung. Do not leave it in a service's
    /// configuration, where every start would take the volume from whoever has it.
    #[arg(long, conflicts_with_all = ["read_only", "shared"])]
    take_over: bool,

    /// Start even if the volume is not as the last export left it, or is another one
    ///
    /// This flag gives up a claim that the last export has left on another volume. It also says that
    /// no guest or client which was connected to that export's socket is still running. One that is
    /// would reconnect, and get data that does not match its cache. Do not leave the flag in a
    /// service's configuration.
    #[arg(long)]
    start_afresh: bool,

    #[command(flatten)]
    pub state: StateFlag,

    #[command(flatten)]
    disk: DiskFlags,

    #[command(flatten)]
    pub metrics: MetricsFlags,
}

impl ExportFlags {
    /// Starts the log, and returns the library's options.
    pub fn start(&self) -> Result<DiskOptions, Usage> {
        let access = match (self.read_only, self.shared) {
            (true, _) => Access::ReadOnly,
            (false, true) => Access::ReadWrite,
            (false, false) => Access::Exclusive,
        };
        self.disk.connect.log.start();
        let mut options = self.disk.options(access)?;
        options.take_over = self.take_over;
        options.guard_claim = !self.start_afresh;
        prepare_for_writeback();
        Ok(options)
    }

    /// The same for an export under a kernel, which takes an error far worse than a wait.
    pub fn start_patient(&self) -> Result<DiskOptions, Usage> {
        let mut options = self.start()?;
        options.reconnect_timeout = self.disk.reconnect_timeout.unwrap_or(Duration::MAX);
        Ok(options)
    }
}

/// The flags of an export that listens on a Unix socket.
#[derive(Debug, Args)]
pub struct SocketFlags {
    /// The path of the Unix socket to listen on; this user can connect, and its group too if the
    /// umask allows
    #[arg(long, value_name = "PATH")]
    pub socket: PathBuf,

    /// Let this group connect to the socket, whatever the umask; a name or a number
    #[arg(long, value_name = "GROUP")]
    socket_group: Option<GroupId>,

    #[command(flatten)]
    pub common: ExportFlags,
}

impl SocketFlags {
    pub fn open_state(
        &self,
        options: &DiskOptions,
        lifetime: Lifetime,
    ) -> anyhow::Result<(State, Users)> {
        // Otherwise a volume could be claimed or taken over for nothing.
        ListeningSocket::check_free(&self.socket, "--socket")?;
        let state = State::open(self.common.state.for_socket(&self.socket, options)?)?;
        let users = Users::inherit(&state, lifetime, self.common.start_afresh);
        Ok((state, users))
    }

    pub fn listen(&self) -> anyhow::Result<ListeningSocket> {
        match self.socket_group {
            Some(group) => ListeningSocket::open_to_group(group, &self.socket, "--socket"),
            None => ListeningSocket::open(&self.socket, "--socket"),
        }
    }
}
