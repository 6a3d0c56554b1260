//! `zcstore nbd` of either release, while the servers under it are killed, upgraded and rolled back.

use rustix::process::Signal;
use vhost::VhostBackend;
use zcstore_harness::virtio::{Frontend, Ram};
use zcstore_harness::{Process, Wire};

use crate::nbd_client::{Client, EIO, FIXED_NEWSTYLE, NO_ZEROES, Negotiation};
use crate::nbd_load::Load;
use crate::rig::Release::{New, Old};
use crate::rig::Role::{Relay, Target};
use crate::rig::{FILE, MEMORY, Mix, Release, Rig, Role, assert_fails, end};

crate::on_shm_and_tcp![
    either_export_outlives_kills_in_every_mix,
    an_old_export_outlives_a_rolling_upgrade_and_its_rollback,
    a_new_export_outlives_a_rolling_upgrade_and_its_rollback,
    either_export_follows_the_other_in_every_mix,
    either_exports_claim_keeps_the_other_release_out,
    either_export_gives_up_memory_that_the_other_release_restarted,
    either_export_gives_up_after_a_writer_of_the_other_release,
    the_vhost_export_names_the_server_that_cannot_take_a_guests_memory,
];

fn export(rig: &Rig, release: Release) -> (Process, Client) {
    let export = rig.client(release, "zcstore", "nbd --socket socket");
    export.prints("ready");
    (export, Negotiation::new(&rig.folder.path("socket"), FIXED_NEWSTYLE | NO_ZEROES).go())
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

/// From each release to the other and back, with either server first, stopped or killed.
fn outlives_upgrades(wire: Wire, release: Release) {
    for (from, to) in [(Old, New), (New, Old)] {
        for (first, second) in [(Target, Relay), (Relay, Target)] {
            for signal in [Signal::TERM, Signal::KILL] {
                let steps = [(first, to), (second, to), (first, from), (second, from)];
                outlives(Rig::new(Mix::only(from), wire, FILE), release, signal, &steps);
            }
        }
    }
}

fn an_old_export_outlives_a_rolling_upgrade_and_its_rollback(wire: Wire) {
    outlives_upgrades(wire, Old);
}

fn a_new_export_outlives_a_rolling_upgrade_and_its_rollback(wire: Wire) {
    outlives_upgrades(wire, New);
}

fn either_export_follows_the_other_in_every_mix(wire: Wire) {
    for mix in Mix::all() {
        let rig = Rig::new(mix, wire, FILE);
        // The last new export finds the state file of one that was killed before the old one came.
        let turns = [Signal::TERM, Signal::KILL, Signal::TERM].map(|it| [(Old, it), (New, it)]);
        for (turn, &(release, signal)) in (0..).zip(turns.as_flattened()) {
            let (mut export, client) = export(&rig, release);
            assert_eq!(client.read(0, 1), Ok(vec![turn]));
            client.write(0, &[turn + 1]);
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
fn assert_gives_up(export: &Process, client: &Client) {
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

fn either_export_gives_up_after_a_writer_of_the_other_release(wire: Wire) {
    for (mix, release) in Mix::all().flat_map(|mix| Release::BOTH.map(|it| (mix, it))) {
        let mut rig = Rig::new(mix, wire, FILE);
        let (export, client) = export(&rig, release);
        client.write(0, b"ours");
        export.freeze();
        rig.replace(Relay, Signal::KILL, mix.relay);
        rig.folder.write("data", "theirs");
        rig.tool(release.other(), "put data");
        export.signal(Signal::CONT);
        assert_gives_up(&export, &client);
        assert_eq!(&rig.folder.read("disk.img")[..6], b"theirs");
    }
}

fn the_vhost_export_names_the_server_that_cannot_take_a_guests_memory(wire: Wire) {
    for (mix, old) in
        [(Mix { relay: Old, target: New }, "relay"), (Mix { relay: New, target: Old }, "target")]
    {
        let rig = Rig::new(mix, wire, MEMORY);
        let export = rig.client(New, "zcstore", "vhost --socket socket");
        export.prints("ready");
        let (frontend, ram) =
            (Frontend::connect(&rig.folder.path("socket"), &[]), Ram::new(0, 1 << 20));
        assert!(frontend.socket.set_mem_table(&[ram.description()]).is_err());
        export.logs(&format!("upgrade the {old}"));
    }
}
