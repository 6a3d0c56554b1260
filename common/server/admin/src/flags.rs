//! `--admin-socket` and `--check`.

use std::path::PathBuf;

use clap::Args;
use zcstore_cli::{Usage, say, stop_on_signal, stop_on_termination};
use zcstore_worker::Stop;

use crate::AdminSocket;

/// The flags with which either server is administered.
#[derive(Args, Debug)]
pub struct AdminFlags {
    /// Accept `zcstore admin` commands on this Unix socket
    ///
    /// With this flag, SIGHUP reloads the configuration instead of stopping the server.
    #[arg(long, value_name = "PATH")]
    admin_socket: Option<PathBuf>,
    /// Check the flags and the files that they name, then exit without changing anything
    ///
    /// The exit status is 0 if the configuration is valid, and 2 if it is not.
    #[arg(long)]
    pub check: bool,
}

impl AdminFlags {
    /// Binds the socket, if there is to be one.
    pub fn open(&self) -> anyhow::Result<Option<AdminSocket>> {
        self.admin_socket.as_deref().map(AdminSocket::open).transpose()
    }

    /// A stop that signals request. SIGHUP is one of them only if there is no admin socket.
    pub fn stop_on_signal(&self) -> anyhow::Result<Stop> {
        if self.admin_socket.is_some() { stop_on_termination() } else { stop_on_signal() }
    }

    /// Ends `--check`: whatever has failed is a mistake in the configuration.
    pub fn conclude_check(outcome: anyhow::Result<()>) -> anyhow::Result<()> {
        outcome.map_err(|error| Usage::new(format!("{error:#}")))?;
        say("the configuration is valid");
        Ok(())
    }
}
