//! `zcstore nbd` of either release, while the servers under it are killed and replaced.

use rustix::process::Signal;
use zcstore_harness::{Process, Wire};

use crate::nbd_client::{Client, EIO};
use crate::nbd_load::Load;
use crate::rig::Release::{New, Old};
use crate::rig::Role::{Relay, Target};
use crate::rig::{FILE, MEMORY, Mix, Release, Rig, Role, assert_fails, end};

crate::on_shm_and_tcp![
    either_export_outlives_kills_in_every_mix,
    either_export_outlives_an_upgrade_of_the_servers_and_a_rollback_of_the_relay,
    a_target_that_is_rolled_back_resumes_no_writer_and_takes_a_new_one,
    either_export_follows_the_other_in_every_mix,
    either_exports_claim_keeps_the_other_release_out,
    either_export_gives_up_memory_that_the_other_release_restarted,
    a_claim_outlasts_its_connection_only_if_all_three_programs_are_new,
];

fn export(rig: &Rig, release: Release) -> (Process, Client) {
    rig.export(release, "socket", "")
}

/// Replaces one server after another under a load, which must notice nothing.
fn outlives(mut rig: Rig, release: Release, signal: Signal, steps: &[(Role, Release)]) {
    let (mut export, client) = export(&rig, release);
    let load = Load::start(client);
    load.advance();
    for &(role, next) in steps {
        rig.replace(role, signal, next);
        load.advance();
    }
    let expected = load.finish();
    end(&mut export, Signal::TERM);
    assert!(rig.folder.read("disk.img") == expected);
}

fn either_export_outlives_kills_in_every_mix(wire: Wire) {
    for (mix, release) in Mix::all().flat_map(|mix| Release::BOTH.map(|it| (mix, it))) {
        let steps = [(Target, mix.target), (Relay, mix.relay)].repeat(2);
        outlives(Rig::new(mix, wire, FILE), release, Signal::KILL, &steps);
    }
}

fn either_export_outlives_an_upgrade_of_the_servers_and_a_rollback_of_the_relay(wire: Wire) {
    for release in Release::BOTH {
        for (first, second) in [(Target, Relay), (Relay, Target)] {
            for signal in [Signal::TERM, Signal::KILL] {
                let steps = [(first, New), (second, New), (Relay, Old)];
                outlives(Rig::new(Mix::only(Old), wire, FILE), release, signal, &steps);
            }
        }
    }
}

/// The old target cannot read today's claim, so it cannot tell who may resume.
fn a_target_that_is_rolled_back_resumes_no_writer_and_takes_a_new_one(wire: Wire) {
    for release in Release::BOTH {
        let mut rig = Rig::new(Mix::only(New), wire, FILE);
        let (export, client) = export(&rig, release);
        client.write(0, b"ours");
        rig.replace(Target, Signal::TERM, Old);
        assert_gives_up(&export, &client);
        let (_successor, client) = rig.export(release, "second", "");
        assert_eq!(client.read(0, 4).unwrap(), b"ours");
        client.write(0, b"more");
    }
}

fn either_export_follows_the_other_in_every_mix(wire: Wire) {
    for mix in Mix::all() {
        let rig = Rig::new(mix, wire, FILE);
        // An old export cannot read today's state file, so it follows only a clean stop.
        let (stop, kill) = (Signal::TERM, Signal::KILL);
        let turns = [(Old, stop), (New, stop), (Old, kill), (New, kill), (New, stop), (Old, stop)];
        for (turn, (release, signal)) in (0..).zip(turns) {
            let (mut export, client) = export(&rig, release);
            assert_eq!(client.read(0, 1), Ok(vec![turn]));
            client.write(0, &[turn + 1]);
            drop(client);
            end(&mut export, signal);
        }
    }
}

fn either_exports_claim_keeps_the_other_release_out(wire: Wire) {
    for (mix, release) in Mix::all().flat_map(|mix| Release::BOTH.map(|it| (mix, it))) {
        let rig = Rig::new(mix, wire, FILE);
        let (_export, client) = export(&rig, release);
        client.write(0, b"ours");
        rig.folder.write("data", "theirs");
        let rivals = ["put data", "nbd --socket rival"];
        for rival in rivals.map(|flags| rig.client(release.other(), "zcstore", flags)) {
            assert_fails(rival, 1, "claim");
        }
        assert_eq!(&rig.contents(release.other())[..6], b"ours\0\0");
        client.write(0, b"more");
    }
}

#[track_caller]
pub fn assert_gives_up(export: &Process, client: &Client) {
    assert_eq!(client.read(0, 4), Err(EIO));
    export.logs("not resuming");
}

fn either_export_gives_up_memory_that_the_other_release_restarted(wire: Wire) {
    for (mix, release) in Mix::all().flat_map(|mix| Release::BOTH.map(|it| (mix, it))) {
        let mut rig = Rig::new(mix, wire, MEMORY);
        let (export, client) = export(&rig, release);
        client.write(0, b"ours");
        rig.replace(Target, Signal::KILL, mix.target.other());
        assert_gives_up(&export, &client);
    }
}

fn a_claim_outlasts_its_connection_only_if_all_three_programs_are_new(wire: Wire) {
    for (mix, release) in Mix::all().flat_map(|mix| Release::BOTH.map(|it| (mix, it))) {
        let mut rig = Rig::new(mix, wire, FILE);
        let (export, client) = export(&rig, release);
        client.write(0, b"ours");
        export.freeze();
        rig.replace(Relay, Signal::KILL, mix.relay);
        rig.folder.write("data", "theirs");
        if (release, mix) == (New, Mix::only(New)) {
            assert_fails(rig.client(Old, "zcstore", "put data"), 1, "claim");
            export.signal(Signal::CONT);
            assert_eq!(client.read(0, 6).unwrap(), b"ours\0\0");
        } else {
            rig.tool(release.other(), "put data");
            export.signal(Signal::CONT);
            assert_gives_up(&export, &client);
            assert_eq!(&rig.folder.read("disk.img")[..6], b"theirs");
        }
    }
}
