//! Target, relay and initiator as different users.

use std::fs;
use std::process::Command;

use zcstore_harness::{Deployment, FREE_PORT, Process, Public, binary, unique_channel};

#[test]
#[ignore = "needs root: tests/scripts/verbs"]
fn as_root_a_channel_admits_its_group_and_an_initiator_checks_its_relay() {
    let public = Public::new();
    let (_target, address) =
        Deployment::start_target(&format!("{FREE_PORT} --capacity 1M --no-auth"));
    for channel in [unique_channel(), format!("{}/channel", public.path().display())] {
        let channel = format!("--command-channel-name {channel}");
        let flags = format!("{channel} --storage-server {address} --channel-group 700");
        let relay = public.start(5001, 1, "comch_to_rdma", &flags);
        relay.prints("ready");
        let run = |user, group, flags: &str| {
            let flags = format!("{channel} --run-limit-operation-count 10 {flags}");
            public.start(user, group, "initiator_comch", &flags).wait()
        };
        run(5001, 1, "").exited(0);
        run(5002, 700, "--relay-user 5001").exited(0);
        run(0, 1, "--relay-user 5001").exited(0);
        run(5002, 700, "").exited(1).logged("give --relay-user 5001");
        let refusal =
            "runs as user 5002, and this channel admits only user 5001, group 700 and root";
        run(5002, 701, "--relay-user 5001").exited(1).logged(refusal);
        relay.logs(refusal);
    }
}

#[test]
#[ignore = "needs root: tests/scripts/verbs"]
fn as_root_the_packaged_relay_is_trusted_without_a_flag() {
    let (public, channel) = (Public::new(), unique_channel());
    let (_target, address) =
        Deployment::start_target(&format!("{FREE_PORT} --capacity 1M --no-auth"));
    let flags = format!("--command-channel-name {channel} --storage-server {address}");
    let relay = public.start(5001, 1, "comch_to_rdma", &flags);
    relay.prints("ready");
    for (service_user, status) in [(5001, 0), (5002, 1)] {
        // The account exists only in the initiator's own mount namespace.
        let accounts = public.path().join("passwd");
        fs::write(&accounts, format!("zcstore:x:{service_user}:1::/:/bin/false\n")).unwrap();
        let script = r#"mount --bind "$1" /etc/passwd && exec "$2" --duration 10ms --command-channel-name "$3""#;
        let mut command = Command::new("unshare");
        command
            .args(["--mount", "sh", "-c", script, "-"])
            .args([accounts, binary("initiator_comch")]);
        Process::spawn(command.arg(&channel)).wait().exited(status);
    }
}

#[test]
#[ignore = "needs root: tests/scripts/verbs"]
fn as_root_servers_without_a_key_trust_only_their_own_user_and_root() {
    let public = Public::new();
    for host in ["127.0.0.1", "127.0.0.2"] {
        for (target_user, flags, relay_user, refused) in [
            (5001, "", 5001, None),
            (0, "--no-auth", 5002, None),
            (0, "", 5002, Some("this end runs as user 5002")),
            (5001, "", 5002, Some("this end runs as user 5002")),
            (
                5001,
                "",
                0,
                Some(
                    "runs as user 5001, and without a key its peer trusts only root and 'zcstore'",
                ),
            ),
            (
                5001,
                "--no-auth",
                5002,
                Some("runs as user 5001, and without a key its peer trusts only user 5002, root"),
            ),
        ] {
            let flags = format!("--listen-address {host} --listen-port 0 --capacity 1M {flags}");
            let target = public.start(target_user, 1, "target_rdma", &flags);
            let (address, channel) = (target.address(), unique_channel());
            let flags = format!("--storage-server {address} --command-channel-name {channel}");
            let mut relay = public.start(relay_user, 1, "comch_to_rdma", &flags);
            match refused {
                None => drop(relay.prints("ready")),
                Some(why) => drop(relay.wait().exited(1).logged(why).logged("--psk-file")),
            }
        }
    }
}

#[test]
fn an_unknown_user_or_group_is_a_usage_error() {
    let refusal = |program, flag| Process::start(program, [flag, "no such"]).wait().exited(2);
    refusal("comch_to_rdma", "--channel-group").logged("there is no group 'no such'");
    refusal("initiator_comch", "--relay-user").logged("there is no user 'no such'");
}
