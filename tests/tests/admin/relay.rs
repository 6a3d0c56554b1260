//! Reloading the relay.

use zcstore_client::Cause;
use zcstore_harness::{Process, Public, Wire, wait_for};

use crate::rig::{CONFIG, Servers, assert_prints, assert_works, end_of};
use crate::site::Site;

#[test]
fn channels_come_and_go_beside_one_that_stays() {
    let servers = Servers::start(Wire::Shm, Site::calibrated(CONFIG), &["ann"], ["", ""]);
    let (mut bystander, channel) = (servers.connect("ann", "db"), servers.site.channel("bob"));
    for _ in 0..2 {
        assert_prints(
            servers.reload_relay(&["ann", "bob"]),
            &[&format!("channel '{channel}': added, with tenant = 'bob'")],
        );
        let mut bob = servers.connect("bob", "db");
        assert_works(&mut bob);
        let printed = servers.reload_relay(&["ann"]).exited(0).stdout;
        assert!(
            printed.starts_with(&format!("channel '{channel}': removed\nconnection ")),
            "{printed}"
        );
        assert_eq!(end_of(&mut bob).cause(), Cause::Denied);
        servers.site.initiator("bob", "--control-timeout 10ms").wait().exited(1).logged("no relay");
    }
    assert_works(&mut bystander);
}

#[test]
fn a_channel_that_goes_to_another_tenant_takes_no_connection_along() {
    let servers = Servers::new();
    let mut ann = servers.connect("ann", "disk");
    servers.site.write("tenants.list", format!("bob,channel={}", servers.site.channel("ann")));
    servers.admin("relay", "reload --force").exited(0);
    assert!(end_of(&mut ann).to_string().contains("to another tenant"));
    assert_eq!(servers.site.connect("ann", "disk").unwrap_err().cause(), Cause::NoSuchVolume);
}

#[test]
fn a_failure_gives_its_line_and_opens_no_channel_and_nor_does_a_check() {
    let servers = Servers::new();
    let mut bob = servers.connect("bob", "db");
    let rival = servers.site.relay("127.0.0.1:1", &["taken"], "");
    rival.logs("waiting for the target");
    let check = || {
        servers
            .site
            .relay(
                "127.0.0.1:1",
                &[],
                &format!("--check --tenant-file {}", servers.site.path("tenants.list")),
            )
            .wait()
    };
    for (last, complaint) in [
        ("x,usr=1", "line 3: 'usr'"),
        ("x,psk-file=none.key", "line 3: key file"),
        ("ann", "line 3: channel"),
    ] {
        servers.reload_relay(&["ann", "cat", last]).exited(2).logged(complaint);
        check().exited(2).logged(complaint);
    }
    servers
        .reload_relay(&["ann", "cat", "x,representor=3b:00.0"])
        .exited(2)
        .logged("line 3: a representor needs");
    servers
        .reload_relay(&["bob", "cat", "taken"])
        .exited(1)
        .logged("line 3: channel")
        .logged("is taken");
    assert_prints(check(), &["the configuration is valid"]);
    servers.site.initiator("cat", "--control-timeout 10ms").wait().exited(1).logged("no relay");
    assert_works(&mut bob);
    assert_prints(servers.reload_relay(&["ann", "bob"]), &["nothing has changed"]);
}

#[test]
#[ignore = "needs root: tests/scripts/verbs"]
fn as_root_a_user_is_admitted_and_shut_out_again() {
    let (servers, public) = (Servers::new(), Public::new());
    let flags =
        format!("--command-channel-name {} --duration 1h --rate 100", servers.site.channel("bob"));
    let start = || -> Process { public.start(5001, 1, "initiator_comch", &flags) };
    start().wait().exited(1).logged("admits only");
    servers.reload_relay(&["ann", "bob,user=5001"]).exited(0);
    let (mut stranger, mut root) = (start(), servers.connect("bob", "db"));
    wait_for("its queue", || {
        servers.connections("target").into_iter().find(|it| it["user"] == 5001 && it["queues"] == 1)
    });
    servers.reload_relay(&["ann", "bob,user=5002"]).exited(0);
    stranger.wait().exited(1).logged("no longer admits this user");
    assert_works(&mut root);
}
