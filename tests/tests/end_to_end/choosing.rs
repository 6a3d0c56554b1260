//! Which transport is used, and what is said when none can be.

use zcstore_harness::{Deployment, Process, Wire, unique_channel};

const TARGET: &str = "--listen-port 0 --capacity 1M";

#[test]
fn auto_takes_the_best_that_the_target_offers() {
    for (offer, expected) in [("auto", "shm"), ("tcp", "tcp")] {
        let (_target, address) = Deployment::start_target(&format!("{TARGET} --transport {offer}"));
        let relay = Deployment::start_relay(&address, &unique_channel(), "");
        assert!(relay.prints("ready").ends_with(&format!("transport {expected}")));
    }
}

#[test]
fn a_mismatch_names_what_each_end_offers() {
    let (_target, address) = Deployment::start_target(&format!("{TARGET} --transport shm"));
    let mut relay = Deployment::start_relay(&address, &unique_channel(), "--transport tcp");
    relay.wait().exited(1).logged("offers shm and this end offers tcp");
}

#[test]
fn a_named_transport_is_never_replaced() {
    let deployment = Deployment::new(Wire::Shm);
    deployment.initiator("--transport tcp").wait().exited(1).logged("the relay uses shm");
}

#[test]
fn a_named_device_is_never_replaced() {
    for program in ["target_rdma", "comch_to_rdma"] {
        Process::start(program, ["-d", "no_such_nic"])
            .wait()
            .exited(1)
            .logged("cannot use verbs: no ");
    }
}

#[test]
fn the_doctor_fails_only_for_a_transport_that_is_required() {
    let doctor = |flags: &str| Process::start("zcstore", flags.split(' ')).wait();
    let report = doctor("doctor -d no_such_nic --require shm --require tcp").exited(0).stdout;
    assert!(report.contains("  shm    ok\n  verbs  unusable\n         no "), "{report}");
    doctor("doctor -d no_such_nic --require verbs").exited(1).logged("unusable: verbs");
}

#[test]
fn no_program_needs_libibverbs_to_start() {
    for program in ["target_rdma", "comch_to_rdma", "initiator_comch", "zcstore"] {
        let mut command = std::process::Command::new(zcstore_harness::binary(program));
        let libraries = Process::spawn(command.env("LD_TRACE_LOADED_OBJECTS", "1")).wait().stdout;
        assert!(libraries.contains("libc.so") && !libraries.contains("verbs"), "{libraries}");
    }
}
