//! Where the programs listen, given what people write.

use std::process::Command;

use zcstore_harness::{Process, binary};

use crate::rig::Site;

#[test]
fn an_address_is_not_taken_for_a_sockets_path() {
    let site = Site::new("");
    for (socket, why) in [
        ("127.0.0.1:10809", "does not listen on the network"),
        ("10809", "write ./10809"),
        ("nbd://localhost:10809", "and not a URI"),
        (&"a".repeat(108), "at most 107 bytes"),
    ] {
        let mut command = Command::new(binary("zcstore"));
        command.args(["nbd", "--socket", socket, "--command-channel-name", &site.channel("")]);
        Process::spawn(command.current_dir(site.path(""))).wait().exited(1).logged(why);
    }
    assert_eq!(site.files(), ["tenants.toml"]);
}

#[test]
#[ignore = "needs namespaces: .ci/run"]
fn a_host_name_is_listened_on_and_dialled_at_each_of_its_addresses() {
    let site = Site::new("");
    // This machine lacks the first address of `storage`, and nothing listens at that of `target`.
    site.write(
        "hosts",
        "2001:db8::1 storage\n::1 storage\n127.0.0.1 storage\n127.0.0.2 target\n127.0.0.1 target\n",
    );
    let script = r#"ip link set lo up; mount --bind hosts /etc/hosts
        "$0" --capacity 1M --listen-address storage --metrics-address storage --metrics-port 9420 &
        for host in 127.0.0.1 '[::1]' target; do
          "$1" --target "$host:7420" --command-channel-name "$host" >/dev/null &
          "$2" get - --allow-scratch --command-channel-name "$host" | wc -c
          curl --silent --noproxy '*' "$host:9420/metrics" | grep -m 1 -o '^# HELP'
        done"#;
    let mut command = Command::new("unshare");
    command.args([
        "--map-root-user",
        "--mount",
        "--net",
        "--pid",
        "--kill-child",
        "sh",
        "-ec",
        script,
    ]);
    command.args(["target_rdma", "comch_to_rdma", "zcstore"].map(binary));
    let ended = Process::spawn(command.current_dir(site.path(""))).wait().exited(0);
    assert_eq!(ended.stdout.matches("1048576\n# HELP\n").count(), 3, "{ended:?}");
}
