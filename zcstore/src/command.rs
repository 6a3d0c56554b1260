//! The tool's command line.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{ArgAction, CommandFactory, Parser, Subcommand};
use zcstore_cli::exit_status;

use crate::exports::{nbd, ublk, vhost};
use crate::{admin, child, copy, demo, doctor, keygen, pools, status};

const EXAMPLES: &str = "\
Examples:
  # Try zcstore on this machine, with nothing to set up
  zcstore demo

  # Start a target, and copy an image into its volume
  target_rdma --backing-file disk.img --capacity 10G &
  zcstore put image.raw --target 127.0.0.1:7420

  # The same through a relay
  comch_to_rdma &
  zcstore put image.raw

Run `zcstore help COMMAND` for a command's flags and examples.";

/// Use and manage zcstore, a zero-copy remote block store
///
/// A target (`target_rdma`) is the storage server, and holds virtual disks called volumes. The
/// commands status, volume, snapshot, put, get, nbd, ublk and vhost are its clients. A client connects
/// directly if it is given --target, and otherwise through the relay (`comch_to_rdma`) of its machine.
#[derive(Debug, Parser)]
#[command(name = "zcstore", version = zcstore_cli::VERSION_LINE, disable_version_flag = true)]
#[command(after_help = EXAMPLES)]
struct Flags {
    #[command(subcommand)]
    command: Command,

    /// Print the version
    #[arg(short, long, action = ArgAction::Version)]
    version: Option<bool>,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Try zcstore on this machine: start the servers, run a short benchmark and stop them
    ///
    /// The demo starts its own target (the storage server) and relay, with a volume in memory. It
    /// runs validated random writes and then random reads, and prints the results. It uses its own
    /// port and channel, so it does not disturb servers that are already running.
    Demo(demo::Flags),

    /// Check which transports work on this machine, or test the way to a running target
    ///
    /// A transport carries data to and from a target: shm (shared memory), tcp, verbs
    /// (RDMA) or doca (RDMA through a BlueField). The report says how to fix each transport that is
    /// unusable. It also lists the RDMA devices and the memlock limit, and says whether ublk and
    /// Ceph can be used.
    Doctor(doctor::Flags),

    /// Create a pre-shared key with which a target and its relays or clients authenticate each other
    ///
    /// Copy the file to each machine, and give it as --psk-file to `target_rdma`, and to
    /// `comch_to_rdma` or a client with --target.
    Keygen(keygen::Flags),

    /// Show a tenant's volumes, with their current I/O rates
    ///
    /// A tenant is a group of clients: those that use one channel of a relay, or that give the same
    /// --tenant with --target. The command lists all of its volumes, unless --volume names one.
    Status(status::Flags),
    /// Create, list, grow, limit and remove the volumes of a pool
    ///
    /// A pool is a folder or a Ceph pool that a target has been given, as with `target_rdma --pool
    /// NAME=FOLDER`. The commands need --target or a running relay (`comch_to_rdma`). Each happens whole or
    /// not at all, and is safe to repeat.
    #[command(subcommand)]
    Volume(pools::volume::Command),

    /// Make, list, roll back to and remove the snapshots of a pool's volume
    ///
    /// Any client can read a snapshot, as --volume POOL/NAME@SNAPSHOT, and `zcstore volume create --from`
    /// clones one.
    #[command(subcommand)]
    Snapshot(pools::snapshot::Command),

    /// Manage a running target or relay: reload it, list or evict clients, or make a snapshot
    ///
    /// The server must have been started with --admin-socket. Only the server's user and root can
    /// use that socket.
    Admin(admin::Flags),

    /// Copy a file or standard input into a volume
    ///
    /// The command overwrites that part of the volume, and flushes the volume at the end. It needs
    /// --target or a running relay (`comch_to_rdma`), and carries on if a server restarts.
    ///
    /// The command claims the volume while it is connected, which keeps other writers out, unless
    /// it is given --shared.
    Put(copy::put::Flags),

    /// Copy a volume, or part of it, to a file or standard output
    ///
    /// The command needs --target or a running relay (`comch_to_rdma`), and carries on if a server
    /// restarts. A copy of a volume that is being written is not consistent, so copy a snapshot
    /// instead.
    Get(copy::get::Flags),

    /// Export a volume to NBD (Network Block Device) clients on a Unix socket
    ///
    /// Clients include `qemu-img`, `nbdcopy` and the kernel's NBD driver. The export needs
    /// --target or a running relay (`comch_to_rdma`), and holds requests while a server restarts.
    /// It prints a line that starts with "ready" once clients can connect.
    ///
    /// The export claims the volume, which keeps other writers out, unless it is started with
    /// --shared or --read-only.
    Nbd(nbd::Flags),
    /// Export a volume as a block device on this machine, /dev/ublkbN
    ///
    /// The export needs root, Linux 6.5 or later with the ublk driver, and --target or a running
    /// relay (`comch_to_rdma`). It holds requests while a server restarts. It prints a line that
    /// starts with "ready" once the device exists.
    ///
    /// The export claims the volume, which keeps other writers out, unless it is started with
    /// --shared or --read-only.
    Ublk(ublk::Flags),
    /// Export a volume to a virtual machine as a virtio disk, through vhost-user-blk
    ///
    /// The export needs --target or a running relay (`comch_to_rdma`), and holds requests while a
    /// server restarts. Start QEMU once the export has printed a line that starts with "ready". The
    /// guest's memory must be shared (share=on), because data moves straight to and from its pages.
    ///
    /// The export claims the volume, which keeps other writers out, unless it is started with
    /// --shared or --read-only.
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
    zcstore_os::disk::survive_file_size_limit();
    match Flags::parse_from(arguments).command {
        Command::Demo(flags) => exit_status(demo::run(&flags)),
        Command::Doctor(flags) => exit_status(doctor::run(&flags)),
        Command::Keygen(flags) => exit_status(keygen::run(&flags)),
        Command::Status(flags) => exit_status(status::run(&flags)),
        Command::Volume(command) => exit_status(pools::volume::run(&command)),
        Command::Snapshot(command) => exit_status(pools::snapshot::run(&command)),
        Command::Admin(flags) => exit_status(admin::run(flags)),
        Command::Put(flags) => exit_status(copy::put::run(&flags)),
        Command::Get(flags) => exit_status(copy::get::run(&flags)),
        Command::Nbd(flags) => exit_status(nbd::run(&flags)),
        Command::Ublk(flags) => exit_status(ublk::run(&flags)),
        Command::Vhost(flags) => exit_status(vhost::run(&flags)),
        Command::Child(flags) => child::become_role(flags),
    }
}
