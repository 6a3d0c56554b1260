//! What an operator alerts on.

use rustix::process::{Resource, Signal};
use zcstore_harness::{Process, wait_for};

use crate::rig::{CONFIG, MIB, Servers};

#[track_caller]
fn shows(server: &Process, series: &str, value: f64) {
    wait_for(&format!("{series} to be {value}"), || {
        server.metric(&format!("zcstore_{series}")).filter(|&it| it == value)
    });
}

#[test]
fn an_outage_shows_at_every_role() {
    let mut servers = Servers::new();
    let export = servers.export("");
    export.prints("ready");
    let downtime = |servers: &Servers| {
        [
            (&*servers.relay, "zcstore_relay_target_down_seconds_total"),
            (&export, "zcstore_export_disconnected_seconds_total"),
        ]
        .map(|(role, name)| role.metric(name).unwrap())
    };
    let assert_up = |servers: &Servers, is_up: f64| {
        shows(&servers.relay, "relay_target_up", is_up);
        shows(&export, "export_connected", is_up);
    };
    assert_up(&servers, 1.0);
    let before = downtime(&servers);
    assert_eq!(downtime(&servers), before);

    servers.target.signal(Signal::KILL);
    assert_up(&servers, 0.0);
    wait_for("the downtime to rise", || {
        downtime(&servers).iter().zip(before).all(|(now, before)| *now > before).then_some(())
    });
    servers.restart_target();
    assert_up(&servers, 1.0);
    assert_eq!(downtime(&servers), downtime(&servers));
    shows(&servers.relay, "relay_reconnects_total", 1.0);
    shows(&export, "export_reconnects_total", 1.0);
    shows(&servers.target, r#"target_reconnects_total{tenant="ann",volume="disk"}"#, 1.0);
}

#[test]
fn refusals_and_failed_reloads_are_counted() {
    let servers = Servers::on(zcstore_harness::Wire::Shm, &format!("{CONFIG}max_queues = 1\n"));
    servers.site.connect("bob", "disk").unwrap_err();
    let bob = servers.connect("bob", "db");
    (0..2).for_each(|_| assert!(bob.connection.open_queue(1).is_err()));
    servers.reload("nonsense").exited(2);
    servers.reload_relay(&["ann,nonsense"]).exited(2);
    for (server, role) in [(&servers.target, "target"), (&servers.relay, "relay")] {
        for (series, value) in [
            (r#"refusals_total{cause="no_such_volume"}"#, 1.0),
            (r#"refusals_total{cause="shortage"}"#, 2.0),
            (r#"refusals_total{cause="denied"}"#, 0.0),
            ("reload_failures_total", 1.0),
            ("last_reload_failed", 1.0),
        ] {
            shows(server, &format!("{role}_{series}"), value);
        }
    }
    servers.reload(CONFIG).exited(0);
    for (series, value) in
        [("reloads_total", 2.0), ("reload_failures_total", 1.0), ("last_reload_failed", 0.0)]
    {
        shows(&servers.target, &format!("target_{series}"), value);
    }
}

#[test]
fn a_volume_error_is_one_that_the_disk_has_caused() {
    let servers = Servers::new();
    let mut io = servers.connect("ann", "disk");
    io.write(0, &[1; 4096]).unwrap();
    servers.target.limit(Resource::Fsize, MIB);
    io.write(MIB, &[1; 4096]).unwrap_err();
    io.write(2 * MIB, &[1; 4096]).unwrap_err();
    shows(&servers.target, r#"target_volume_errors_total{tenant="ann",volume="disk"}"#, 1.0);
    servers
        .reload(&CONFIG.replace("2MiB", "3MiB"))
        .exited(1)
        .logged("line 7: volume 'disk': cannot grow");
}
