//! The relay's `--tenant`, `--tenant-file` and `--target-file`.

use std::os::unix::process::CommandExt;
use std::process::Command;

use zcstore_client::Connection;
use zcstore_harness::{Deployment, Ended, Process, binary};

use crate::rig::{NEIGHBOURS, Site};

fn check_list(site: &Site, flag: &str, text: &str, flags: &str) -> Ended {
    let flags = format!("--check {flag} {} {flags}", site.write("list", text));
    Process::start("comch_to_rdma", flags.split_whitespace()).wait()
}

#[test]
fn tenants_that_share_a_way_in_are_refused_unless_that_is_allowed() {
    let site = Site::new("");
    for (tenants, flags, shared) in [
        (["ann,user=5001", "bob,user=5001,group=700"], "", Some("user 5001")),
        (["ann,user=5001,group=700", "bob,group=700"], "", Some("group 700")),
        (["ann,user=5001", "bob,user=5002"], "--channel-group 700", Some("group 700")),
        (
            ["ann,representor=3b:00.0", "bob,representor=0000:3B:00.0"],
            "",
            Some("representor 3b:00.0"),
        ),
        (["ann,user=5001", "bob,user=5001"], "--allow-shared-tenants", None),
        (["ann,user=5001", "bob,group=5001"], "", None),
        // Root and the relay's own user can open every channel anyway.
        (["ann", "bob"], "", None),
        (["ann,user=root", "bob,user=0"], "", None),
        (["ann,user=5001", "ann,user=5001,group=700"], "", None),
    ] {
        let line = |index: usize| format!("{},channel=c{index}\n", tenants[index]);
        let ended = check_list(&site, "--tenant-file", &(line(0) + &line(1)), flags);
        match shared {
            Some(who) => {
                ended.exited(2).logged(&format!("2: tenants 'ann' and 'bob' share {who},"))
            }
            None => ended.exited(0),
        };
    }
}

#[test]
fn a_list_file_may_have_flags_and_quotes() {
    let site = Site::new("");
    let names = ["a", "b", "c", "d", "e", "f and g"].map(|name| site.channel(name));
    let tenants =
        names.iter().map(|name| format!("[[tenant]]\nname = '{name}'\nvolumes = ['v']\n"));
    let volume = "[[volume]]\nname = 'v'\nmemory = '1Mi'\n".to_owned();
    site.write("tenants.toml", volume + &String::from_iter(tenants));
    let (_target, address) = site.target("--no-scheduler");
    let [a, b, c, d, e, f] = &names;
    let tenants = format!(
        "--tenant {a} \\\n--tenant={b}\n\"{c}\"\n--tenant '{d},channel={d}'\n'{e}',channel=\"{e}\"\n'{f}'"
    );
    let (tenants, targets) =
        (site.write("tenants", tenants), site.write("targets", format!("--target \"{address}\"")));
    let _relay =
        Process::start("comch_to_rdma", ["--target-file", &targets, "--tenant-file", &tenants]);
    for name in &names {
        Connection::open(&Deployment::options(name)).unwrap();
    }
}

#[test]
fn a_stray_line_does_not_become_a_tenant() {
    let site = Site::new("");
    for line in [
        "; production tenants",
        ";bob,user=5001",
        "//bob",
        "bob,channel=b ; the new one",
        "[tenants]",
        "tenants:",
        "- batch",
        "---",
        "=====",
        "ann bob",
        "REM bob",
        "bob#new",
        "\u{feff}bob",
    ] {
        let ended = check_list(&site, "--tenant-file", &format!("ann\n{line}\n"), "");
        ended.exited(2).logged("list: line 2: ");
    }
}

#[test]
fn a_mistake_in_a_target_is_given_its_real_cause() {
    let site = Site::new("");
    for (line, why) in [
        ("127.0.0.1:30011,", "no ',' in it"),
        ("127.0.0.1: 30011", "no ' ' in it"),
        ("a:1;b:2", "its own flag or line"),
        ("tcp://storage:7420", "not a URL"),
        ("storage", "there is no port"),
        ("[::1]", "there is no port"),
        ("storage:http", "not a number"),
        ("storage:74200", "outside the allowed range"),
        ("127.0.0.010:7420", "'127.0.0.010' is not"),
        ("127.0.0.256:7420", "'127.0.0.256' is not"),
        ("[storage]:7420", "'[storage]' is not"),
    ] {
        check_list(&site, "--target-file", line, "").exited(2).logged("list: line 1: ").logged(why);
    }
    let good = "storage-1.example.:1\n192.0.2.1:65535\n[::1]:7420\n[fe80::1%eth0]:7420";
    check_list(&site, "--target-file", good, "").exited(0);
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
