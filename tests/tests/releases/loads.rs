//! The three programs, in every mix.

use rustix::process::Signal;
use zcstore_harness::{Process, Wire, wait_for};

use crate::rig::Release::{New, Old};
use crate::rig::{FILE, MEMORY, Mix, Release, Rig, Role, assert_fails, end};

crate::on_shm_and_tcp![
    every_mix_carries_a_validated_load,
    every_mix_serves_on_after_its_initiator_is_killed,
    every_mix_names_the_server_that_was_killed,
    every_mix_says_why_it_refuses,
    a_new_server_tells_an_old_client_without_an_id_to_upgrade,
];

const VALIDATED: &str = "--operation write --pattern random --validate-writes --allow-overwrite";

#[track_caller]
fn validate(rig: &Rig, initiator: Release, wire: Wire, count: u64) {
    validate_with(|flags| rig.client(initiator, "initiator_comch", flags), wire, count);
}

#[track_caller]
fn validate_directly(rig: &Rig, wire: Wire, count: u64) {
    validate_with(|flags| rig.direct_client("initiator_comch", flags), wire, count);
}

#[track_caller]
fn validate_with(start: impl Fn(&str) -> Process, wire: Wire, count: u64) {
    // Small writes are pushed, and large ones pulled.
    for size in ["4k", "128k"] {
        let flags = format!(
            "{VALIDATED} --buffer-size {size} --queue-depth 16 --run-limit-operation-count {count} \
             --output-format json"
        );
        let result = start(&flags).wait().exited(0).json();
        assert!(result["transport"] == wire.name() && result["errors"] == 0, "{result}");
        assert!(result["blocks_checked"].as_u64().unwrap() >= count / 2, "{result}");
    }
}

/// An initiator whose writes are reaching the target, and which goes on until it is ended.
fn endless_load(rig: &Rig, initiator: Release) -> Process {
    let writes = || rig.status()["writes"].as_u64().unwrap();
    let before = writes();
    let load = rig.client(initiator, "initiator_comch", &format!("{VALIDATED} --duration 1h"));
    wait_for("a write", || (writes() > before).then_some(()));
    load
}

fn every_mix_carries_a_validated_load(wire: Wire) {
    for (mix, volume) in Mix::all().flat_map(|mix| [(mix, MEMORY), (mix, FILE)]) {
        let mut rig = Rig::new(mix, wire, volume);
        for &initiator in mix.initiators() {
            validate(&rig, initiator, wire, 1000);
        }
        end(&mut rig.relay, Signal::TERM);
        validate_directly(&rig, wire, 200);
        end(&mut rig.target, Signal::TERM);
    }
}

// With "verbs" in its name, tests/scripts/verbs would run it on a real device, without a release.
#[test]
#[ignore = "needs a release and an RDMA device: tests/scripts/releases"]
fn every_mix_carries_a_validated_load_over_rdma() {
    for mix in Mix::all() {
        let rig = Rig::new(mix, Wire::Verbs, MEMORY);
        validate(&rig, New, Wire::Verbs, 100);
        validate_directly(&rig, Wire::Verbs, 100);
    }
}

fn every_mix_serves_on_after_its_initiator_is_killed(wire: Wire) {
    for mix in Mix::all() {
        let rig = Rig::new(mix, wire, FILE);
        for &initiator in mix.initiators() {
            end(&mut endless_load(&rig, initiator), Signal::KILL);
            validate(&rig, New, wire, 200);
        }
    }
}

fn every_mix_names_the_server_that_was_killed(wire: Wire) {
    for mix in Mix::all() {
        let mut rig = Rig::new(mix, wire, MEMORY);
        for &initiator in mix.initiators() {
            for (role, release, name) in [
                (Role::Target, mix.target, ": the target "),
                (Role::Relay, mix.relay, "the relay "),
            ] {
                let load = endless_load(&rig, initiator);
                rig.replace(role, Signal::KILL, release);
                assert_fails(load, 1, name);
            }
        }
    }
}

fn every_mix_says_why_it_refuses(wire: Wire) {
    for mix in Mix::all() {
        let rig = Rig::new(mix, wire, &format!("{MEMORY} --read-only"));
        for &initiator in mix.initiators() {
            let start = |flags| rig.client(initiator, "initiator_comch", flags);
            assert_fails(start("--volume absent"), 1, "no volume 'absent'");
            assert_fails(start("--operation write --allow-overwrite"), 2, "read-only");
        }
    }
}

fn a_new_server_tells_an_old_client_without_an_id_to_upgrade(wire: Wire) {
    for mix in Mix::all().filter(|&mix| mix != Mix::only(Old)) {
        let rig = Rig::new(mix, wire, MEMORY);
        for (program, flags) in [("initiator_comch", ""), ("zcstore", "status")] {
            assert_fails(rig.client(Old, program, flags), 1, "upgrade the initiator");
        }
    }
}
