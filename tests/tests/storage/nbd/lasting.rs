//! Who may write while an export is away, and who may come back.

use std::io::Write;

use rustix::process::Signal;
use zcstore_harness::{Ended, Process, Wire};

use super::Export;
use super::client::{FUA, Request};
use crate::copy::unfinished_put;
use crate::rig::{FILE, Folder, MIB, REBOOTED, Rig};

/// A rig whose target has an admin socket, and the folder of that.
fn administered() -> (Rig, Folder) {
    let sockets = Folder::under(std::env::temp_dir());
    let volume = format!("{FILE} --admin-socket {}", sockets.path("admin").display());
    (Rig::with(Wire::Tcp, Folder::new(), &volume), sockets)
}

fn admin(sockets: &Folder, command: &str) -> Ended {
    let flags = format!("admin --socket admin --output-format json {command}");
    Process::spawn(&mut sockets.command("zcstore", &flags)).wait().exited(0)
}

fn put(rig: &Rig) -> Ended {
    rig.folder.write("stray", b"stray");
    rig.run("put stray")
}

fn restart_servers(rig: &mut Rig) {
    rig.restart_target(FILE);
    rig.restart_relay();
}

#[test]
fn a_paused_export_keeps_its_claim_through_restarts_until_it_is_stopped() {
    let mut rig = Rig::new(FILE);
    let mut export = Export::new(&rig, "");
    let client = export.client();
    client.write(0, b"owner");
    export.process.freeze();
    restart_servers(&mut rig);
    put(&rig).exited(1).logged("claimed").logged("--take-over");
    export.process.signal(Signal::CONT);
    assert_eq!(client.read(0, 5).unwrap(), b"owner");

    export.process.stop().exited(0);
    restart_servers(&mut rig);
    put(&rig).exited(0);
}

#[test]
fn an_export_that_stops_without_its_target_says_that_its_claim_stays() {
    let mut rig = Rig::new(FILE);
    let mut export = Export::new(&rig, "");
    rig.servers.target.signal(Signal::KILL);
    export.process.logs("holding requests");
    export.process.stop().exited(1).logged("is started and stopped again");
    restart_servers(&mut rig);
    put(&rig).exited(1).logged("claimed");

    export.process = Export::start(&export.folder, rig.servers.relay.client_flags(), "");
    export.process.prints("ready");
    export.process.stop().exited(0);
    put(&rig).exited(0);
}

#[test]
fn a_killed_exports_claim_goes_when_an_operator_or_its_successor_releases_it() {
    let (rig, sockets) = administered();
    let killed = || {
        let mut export = Export::new(&rig, "");
        export.process.signal(Signal::KILL);
        export.process.wait();
        put(&rig).exited(1).logged("claimed");
        export
    };
    killed();
    admin(&sockets, "release default");
    put(&rig).exited(0);

    let mut export = killed();
    export.process = Export::start(&export.folder, rig.servers.relay.client_flags(), "--read-only");
    export.process.prints("ready");
    put(&rig).exited(0);
}

#[test]
fn a_frozen_shared_writer_does_not_resume_over_a_later_claim() {
    let mut rig = Rig::new(FILE);
    let (mut put, mut input) = unfinished_put(&rig, "--shared", &vec![1; MIB]);
    put.freeze();
    restart_servers(&mut rig);
    let mut owner = Export::new(&rig, "");
    owner.client().run(Request::write(MIB, &[2; 4096]).with(FUA)).unwrap();
    owner.process.stop().exited(0);
    restart_servers(&mut rig);

    put.signal(Signal::CONT);
    // It may have failed already.
    let _ = input.write_all(&[1; 4096]);
    drop(input);
    put.wait().exited(1).logged("not resuming");
    assert_eq!(rig.contents()[MIB..][..4096], [2; 4096]);
}

#[test]
#[ignore = "needs root: tests/scripts/verbs"]
fn as_root_an_export_that_was_evicted_while_frozen_stays_out_after_a_reboot() {
    let (rig, sockets) = administered();
    let volatile = Folder::under("/dev/shm");
    let (socket, channel) = (volatile.path("socket"), &rig.servers.channel);
    let flags = format!("nbd --socket {} --command-channel-name {channel}", socket.display());
    let export = Process::spawn(&mut rig.folder.command("zcstore", &flags));
    export.prints("ready");
    export.freeze();
    let id = admin(&sockets, "connections").json()["connections"][0]["id"].clone();
    admin(&sockets, &format!("evict {id}"));

    drop(export);
    for name in volatile.names() {
        std::fs::remove_file(volatile.path(&name)).unwrap();
    }
    rig.folder.choose_boot_id();
    let mut rebooted = Process::spawn(&mut rig.folder.command_under(REBOOTED, "zcstore", &flags));
    rebooted.wait().exited(1).logged("evicted");
}
