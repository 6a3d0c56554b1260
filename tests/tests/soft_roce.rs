//! Broken and unusual machines, made by reconfiguring a throw-away guest.

use zcstore_harness::{Deployment, Process, Wire, binary, in_guest, wait_for};

/// Asserts that after `damage`, in a mount namespace of its own, doctor and relay both say `why`.
#[track_caller]
fn assert_diagnosis(damage: &str, runner: &str, flags: &str, why: &str) {
    let run = |program, flags| {
        let program = binary(program);
        // Through a descriptor, since another user may not be able to reach the checkout.
        let script = format!("exec 3<{program:?}; {damage}; exec {runner} /proc/self/fd/3 {flags}");
        in_guest(&format!("unshare --mount bash -ec '{script}'")).exited(1)
    };
    let report = run("zcstore", format!("doctor --require verbs {flags}")).stdout;
    assert!(report.contains("verbs  unusable") && report.contains(why), "{report}");
    run("comch_to_rdma", format!("--transport verbs {flags}")).logged(why);
}

/// Adds a Soft-RoCE device on an interface that leads nowhere.
fn add_device(name: &str) {
    let interface = format!("ip link add {name}if type dummy; ip link set {name}if mtu 1500");
    in_guest(&format!(
        "modprobe dummy; {interface}; rdma link add {name} type rxe netdev {name}if"
    ))
    .exited(0);
}

#[test]
#[ignore = "needs a guest: tests/scripts/verbs"]
fn the_doctor_lists_a_healthy_device() {
    in_guest("true");
    let report =
        Process::start("zcstore", ["doctor", "--require", "verbs"]).wait().exited(0).stdout;
    for line in ["rxe0 (eth0)", "port 1: ACTIVE, Ethernet, MTU 4096", "RoCE v2    192.0.2.1 eth0"] {
        assert!(report.contains(line), "{report}");
    }
}

#[test]
#[ignore = "needs a guest: tests/scripts/verbs"]
fn a_missing_library_is_told_apart() {
    let damage = "mount --bind /dev/null $(realpath /usr/lib/*/libibverbs.so.1)";
    assert_diagnosis(damage, "", "", "no library: ");
}

#[test]
#[ignore = "needs a guest: tests/scripts/verbs"]
fn a_missing_provider_is_told_apart() {
    let why = "no provider: libibverbs has no driver for rxe0";
    assert_diagnosis("mount -t tmpfs none /etc/libibverbs.d", "", "-d rxe0", why);
}

#[test]
#[ignore = "needs a guest: tests/scripts/verbs"]
fn a_missing_device_is_told_apart() {
    assert_diagnosis("mount -t tmpfs none /sys/class/infiniband", "", "", "no device: ");
    assert_diagnosis("mount -t tmpfs none /dev/infiniband", "", "", "no device node: ");
}

#[test]
#[ignore = "needs a guest: tests/scripts/verbs"]
fn a_missing_permission_is_told_apart() {
    let damage =
        "mount -t tmpfs none /dev/infiniband; install -m 600 /dev/null /dev/infiniband/uverbs0";
    let nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups";
    assert_diagnosis(damage, nobody, "-d rxe0", "sudo chmod a+rw /dev/infiniband/uverbs0");
}

#[test]
#[ignore = "needs a guest: tests/scripts/verbs"]
fn a_port_that_is_down_is_told_apart() {
    add_device("unplugged");
    let why =
        "unplugged port 1 is DOWN; check the cable, and run `sudo ip link set unpluggedif up`";
    assert_diagnosis("true", "", "-d unpluggedif", why);
}

#[test]
#[ignore = "needs a guest: tests/scripts/verbs"]
fn an_ipv6_only_port_with_a_sparse_table_works() {
    add_device("six");
    let each = |verb, hosts, flag| {
        format!("for n in {hosts}; do ip address {verb} 2001:db8:6::$n/64 dev sixif {flag}; done")
    };
    let (add, remove) = (each("add", "1 2 3 4", "nodad"), each("del", "1 2 3", ""));
    in_guest(&format!("ip link set sixif up; {add}")).exited(0);
    let table = || in_guest(&format!("{:?} doctor", binary("zcstore"))).stdout;
    wait_for("the addresses", || table().contains("2001:db8:6::4").then_some(()));
    in_guest(&remove).exited(0);
    wait_for("the gaps", || (table().matches("2001:db8:6::").count() == 1).then_some(()));

    let deployment = Deployment::with_flags(Wire::Verbs, "--capacity 1M -d sixif", "-d six");
    deployment.benchmark("--operation write --validate-writes --run-limit-operation-count 100");
    let path = deployment.relay.logs("RDMA path: ");
    assert!(path.ends_with("(2001:db8:6::4, RoCE v2), MTU 1024"), "{path}");
    Process::start("comch_to_rdma", ["-d", "six", "--mtu", "4096"])
        .wait()
        .exited(1)
        .logged("--mtu 4096 is more than the 1024 of six port 1");
}
