//! Many reloads beside a load that none of them concerns.

use rustix::process::Signal;
use zcstore_harness::{Holdings, Wire, is_guest, wait_for};

use crate::rig::{MIB, Servers, assert_works, keygen};
use crate::site::{CALIBRATION, Site};

const STEADY: &str = r#"
[[volume]]
name = "db"
memory = "4MiB"

# The first file starts a thread that watches all of them, and stays.
[[volume]]
name = "idle"
file = "idle.img"
capacity = 4096

[[tenant]]
name = "ann"
volumes = ["db"]
slo = { iops = 2000, p95_latency_us = 500, read_percent = 50 }
"#;

/// Adds a tenant with a key and two volumes, changes all of them, and removes them: four reloads of
/// the target and three of the relay.
fn cycle(servers: &Servers, round: usize) {
    let (guest, site) = (format!("guest{round}"), &servers.site);
    let of_disk = CALIBRATION.replace("db", &format!("file{round}"));
    let config = |capacity, terms| {
        format!(
            "{STEADY}[[volume]]\nname = 'ram{round}'\nmemory = '16MiB'\n\
             [[volume]]\nname = 'file{round}'\nfile = '{guest}.img'\ncapacity = {capacity}\n\
             [[tenant]]\nname = '{guest}'\nvolumes = ['db', 'ram{round}', 'file{round}']\n\
             psk_file = 'guest.key'\n{terms}\n{of_disk}"
        )
    };
    let visit = || {
        ["ram", "file"].map(|kind| {
            let mut io = servers.connect(&guest, &format!("{kind}{round}"));
            assert_works(&mut io);
            io
        })
    };
    let with_guest = ["ann", &format!("{guest},psk-file=guest.key")];
    keygen(site, "guest.key");
    servers.reload(&config(MIB, "weight = 2")).exited(0);
    servers.reload_relay(&with_guest).exited(0);
    let _ended_by_the_new_key = visit();
    servers.reload(&config(2 * MIB, "slo = { iops = 100, p95_latency_us = 100 }")).exited(0);
    keygen(site, "guest.key");
    servers.configure(&config(2 * MIB, "max_iops = 9000"));
    servers.admin("target", "reload --force").exited(0);
    servers.reload_relay(&with_guest).exited(0);
    let _ended_by_force = visit();
    servers.configure(STEADY);
    servers.admin("target", "reload --force").exited(0);
    servers.reload_relay(&["ann"]).exited(0);
    std::fs::remove_file(site.path(&format!("{guest}.img"))).unwrap();
}

fn a_load_with_an_slo_notices_none_of_200_reloads_and_nothing_leaks(wire: Wire) {
    let servers = Servers::start(wire, Site::calibrated(STEADY), &["ann"], ["", ""]);
    let mut witness = servers.connect("ann", "db");
    witness.write(3 * MIB, &[7; 4096]).unwrap();
    let flags = "--allow-overwrite --operation mixed --validate-writes --size 2M --queue-depth 8 --duration 1h --io-timeout 60s";
    let mut load = servers.site.initiator("ann", &format!("{flags} --output-format json"));
    let written = || {
        servers
            .target
            .metric(
                r#"zcstore_target_operations_total{tenant="ann",volume="db",operation="write"}"#,
            )
            .unwrap()
    };
    wait_for("the load", || (written() > 100.0).then_some(()));
    let roles = [&servers.target, &servers.relay];
    // The least of several looks leaves out an admin thread that is only just ending.
    let before = roles.map(|it| (0..50).map(|_| Holdings::under_load(it, wire)).min().unwrap());

    // An emulated guest takes seconds for one cycle.
    let (rounds, written_before) = (if is_guest() { 3 } else { 50 }, written());
    cycle(&servers, 0);
    let memory = roles.map(|it| it.memory("RssAnon:"));
    (1..rounds).for_each(|round| cycle(&servers, round));

    for ((server, holdings), memory) in roles.into_iter().zip(before).zip(memory) {
        holdings.are_regained_by(server);
        wait_for("the memory to be freed", || {
            (server.memory("RssAnon:") < memory + 4 * MIB).then_some(())
        });
    }
    assert_eq!(servers.target.metric("zcstore_target_reloads_total"), Some(4.0 * rounds as f64));
    assert_eq!(
        servers.target.metric(r#"zcstore_target_connections{tenant="guest1",volume="db"}"#),
        None
    );
    assert_eq!(
        servers.connections("target").iter().map(|it| it["id"].clone()).collect::<Vec<_>>(),
        [1, 2]
    );
    assert!(written() > written_before);
    assert_eq!(witness.read(3 * MIB, 4096).unwrap(), [7; 4096]);
    load.signal(Signal::INT);
    assert_eq!(load.wait().json()["errors"], 0);
}

crate::on_fabrics!(a_load_with_an_slo_notices_none_of_200_reloads_and_nothing_leaks);
