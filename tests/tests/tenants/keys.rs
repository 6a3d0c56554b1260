//! Tenants with keys of their own, each of which takes a link.

use zcstore_harness::{Deployment, Process, Route, private_host, wait_for};

use crate::rig::{BRIEF, Site};

const TENANTS: [&str; 3] = ["ann", "bob", "cat"];

fn keyed_site() -> Site {
    let site = Site::calibrated(
        r#"
        volume = [{ name = "db", memory = "4MiB" }]
        tenant = [
          { name = "ann", volumes = ["db"], psk_file = "ann.key" },
          { name = "bob", volumes = ["db"], psk_file = "bob.key" },
          { name = "cat", volumes = ["db"] },
        ]
        "#,
    );
    for key in ["ann.key", "bob.key", "shared.key", "wrong.key"] {
        Process::start("zcstore", ["keygen", &site.path(key)]).wait().exited(0);
    }
    site
}

fn a_tenant_with_a_key_is_served_only_to_a_relay_that_holds_it(route: Route) {
    let site = keyed_site();
    let shared = format!("--psk-file {}", site.path("shared.key"));
    let [(_keyed, keyed), (_open, open)] = [&shared, ""].map(|flags| site.target(flags));
    let relay = |address: &str, tenant: &str, key: Option<&str>| {
        let key = key.map(|it| format!(",psk-file={}", site.path(it))).unwrap_or_default();
        site.reach(route, address, &[&format!("{tenant}{key}")])
    };
    for (address, tenant, key, refusal) in [
        (&keyed, "ann", Some("ann.key"), None),
        (&keyed, "ann", Some("bob.key"), Some("only with its own key")),
        (&keyed, "ann", Some("shared.key"), Some("only with its own key")),
        (&keyed, "cat", Some("shared.key"), None),
        (&keyed, "cat", Some("ann.key"), Some("with another tenant's key")),
        (&open, "ann", Some("ann.key"), None),
        (&open, "ann", None, Some("only with its own key")),
        (&open, "cat", None, None),
        (&open, "cat", Some("ann.key"), Some("with another tenant's key")),
    ] {
        let _relay = relay(address, tenant, key);
        let ended = site.initiator(tenant, BRIEF).wait();
        ended.exited(refusal.is_some().into()).logged(refusal.unwrap_or("connected"));
    }
    for (key, refusal) in [(Some("wrong.key"), "and the target another"), (None, "has no key")] {
        let mut relay = relay(&keyed, "ann", key);
        let ended =
            if route.is_direct { site.initiator("ann", BRIEF).wait() } else { relay.wait() };
        ended.exited(1).logged(refusal);
    }
}

#[test]
fn several_links_come_back_after_either_server_is_killed() {
    let site = keyed_site();
    let line = |tenant, key| format!("{tenant},channel={}{key}\n", site.channel(tenant));
    let list =
        line("ann", ",psk-file=ann.key") + &line("bob", ",psk-file=bob.key") + &line("cat", "");
    let list = format!("--tenant-file {}", site.write("list", list));
    let load = |limit: &str| {
        [0, 1, 2].map(|index| {
            let flags = format!(
                "--operation write --validate-writes --allow-overwrite --size 1M --offset {index}M"
            );
            site.initiator(TENANTS[index], &format!("{flags} --queue-depth 4 {limit}"))
        })
    };
    let kill_under_load = |server: Process, name: &str| {
        let initiators = load("--duration 1h --rate 1000");
        for tenant in TENANTS {
            wait_for("a write", || (site.activity(tenant)["write_iops"] != 0.0).then_some(()));
        }
        drop(server);
        initiators.into_iter().for_each(|mut it| drop(it.wait().exited(1).logged(name)));
    };
    let all_are_served = || load(BRIEF).into_iter().for_each(|mut it| drop(it.wait().exited(0)));

    let host = private_host();
    let start_target = |port: &str| {
        let place = format!("--listen-address {host} --listen-port {port}");
        Deployment::start_target(&format!("{place} {}", site.config_flag()))
    };
    let (target, address) = start_target("0");
    let relay = site.relay(&address, &[], &list);
    kill_under_load(target, "the target ");
    let _target = start_target(address.rsplit(':').next().unwrap());
    all_are_served();

    kill_under_load(relay, "the relay ");
    let _relay = site.relay(&address, &[], &list);
    all_are_served();
}

zcstore_harness::both_ways!(
    Shm,
    Tcp,
    [a_tenant_with_a_key_is_served_only_to_a_relay_that_holds_it,]
);
