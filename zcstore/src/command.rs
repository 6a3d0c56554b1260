//! The tool's command line.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{ArgAction, CommandFactory, Parser, Subcommand};
use zcstore_cli::exit_status;

use crate::exports::{nbd, ublk, vhost};
use crate::{admin, child, copy, demo, doctor, keygen, status};

/// The operator's tool for zcstore: zero-copy remote block storage.
#[derive(Debug, Parser)]
#[command(name = "zcstore", version = zcstore_cli::VERSION_LINE, disable_version_flag = true)]
struct Flags {
    #[command(subcommand)]
    command: Command,

    /// Print the version
    #[arg(short, long, action = ArgAction::Version)]
    version: Option<bool>,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Start a target, a relay and an initiator, run a validated write and a read, and stop them
    Demo(demo::Flags),

    /// Say which transports can work on this machine, and what stops the others; or test a running relay
    Doctor(doctor::Flags),

    /// Write a new key, for --psk-file on a target and its relays
    Keygen(keygen::Flags),

    /// Show a tenant's volumes and its live rates
    Status(status::Flags),
    /// Reload a running target or relay, list its connections, evict one, or make a snapshot
    Admin(admin::Flags),

    /// Copy a file or a pipe into a volume, and flush it
    Put(copy::put::Flags),

    /// Copy a volume, or part of it, to a file or a pipe
    Get(copy::get::Flags),

    /// Export a volume as a Network Block Device on a Unix socket
    Nbd(nbd::Flags),
    /// Give a volume to this machine, as a block device /dev/ublkbN
    Ublk(ublk::Flags),
    /// Give a volume to a virtual machine, as a vhost-user-blk device on a Unix socket
    Vhost(vhost::Flags),

    #[command(name = child::SUBCOMMAND, hide = true)]
    Child(child::Flags),
}

/// The command line, for manual pages and completions.
pub fn command_line() -> clap::Command {
    Flags::command()
}

/// Runs the tool as a program with these arguments.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    match Flags::parse_from(arguments).command {
        Command::Demo(flags) => exit_status(demo::run(&flags)),
        Command::Doctor(flags) => exit_status(doctor::run(&flags)),
        Command::Keygen(flags) => exit_status(keygen::run(&flags)),
        Command::Status(flags) => exit_status(status::run(&flags)),
        Command::Admin(flags) => exit_status(admin::run(flags)),
        Command::Put(flags) => exit_status(copy::put::run(&flags)),
        Command::Get(flags) => exit_status(copy::get::run(&flags)),
        Command::Nbd(flags) => exit_status(nbd::run(&flags)),
        Command::Ublk(flags) => exit_status(ublk::run(&flags)),
        Command::Vhost(flags) => exit_status(vhost::run(&flags)),
        Command::Child(flags) => child::become_role(flags),
    }
}
