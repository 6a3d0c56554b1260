//! The target on another machine. `tests/scripts/verbs` starts four there: one with `--no-auth` on
//! port 7420, one without on 7421, one with the key in `ZCSTORE_TEST_KEY` on 7422, and one with
//! `--no-auth --control-timeout 10m` on 7423.

use std::process::Command;
use std::time::Duration;

use zcstore_client::{Connection, Error, Peer};
use zcstore_harness::{
    BlockingIo, Deployment, Ended, Process, in_guest, model, unique_channel, wait_for,
};

const BY_IPV4: &str = "192.0.2.2:7420";
const BY_IPV6: &str = "[2001:db8::2]:7420";

struct Relay {
    process: Process,
    channel: String,
}

impl Relay {
    fn start(address: &str, flags: &str) -> Self {
        // These addresses are our own only inside the guests.
        in_guest("true");
        let channel = unique_channel();
        Self { process: Deployment::start_relay(address, &channel, flags), channel }
    }

    fn write(&self, size: &str, depth: u32, count: u32) -> Ended {
        self.process.prints("ready");
        let load = format!(
            "--operation write --validate-writes --pattern random --size 16M --output-format json \
             --buffer-size {size} --queue-depth {depth} --run-limit-operation-count {count}"
        );
        Deployment::start_initiator(&self.channel, &load).wait()
    }

    fn transfers_up_to_a_mebibyte(&self, transport: &str) {
        for (size, depth, count) in
            [("64", 128, 500), ("4k", 32, 500), ("132k", 8, 24), ("1M", 4, 8)]
        {
            assert_eq!(self.write(size, depth, count).exited(0).json()["transport"], transport);
        }
    }
}

#[test]
#[ignore = "needs two guests: tests/scripts/verbs"]
fn transfers_by_rdma() {
    let relay = Relay::start(BY_IPV4, "-d eth0");
    relay.transfers_up_to_a_mebibyte("verbs");
    let connection = Connection::open(&Deployment::options(&relay.channel)).unwrap();
    model::run(&connection, 16 << 20..18 << 20, 3, 300);

    let (path, mtu) =
        (relay.process.logs("RDMA path: "), std::env::var("ZCSTORE_TEST_MTU").unwrap());
    assert!(path.ends_with(&format!("(192.0.2.2, RoCE v2), MTU {mtu}")), "{path}");
}

#[test]
#[ignore = "needs two guests: tests/scripts/verbs"]
fn transfers_by_tcp_are_what_auto_chooses() {
    Relay::start(BY_IPV4, "").transfers_up_to_a_mebibyte("tcp");
}

#[test]
#[ignore = "needs two guests: tests/scripts/verbs"]
fn ipv6_carries_both_fabrics() {
    Relay::start(BY_IPV6, "").write("4k", 8, 100).exited(0);
    let relay = Relay::start(BY_IPV6, "-d rxe0");
    relay.write("4k", 8, 100).exited(0);
    assert!(relay.process.logs("RDMA path: ").contains("(2001:db8::2, RoCE v2)"));
}

#[test]
#[ignore = "needs two guests: tests/scripts/verbs"]
fn another_machine_is_refused_without_no_auth() {
    Relay::start("192.0.2.2:7421", "").process.wait().exited(1).logged("started with --no-auth");
}

#[test]
#[ignore = "needs two guests: tests/scripts/verbs"]
fn another_machine_is_served_with_the_key_and_refused_without() {
    let (address, key) = ("192.0.2.2:7422", std::env::var("ZCSTORE_TEST_KEY").unwrap());
    for transport in ["verbs", "tcp"] {
        let flags = format!("--transport {transport}");
        Relay::start(address, &flags).process.wait().exited(1).logged("--psk-file");
        let relay = Relay::start(address, &format!("{flags} --psk-file {key}"));
        assert_eq!(relay.write("4k", 8, 100).exited(0).json()["transport"], transport);
    }
}

#[test]
#[ignore = "needs two guests: tests/scripts/verbs"]
fn shm_is_refused_between_machines() {
    Relay::start(BY_IPV4, "--transport shm").process.wait().exited(1).logged("on one machine");
}

#[test]
#[ignore = "needs two guests: tests/scripts/verbs"]
fn the_traffic_class_is_on_the_wire() {
    let relay = Relay::start(BY_IPV4, "-d rxe0 --traffic-class 104 --service-level 3");
    let filter = "src 192.0.2.1 and udp dst port 4791";
    let capture = ["-Z", "root", "-i", "eth0", "--immediate-mode", "-nvc", "1", filter];
    let mut tcpdump = Process::spawn(Command::new("tcpdump").args(capture));
    tcpdump.logs("listening on");
    relay.write("4k", 1, 10).exited(0);
    let packet = tcpdump.wait().exited(0).stdout;
    assert!(packet.contains("tos 0x68"), "{packet}");
}

/// With control on IPv6 and RDMA on IPv4, the one can be broken alone. Once it is repaired, the
/// same relay must work.
fn with_ipv4_broken(gid_index: u8, damage: &str, repair: &str) -> Ended {
    in_guest(damage).exited(0);
    let relay = Relay::start(BY_IPV6, &format!("-d rxe0 --gid-index {gid_index}"));
    let ended = relay.write("4k", 1, 10);
    in_guest(repair).exited(0);
    relay.write("4k", 1, 10).exited(0);
    ended.exited(1)
}

#[test]
#[ignore = "needs two guests: tests/scripts/verbs"]
fn a_gid_that_the_peer_cannot_reach_is_named() {
    let arp_ignore = "/proc/sys/net/ipv4/conf/eth0/arp_ignore";
    let hidden_address = format!(
        "echo 8 >{arp_ignore}; ip address add 192.0.2.9/24 dev eth0
         until grep -q c000:0209 /sys/class/infiniband/rxe0/ports/1/gids/3; do sleep 0.1; done"
    );
    with_ipv4_broken(3, &hidden_address, &format!("echo 0 >{arp_ignore}"))
        .logged("the target cannot run ibv_modify_qp(rxe0 port 1, to RTR)")
        .logged("GID 1 (192.0.2.2, RoCE v2) to GID 3 (192.0.2.9, RoCE v2)");
}

#[test]
#[ignore = "needs two guests: tests/scripts/verbs"]
fn a_path_that_drops_packets_fails_its_probe() {
    let misdirect = "ip neighbour replace 192.0.2.2 lladdr 02:00:00:00:00:99 dev eth0";
    with_ipv4_broken(1, misdirect, "ip neighbour del 192.0.2.2 dev eth0")
        .logged("rxe0 port 1 GID 1 (192.0.2.1, RoCE v2) to GID 1 (192.0.2.2, RoCE v2)")
        .logged("SEND failed with \"transport retry counter exceeded\"")
        .logged("UDP port 4791");
}

#[test]
#[ignore = "needs two guests: tests/scripts/verbs"]
fn a_path_that_drops_only_full_packets_fails_its_probe() {
    let narrow = "ip route add 192.0.2.2 dev eth0 mtu lock 1500";
    with_ipv4_broken(1, narrow, "ip route del 192.0.2.2").logged("MTU 4096").logged("--mtu");
}

/// While it lives, every packet between the guests is lost, and neither is told.
struct Cut;

impl Cut {
    fn new() -> Self {
        in_guest(
            "tc qdisc add dev eth0 ingress
             tc filter add dev eth0 ingress protocol ip matchall action drop
             ip neighbour replace 192.0.2.2 lladdr 02:00:00:00:00:99 dev eth0",
        )
        .exited(0);
        Self
    }
}

impl Drop for Cut {
    fn drop(&mut self) {
        in_guest("ip neighbour del 192.0.2.2 dev eth0; tc qdisc del dev eth0 ingress");
    }
}

/// Cuts the link under a load on each relay, and repairs it once their requests have failed and
/// `wait` has returned for each.
#[expect(clippy::unwrap_used, reason = "this is the body of a test")]
fn cut_and_repair(relays: &[Relay], wait: impl Fn(&Relay)) {
    let connect = |relay: &Relay, io_timeout| {
        let mut options = Deployment::options(&relay.channel);
        options.io_timeout = Duration::from_secs(io_timeout);
        BlockingIo::new(Connection::open(&options).unwrap(), 4096)
    };
    let with_offsets = || relays.iter().zip((0..).step_by(1 << 20));
    let load = |(relay, offset): (&Relay, u64)| {
        let mut disk = connect(relay, 4);
        disk.write(offset, &[0; 4096]).unwrap();
        let endless = "--operation write --size 64k --queue-depth 8 --duration 1h --io-timeout 4s";
        let flags = format!("{endless} --offset {offset}");
        let initiator = Deployment::start_initiator(&relay.channel, &flags);
        wait_for("the load", || (disk.read(offset, 4096).unwrap() != [0; 4096]).then_some(()));
        (initiator, disk, offset)
    };
    let loads: Vec<_> = with_offsets().map(load).collect();

    let cut = Cut::new();
    for (mut initiator, mut disk, offset) in loads {
        let lost = disk.write(offset, &[1; 4096]);
        assert!(matches!(lost, Err(Error::OutcomeUnknown { peer: Peer::Target, .. })), "{lost:?}");
        initiator.wait().exited(1).logged(": the target ");
    }
    relays.iter().for_each(wait);
    drop(cut);

    for (relay, offset) in with_offsets() {
        let mut disk = connect(relay, 60);
        disk.write(offset, &[2; 4096]).unwrap();
        let reads = "--queue-depth 64 --run-limit-operation-count 128";
        Deployment::start_initiator(&relay.channel, reads).wait().exited(0);
        assert!(disk.read(offset, 4096).unwrap() == [2; 4096], "an old write landed late");
    }
}

fn relays_on_both_fabrics(address: &str, flags: &str) -> [Relay; 2] {
    let relays =
        ["verbs", "tcp"].map(|name| Relay::start(address, &format!("--transport {name} {flags}")));
    relays.iter().for_each(|relay| _ = relay.process.prints("ready"));
    relays
}

#[test]
#[ignore = "needs two guests: tests/scripts/verbs"]
fn relays_outlive_a_cut_that_spares_their_control_links() {
    // With the default timeout, a link's fate would hang on when TCP next retransmits its probe.
    let relays = relays_on_both_fabrics("192.0.2.2:7423", "--control-timeout 10m");
    cut_and_repair(&relays, |_| {});
    for relay in &relays {
        let log = relay.process.log();
        assert_eq!(log.matches("linked to the target").count(), 1, "{log}");
    }
}

#[test]
#[ignore = "needs two guests: tests/scripts/verbs"]
fn relays_outlive_a_cut_that_ends_their_control_links() {
    cut_and_repair(&relays_on_both_fabrics(BY_IPV4, ""), |relay| {
        wait_for("the relay to lose its link", || {
            let log = relay.process.log();
            (log.rfind("waiting for the target") > log.rfind("linked to the target")).then_some(())
        });
    });
}
