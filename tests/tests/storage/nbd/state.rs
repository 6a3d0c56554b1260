//! An export's state file, and taking a volume over.

use std::process::Command;

use rustix::process::Signal;
use zcstore_harness::{FileSystem, Process, Wire, wait_for};

use super::Export;
use super::client::{EIO, Request};
use crate::rig::{FILE, Folder, MEMORY, REBOOTED, Rig};

const AFRESH: &str = "starting as a new client";

fn restart(export: &mut Export, rig: &Rig, flags: &str) {
    export.process.signal(Signal::KILL);
    let next = Export::start(&export.folder, rig.servers.relay.client_flags(), flags);
    next.prints("ready");
    export.process = next;
}

#[test]
fn a_successor_knows_what_was_unflushed_and_a_clean_stop_removes_the_file() {
    for (flags, name) in [("", "socket.state"), ("--state elsewhere", "elsewhere")] {
        let mut rig = Rig::new(FILE);
        let mut export = Export::new(&rig, flags);
        export.client().write(0, b"unflushed");
        export.process.comes_to_rest();
        restart(&mut export, &rig, flags);
        rig.servers.relay.signal(Signal::KILL);
        export.process.logs("holding requests");
        export.process.signal(Signal::TERM);
        export.process.wait().exited(1).logged("not been flushed");

        rig.restart_relay();
        export.process = Export::start(&export.folder, rig.servers.relay.client_flags(), flags);
        export.process.prints("ready");
        assert!(export.folder.path(name).exists());
        export.process.signal(Signal::TERM);
        assert!(!export.process.wait().exited(0).stderr.contains(AFRESH));
        assert!(!export.folder.path(name).exists());
    }
}

#[test]
fn a_successor_that_cannot_resume_starts_afresh_if_no_client_was_cut_off() {
    let mut rig = Rig::new(MEMORY);
    let mut export = Export::new(&rig, "");
    export.client().write(0, b"lost");
    export.process.comes_to_rest();
    export.process.freeze();
    rig.restart_target(MEMORY);
    rig.contents();
    restart(&mut export, &rig, "");
    assert!(export.process.logs(AFRESH).contains("another volume"));
    assert_eq!(export.client().read(0, 4), Ok(vec![0; 4]));
    export.process.comes_to_rest();
    restart(&mut export, &rig, "--read-only");
    assert!(export.process.logs(AFRESH).contains("access"));
}

/// Leaves no room for a change to the state file, which shares its block with a copy.
fn fill_up(disk: &FileSystem) {
    let script = "sync state && cp --reflink state copy && touch filler || exit
        for size in 16M 1M 4K; do
            while fallocate --length $size --offset $(stat --format %s filler) filler; do :; done
        done
        for round in 1 2; do cat /dev/zero >>filler; sync --file-system .; done";
    Process::spawn(Command::new("sh").args(["-c", script]).current_dir(&disk.path))
        .wait()
        .exited(0);
}

#[test]
#[ignore = "needs root: tests/scripts/verbs"]
fn as_root_an_export_outlives_a_full_disk_under_its_state_file_and_its_successor_is_wary() {
    for has_lost_writes in [false, true] {
        let mut rig = Rig::with(Wire::Tcp, Folder::new(), FILE);
        let disk = FileSystem::new("xfs", 300 << 20);
        let flags = format!("--state {}", disk.path.join("state").display());
        let mut export = Export::new(&rig, &flags);
        export.process.comes_to_rest();
        fill_up(&disk);
        // The file learns neither of the client, nor of its write, nor of the new epoch.
        let client = export.client();
        rig.restart_relay();
        client.write(0, b"unflushed");
        export.process.signal(Signal::KILL);
        export.process.wait();

        std::fs::remove_file(disk.path.join("filler")).unwrap();
        // XFS frees the blocks a little later.
        wait_for("room", || std::fs::write(disk.path.join("probe"), [1; 1 << 20]).ok());
        if has_lost_writes {
            rig.folder.choose_boot_id();
            rig.restart_target_under(REBOOTED, FILE);
            rig.contents();
        }
        let mut next = Export::start(&export.folder, rig.servers.relay.client_flags(), &flags);
        next.logs("could not be written while it was last in use");
        if has_lost_writes {
            next.wait().exited(1).logged("had not been flushed");
        } else {
            next.prints("ready");
            assert_eq!(export.client().read(0, 9).unwrap(), b"unflushed");
        }
    }
}

#[test]
fn a_limit_on_the_size_of_files_is_named() {
    let rig = Rig::new(MEMORY);
    let flags = format!("nbd --socket socket --command-channel-name {}", rig.servers.channel);
    let mut command = rig.folder.command_under(&["prlimit", "--fsize=1000000"], "zcstore", &flags);
    Process::spawn(&mut command).wait().exited(1).logged("ulimit -f");
    rig.folder.write("file", b"nobody has the claim");
    rig.run("put file").exited(0);
}

#[test]
fn a_state_file_that_cannot_be_used_is_left_alone_and_refused() {
    let rig = Rig::on_image(&[7; 4096], "");
    let image = rig.folder.path("disk.img");
    for (state, why) in [
        (image.to_str().unwrap(), "not a state file"),
        (".", "not a regular file"),
        ("missing/state", "No such file"),
    ] {
        let flags = format!("nbd --socket socket --state {state}");
        rig.run(&flags).exited(1).logged(why).logged("--state");
    }
    assert_eq!(rig.folder.read("disk.img"), [7; 4096]);
}

#[test]
fn a_state_file_is_beside_its_socket_only_where_a_boot_leaves_it() {
    let rig = Rig::new(MEMORY);
    for (parent, lasts) in [("/var/tmp", true), ("/tmp", false), ("/dev/shm", false)] {
        let (sockets, states) = (Folder::under(parent), Folder::new());
        let start = |socket: &str| {
            let flags = format!("nbd --read-only --command-channel-name {}", rig.servers.channel);
            let mut command = sockets.command("zcstore", &flags);
            let export = Process::spawn(
                command.args(["--socket", socket]).env("STATE_DIRECTORY", states.path("")),
            );
            export.prints("ready");
            export
        };
        // However a socket is named, it has one file, which no other socket has.
        drop(start("socket"));
        let mut first = start(sockets.path("./socket").to_str().unwrap());
        std::fs::create_dir(sockets.path("other")).unwrap();
        let mut second = start("other/socket");
        assert_eq!(sockets.path("socket.state").exists(), lasts, "{parent}");
        assert_eq!(states.names().len(), if lasts { 0 } else { 2 }, "{parent}");
        first.stop().exited(0);
        second.stop().exited(0);
        assert!(states.names().is_empty());
    }
}

#[test]
fn an_export_with_no_place_for_its_state_file_is_refused() {
    let (rig, sockets) = (Rig::new(MEMORY), Folder::under("/dev/shm"));
    rig.folder.write("file", b"");
    let mut command = rig.tool(&format!("nbd --socket {}", sockets.path("socket").display()));
    let mut export = Process::spawn(command.env("STATE_DIRECTORY", rig.folder.path("file/folder")));
    export.wait().exited(1).logged("cannot create").logged("--state");
}

#[test]
fn an_export_that_is_refused_leaves_no_state_file() {
    let rig = Rig::new(MEMORY);
    let _holder = Export::new(&rig, "");
    rig.run("nbd --socket second").exited(1);
    assert!(!rig.folder.path("second.state").exists());
}

#[test]
fn a_frozen_export_can_be_taken_over_and_then_changes_nothing() {
    for is_put in [false, true] {
        let rig = Rig::new(FILE);
        let old = Export::new(&rig, "--io-timeout 1h");
        let (client, late) = (old.client(), [Request::write(0, b"old")]);
        old.process.freeze();
        client.send(&late);
        if is_put {
            rig.folder.write("file", b"new");
            rig.run("put file --take-over").exited(0);
        } else {
            Export::new(&rig, "--take-over").client().write(0, b"new");
        }
        old.process.signal(Signal::CONT);
        assert_eq!(client.receive(&late), [Err(EIO)]);
        old.process.logs("not resuming");
        assert_eq!(&rig.contents()[..3], b"new");
    }
}

#[test]
fn a_take_over_that_cannot_succeed_leaves_the_writer_alone() {
    let rig = Rig::new(MEMORY);
    let export = Export::new(&rig, "");
    Export::start(&export.folder, rig.servers.relay.client_flags(), "--take-over")
        .wait()
        .exited(1)
        .logged("is in use");
    rig.folder.write("file", b"too far");
    rig.run("put file --take-over --offset 8M").exited(2).logged("nothing was copied");
    rig.run("nbd --socket second --take-over --shared").exited(2);
    export.client().write(0, b"still");
}
