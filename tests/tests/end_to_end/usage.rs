//! Mistakes on the command line.

use zcstore_harness::{Deployment, Process, Wire, unique_channel};

#[test]
fn a_bad_flag_names_the_value_and_what_is_allowed() {
    let cases = [
        ("target_rdma --capacity 5000", "--capacity 5000 must be a positive multiple of"),
        ("target_rdma --memory 5000", "--memory 5000 must be a positive multiple of"),
        ("target_rdma --memory 1M --capacity 1M", "cannot be used with"),
        ("initiator_comch --validate-writes", "nothing to check"),
        ("initiator_comch --storage-plain-content x", "only by the validity strategies"),
        ("target_rdma --capacity 4x", "such as 4096, 4k"),
        ("target_rdma --block-size 100", "multiple of 64, from 64 to 16777216"),
        ("target_rdma --block-count 0", "--block-count 0 is outside the allowed range of 1 to"),
        ("target_rdma --listen-port 70000", "70000 is not in 0..=65535"),
        ("target_rdma --landing-memory 4G", "less than 4 GiB"),
        ("target_rdma --cpu 99999", "may run on CPUs"),
        ("target_rdma --transport carrier-pigeon", "auto, shm, verbs, tcp, doca"),
        ("comch_to_rdma --storage-server nowhere", "HOST:PORT"),
        ("comch_to_rdma --storage-server ::1:7420", "[an IPv6 one]"),
        ("comch_to_rdma --storage-server localhost:0", "1 to 65535"),
        ("comch_to_rdma --control-timeout 0", "more than zero"),
        ("comch_to_rdma --transport tcp -r 3b:00.0", "--representor means --transport doca"),
        ("comch_to_rdma --transport tcp -d mlx5_0", "would not use the device mlx5_0"),
        ("comch_to_rdma --gid-index 3", "need --device"),
        ("comch_to_rdma --mtu 1500", "256, 512, 1024, 2048 or 4096"),
        ("comch_to_rdma --service-level 16", "16 is not in 0..=15"),
        ("comch_to_rdma --write-mode shove", "auto, pull, push"),
        ("comch_to_rdma -l 55", "10, 20 ... 70"),
        ("initiator_comch --queue-depth 0", "0 is not in 1..=4096"),
        ("initiator_comch --operation erase", "read, write, mixed"),
        ("initiator_comch --run-limit-operation-count 0", "must be at least 1"),
        ("initiator_comch --blocks-per-io 0", "--blocks-per-io must be at least 1"),
        (
            "initiator_comch --execution-strategy read_only_data_validity_test",
            "needs --storage-plain",
        ),
        ("initiator_comch --read-percent 50", "needs --operation mixed"),
        ("initiator_comch --operation mixed --read-percent 101", "101 is not in 0..=100"),
        ("initiator_comch --duration 1 --run-limit-operation-count 1", "cannot be used with"),
        ("initiator_comch --io-timeout 1ms", "1ms is outside the allowed range of 10ms to"),
        (&format!("initiator_comch --command-channel-name {}", "x".repeat(100)), "1 to 99 bytes"),
    ];
    for (command, message) in cases {
        let (program, flags) = command.split_once(' ').unwrap();
        let ended = Process::start(program, flags.split(' ')).wait().exited(2).logged(message);
        assert_eq!(ended.stdout, "");
    }
}

#[test]
fn a_check_refuses_transport_flags_that_contradict_each_other() {
    for program in ["target_rdma", "comch_to_rdma"] {
        let check =
            |flags: &str| Process::start(program, flags.split(' ').chain(["--check"])).wait();
        check("--transport tcp -d mlx5_0").exited(2).logged("would not use the device mlx5_0");
        check("--gid-index 3").exited(2).logged("need --device");
        // It opens no device.
        check("-d no_such_device --gid-index 3").exited(0);
    }
}

#[test]
fn a_load_that_does_not_fit_the_volume_is_refused_and_the_servers_carry_on() {
    let deployment = Deployment::with_flags(Wire::Shm, "--block-count 256 --block-size 1k", "");
    let cases = [
        ("--buffer-size 100", "--buffer-size 100 ", "64 to 262144, in multiples of 64"),
        ("--buffer-size 1M", "--buffer-size 1048576 ", "64 to 262144"),
        ("--offset 10", "--offset 10 ", "0 to 261120, in multiples of 64"),
        ("--offset 256K", "--offset 262144 ", "0 to 261120"),
        ("--offset 128k --size 129k", "--size 132096 ", "1024 to 131072"),
    ];
    for (flags, value, allowed) in cases {
        deployment.initiator(flags).wait().exited(2).logged(value).logged(allowed);
    }
    let result = deployment.benchmark("--run-limit-operation-count 10");
    assert_eq!(result["settings"]["buffer_size"], 1024);
}

#[test]
fn a_missing_relay_is_explained() {
    let channel = unique_channel();
    Deployment::start_initiator(&channel, "--control-timeout 100ms -d mlx5_0")
        .wait()
        .exited(1)
        .logged(&format!(
            "selects the software channel: no relay is listening on channel '{channel}'"
        ));
}

#[test]
fn a_missing_target_is_explained_to_the_initiator() {
    let mut deployment = Deployment::with_flags(Wire::Shm, "--capacity 1M", "--control-timeout 1s");
    deployment.target.signal(rustix::process::Signal::KILL);
    deployment.target.wait();
    deployment.relay.logs("waiting for the target");
    let absent = format!("the target at {} is not answering", deployment.address);
    deployment.initiator("").wait().exited(1).logged(&absent);
}

#[test]
fn a_taken_port_and_an_impossible_volume_are_explained() {
    let (_first, address) = Deployment::start_target("--listen-port 0 --capacity 1M");
    let port = address.rsplit_once(':').unwrap().1;
    Process::start("target_rdma", ["--listen-port", port]).wait().exited(1).logged("--listen-port");
    let huge = ["--listen-port", "0", "--capacity", "900T"];
    Process::start("target_rdma", huge).wait().exited(1).logged("are available");
}

#[test]
fn addresses_may_be_host_names() {
    let (_target, address) =
        Deployment::start_target("--listen-address localhost --listen-port 0 --capacity 1M");
    let by_name = format!("localhost:{}", address.rsplit_once(':').unwrap().1);
    Deployment::start_relay(&by_name, &unique_channel(), "").prints("ready");
}

#[test]
fn every_program_gives_its_version() {
    for program in ["target_rdma", "comch_to_rdma", "initiator_comch", "zcstore"] {
        let version = Process::start(program, ["-v"]).wait().exited(0).stdout;
        assert!(version.starts_with(&format!("{program} {}", env!("CARGO_PKG_VERSION"))));
    }
}

#[test]
#[cfg(not(feature = "doca"))]
fn asking_for_doca_without_it_gives_the_build_command() {
    for (program, flag) in [
        ("comch_to_rdma", "--representor=3b:00.0"),
        ("comch_to_rdma", "--transport=doca"),
        ("target_rdma", "--transport=doca"),
        ("initiator_comch", "--transport=doca"),
    ] {
        let ended = Process::start(program, [flag]).wait().exited(2);
        ended.logged("cargo build --release --workspace --features doca");
    }
}
