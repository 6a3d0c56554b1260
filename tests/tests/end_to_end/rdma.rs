//! What is particular to `verbs`, on any device.

use zcstore_harness::{
    BlockingIo, Deployment, FREE_PORT, Process, Programs, Wire, launched_by, unique_channel,
};

/// A program that may lock 2 MiB, even if we are root.
fn with_little_memlock(program: &str, flags: &str) -> Process {
    let mut launcher = vec!["prlimit", "--memlock=2097152"];
    if zcstore_os::UserId::ours() == zcstore_os::UserId::ROOT {
        launcher.extend(["setpriv", "--bounding-set=-ipc_lock"]);
    }
    Process::spawn(&mut launched_by(&launcher, &Programs::Current.command(program, flags)))
}

#[test]
#[ignore = "needs an RDMA device: tests/scripts/verbs"]
fn on_verbs_the_relay_cannot_touch_the_payload_that_passes() {
    let deployment = Deployment::new(Wire::Verbs);
    let mut disk = BlockingIo::new(deployment.connect(), 1 << 20);
    disk.write(0, &[7; 1 << 20]).unwrap();
    assert!(disk.read(0, 1 << 20).unwrap() == [7; 1 << 20]);

    // Its one mapping of the region allows no access, and it has no descriptor left to read from.
    let maps = deployment.relay.proc_file("maps");
    let regions = maps.lines().filter(|line| line.contains("zcstore-region"));
    assert_eq!(regions.map(|line| line.split(' ').nth(1).unwrap()).collect::<Vec<_>>(), ["---s"]);
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", deployment.relay.id())).unwrap();
    let mut files = descriptors.filter_map(|entry| entry.ok()?.path().read_link().ok());
    assert!(files.all(|file| !file.to_string_lossy().contains("zcstore-region")));
    assert!(!deployment.target.proc_file("maps").contains("zcstore-region"));
}

#[test]
#[ignore = "needs an RDMA device: tests/scripts/verbs"]
fn on_verbs_the_volume_is_registered_once() {
    let deployment = Deployment::new(Wire::Verbs);
    let _connections = [(); 3].map(|()| BlockingIo::new(deployment.connect(), 4096));
    let pinned = deployment.target.memory("VmPin:");
    assert!((16 << 20..32 << 20).contains(&pinned), "{pinned} bytes are pinned");
}

#[test]
#[ignore = "needs an RDMA device: tests/scripts/verbs"]
fn on_verbs_a_low_memlock_limit_is_explained() {
    let verbs = Wire::Verbs.flags();
    let explained = |ended: zcstore_harness::Ended| {
        ended.logged("bytes of locked memory").logged("limit is 2097152").logged("LimitMEMLOCK")
    };
    let flags = format!("{verbs} {FREE_PORT} --capacity 16M");
    explained(with_little_memlock("target_rdma", &flags).wait().exited(1)).logged("16777216 bytes");
    let doctor = with_little_memlock("zcstore", "doctor --require verbs").wait().exited(1);
    assert!(doctor.stdout.contains("memlock limit too low: it is 2 MiB"), "{}", doctor.stdout);

    // A relay refuses only the connection that does not fit.
    let ((_target, address), channel) = (Deployment::start_target(&flags), unique_channel());
    let flags = format!("{verbs} --storage-server {address} --command-channel-name {channel}");
    let _relay = with_little_memlock("comch_to_rdma", &flags);
    let run = |size| {
        let flags = format!("--buffer-size {size} --run-limit-operation-count 10");
        Deployment::start_initiator(&channel, &flags).wait()
    };
    explained(run("1M").exited(1)).logged("the relay cannot run ibv_reg_mr(");
    run("4k").exited(0);
}

#[test]
#[ignore = "needs an RDMA device: tests/scripts/verbs"]
fn on_verbs_a_wrong_choice_lists_the_right_ones() {
    let verbs = Wire::Verbs.flags();
    let cases = [
        ("--device no_such_nic".into(), "no device matches 'no_such_nic'; give --device one of: "),
        (format!("{verbs} --ib-port 99"), "has no port 99; give --ib-port a number from 1 to "),
        (format!("{verbs} --gid-index 250"), "which has GID 0 ("),
    ];
    for (flags, message) in cases {
        Process::start("comch_to_rdma", flags.split(' ')).wait().exited(1).logged(message);
    }
}

#[test]
#[ignore = "needs an RDMA device: tests/scripts/verbs"]
fn on_verbs_the_smaller_mtu_is_used() {
    let deployment = Deployment::with_flags(Wire::Verbs, "--capacity 16M --mtu 512", "");
    let load = "--operation write --validate-writes --buffer-size 1M --queue-depth 2";
    deployment.benchmark(&format!("{load} --run-limit-operation-count 2"));
    assert!(deployment.relay.logs("RDMA path: ").ends_with("MTU 512"));
}

#[test]
#[ignore = "needs an RDMA device: tests/scripts/verbs"]
fn on_verbs_a_partition_is_used_or_else_the_others_are_listed() {
    let deployment =
        Deployment::with_flags(Wire::Verbs, "--capacity 1M --pkey 0xFFFF", "--pkey 0x7fff");
    deployment.benchmark("--run-limit-operation-count 10");
    let relay = |pkey| {
        Process::start("comch_to_rdma", format!("{} --pkey {pkey}", Wire::Verbs.flags()).split(' '))
            .wait()
    };
    relay("0x8123").exited(1).logged("no partition 0x8123").logged("0xffff");
    relay("8001").exited(2).logged("such as 0x8001");
}

#[test]
#[ignore = "needs a guest: tests/scripts/verbs"]
fn in_guest_payload_is_on_huge_pages_and_queues_take_turns_at_the_vectors() {
    let deployment = Deployment::with_flags(Wire::Verbs, "--capacity 16M --log-level debug", "");
    let connection = deployment.connect();
    let _held = (
        connection.lend(4, 1 << 20).unwrap(),
        connection.open_queue(1).unwrap(),
        connection.open_queue(1).unwrap(),
    );
    for (server, what) in [(&deployment.target, "a volume"), (&deployment.relay, "a region")] {
        let line = server.logs(&format!("bytes for {what}"));
        assert!(line.ends_with("with relaxed ordering, on 2048 KiB pages"), "{line}");
    }
    assert!(
        deployment
            .target
            .logs("bytes for messages")
            .ends_with("with strict ordering, on 4 KiB pages")
    );
    deployment.target.logs("interrupt vector 0");
    deployment.target.logs("interrupt vector 1");
}
