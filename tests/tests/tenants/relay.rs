//! The relay's `--tenant` and `--tenant-file`.

use std::os::unix::process::CommandExt;
use std::process::Command;

use zcstore_harness::{Process, binary};

use crate::rig::{NEIGHBOURS, Site};

#[test]
fn tenants_that_share_a_way_in_are_warned_of() {
    let site = Site::calibrated(NEIGHBOURS);
    let (_target, address) = site.target("");
    for (tenants, flags, shared) in [
        (["ann", "bob"], "", Some("the relay's own user")),
        (["ann,user=5001", "bob,user=5001,group=700"], "", Some("user 5001")),
        (["ann,user=5001,group=700", "bob,group=700"], "", Some("group 700")),
        (["ann,user=5001", "bob,user=5002"], "--channel-group 700", Some("group 700")),
        (["ann,user=5001", "bob,group=5001"], "", None),
    ] {
        let mut relay = site.relay(&address, &tenants, flags);
        relay.prints("ready");
        relay.signal(rustix::process::Signal::TERM);
        let log = relay.wait().exited(0).stderr;
        let warning = log.split_once(" share ").and_then(|it| it.1.split_once(", so they are not"));
        assert_eq!(warning.map(|it| it.0), shared, "{log}");
    }
}

#[test]
fn a_tenant_file_may_have_comments_and_trailing_commas_and_come_from_windows() {
    let site = Site::calibrated(NEIGHBOURS);
    let (_target, address) = site.target("");
    let [ann, bob] = ["ann", "bob"].map(|tenant| site.channel(tenant));
    let text =
        format!("\u{feff}# Ours\r\n\r\n ann, channel = {ann},\r\nbob,channel={bob} # new\r\n");
    let relay = site.relay(&address, &[], &format!("--tenant-file {}", site.write("list", text)));
    relay.prints(&format!("ready on channel {ann} and 1 more"));
    site.connect("ann", "db").unwrap();
    site.connect("bob", "payroll").unwrap();
}

#[test]
fn a_mistake_in_a_tenant_is_a_usage_error() {
    let site = Site::calibrated(NEIGHBOURS);
    let (_target, address) = site.target("");
    let refusal = |flag, value: &str| {
        Process::start("comch_to_rdma", ["--storage-server", &address, flag, value])
            .wait()
            .exited(2)
    };
    for (tenant, why) in [
        ("ann,colour=red", "'colour' is none of"),
        ("ann,user", "'user' has no value"),
        ("ann,user=1,user=2", "'user' is given twice"),
        ("ann,group=no such", "there is no group 'no such'"),
        ("user=5001", "start with the tenant's name"),
        ("ann user=5001", "start with the tenant's name"),
        (",user=5001", "bytes, not 0"),
    ] {
        refusal("--tenant", tenant).logged(why);
        let file = site.write("list", format!("# Ours\nbob\n{tenant}\n"));
        refusal("--tenant-file", &file).logged("list: line 3: ").logged(why);
    }
    refusal("--tenant-file", &site.write("list", "ann\nann\n")).logged("'ann' is given twice");
    refusal("--tenant-file", &site.write("list", "# Nobody\n")).logged("names no tenant");
}

#[test]
fn a_tenant_named_default_cannot_share_a_relay_with_the_default_tenant() {
    let site = Site::calibrated(&NEIGHBOURS.replace("ann", "default"));
    let (_target, address) = site.target("");
    let unnamed = format!("--command-channel-name {}", site.channel("unnamed"));
    site.relay(&address, &["default"], &unnamed).wait().exited(2).logged("share their metrics");
    site.relay(&address, &["default"], "").prints("ready");
}

#[test]
fn tenants_replace_the_usual_channel_of_doca_3_too() {
    let site = Site::calibrated(NEIGHBOURS);
    let ((_target, address), ann) = (site.target(""), site.channel("ann"));
    let flags = format!("--storage-server {address} --tenant ann,channel={ann}");
    let mut command = Command::new(binary("comch_to_rdma"));
    command.arg0("doca_storage_comch_to_rdma_zero_copy").args(flags.split(' '));
    let ready = Process::spawn(&mut command).prints("ready");
    assert!(ready.starts_with(&format!("ready on channel {ann}, ")), "{ready}");
}
