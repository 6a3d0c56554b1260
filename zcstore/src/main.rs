//! The operator's tool.

#![forbid(unsafe_code)]

mod child;
mod demo;
mod doctor;

use std::process::ExitCode;

use clap::{ArgAction, Parser, Subcommand};
use zcstore_cli::exit_status;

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

    /// Say which transports can work on this machine, and what stops the others
    Doctor(doctor::Flags),

    #[command(name = child::SUBCOMMAND, hide = true)]
    Child(child::Flags),
}

fn main() -> ExitCode {
    match Flags::parse().command {
        Command::Demo(flags) => exit_status(demo::run(&flags)),
        Command::Doctor(flags) => exit_status(doctor::run(&flags)),
        Command::Child(flags) => child::become_role(flags),
    }
}
