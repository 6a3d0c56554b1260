//! Who is connected, and evicting one of them.

use rustix::process::Signal;
use serde_json::json;
use zcstore_client::{Access, Cause, DiskFile, DiskStatus, Request};
use zcstore_harness::{Route, Wire, wait_for};

use crate::nbd_client::{EIO, Request as NbdRequest};
use crate::rig::{CONFIG, Servers, assert_prints, assert_works, end_of, host_name};

#[test]
fn both_servers_list_what_each_connection_holds_and_the_target_logs_it() {
    let servers = Servers::on(Wire::Tcp, &format!("{CONFIG}max_iops = 1\n"));
    let _reader = servers.open_disk("ann", "disk", Access::ReadOnly).unwrap();
    let bob = servers.site.connect("bob", "db").unwrap();
    let (mut busy, _idle) = (bob.open_queue(64).unwrap(), bob.open_queue(1).unwrap());
    bob.lend(64, 4096)
        .unwrap()
        .into_iter()
        .for_each(|it| busy.submit(Request::read(0, it)).unwrap());
    let (process, user) = (std::process::id(), zcstore_os::UserId::ours().0);
    let host = host_name();
    for role in ["target", "relay"] {
        let listed = wait_for("requests in flight", || {
            busy.poll(&mut Vec::new());
            Some(servers.connections(role)).filter(|it| it[1]["in_flight"].as_u64() > Some(1))
        });
        let fields = [
            "state",
            "tenant",
            "volume",
            "host",
            "process",
            "user",
            "fabric",
            "claim",
            "queues",
            "lent_bytes",
        ];
        assert_eq!(
            json!(fields.map(|it| &listed[1][it])),
            json!(["open", "bob", "db", host, process, user, "tcp", "shared", 2, 64 << 12])
        );
        assert_eq!(
            (&listed[0]["claim"], &listed[0]["in_flight"]),
            (&json!("read-only"), &json!(0))
        );
        assert!(listed[0]["age_seconds"].as_f64() > listed[1]["age_seconds"].as_f64());
        assert_eq!(
            listed[1]["relay"].as_str().is_some_and(|it| it.starts_with("127.")),
            role == "target"
        );
    }
    let table = servers.admin("target", "connections").exited(0).stdout;
    let rows: Vec<Vec<_>> =
        table.lines().map(|it| it.split_whitespace().take(4).collect()).collect();
    assert_eq!(
        rows,
        [
            ["ID", "STATE", "TENANT", "VOLUME"],
            ["1", "open", "ann", "disk"],
            ["2", "open", "bob", "db"]
        ]
    );

    drop((busy, _idle, bob));
    for event in ["opened volume 'db', shared, over tcp", "closed volume 'db'"] {
        assert!(servers.target.logs(event).contains(&format!(
            "connection 2 (tenant 'bob', host {host}, process {process} of user {user}"
        )));
    }
}

fn an_evicted_disk_fails_with_that_cause_and_others_go_on(route: Route) {
    let servers = Servers::on(route, CONFIG);
    for access in [Access::Exclusive, Access::ReadWrite, Access::ReadOnly] {
        let disk = servers.open_disk("ann", "disk", access).unwrap();
        let (mut file, id) = (DiskFile::new(&disk).unwrap(), servers.only_connection());
        let mut bystander = servers.connect("ann", "db");
        assert_prints(
            servers.admin("target", &format!("evict {id}")),
            &[&format!(
                "evicted connection {id}; its client is refused from now on, but keeps no id, so its program can connect again as a new client"
            )],
        );
        assert_eq!(servers.connections("target").len(), 1);
        assert_eq!(file.read_at(&mut [0; 512], 0).unwrap_err().cause(), Cause::Evicted);
        assert!(matches!(disk.status(), DiskStatus::Ended(_)));
        assert_works(&mut bystander);
        drop(bystander);
        wait_for("no connection", || servers.connections("target").is_empty().then_some(()));
    }
    let mut plain = servers.connect("ann", "disk");
    let id = servers.only_connection();
    if !route.is_direct {
        servers.admin("relay", &format!("evict {id}")).exited(2).logged("only a target");
    }
    assert!(
        servers
            .admin("target", &format!("evict {id}"))
            .exited(0)
            .stdout
            .contains("can connect again")
    );
    assert_eq!(end_of(&mut plain).cause(), Cause::Evicted);
    servers.admin("target", &format!("evict {id}")).exited(1).logged("there is no connection");
    assert_eq!(
        servers.target.metric(r#"zcstore_target_evictions_total{tenant="ann",volume="disk"}"#),
        Some(4.0)
    );
}

fn an_evicted_export_stays_out_when_it_is_restarted(route: Route) {
    let servers = Servers::on(route, CONFIG);
    let mut export = servers.export("");
    export.prints("ready");
    let client = servers.nbd_client();
    servers.admin("target", &format!("evict {}", servers.only_connection())).exited(0);
    assert_eq!(client.run(NbdRequest::write(0, &[1; 4096])), Err(EIO));
    export.logs("stop it and remove its state file");
    export.signal(Signal::TERM);
    export.wait().exited(1).logged("evicted");
    for flags in ["", "--take-over", "--read-only"] {
        servers.export(flags).wait().exited(1).logged("evicted");
    }
    std::fs::remove_file(servers.site.path("nbd.state")).unwrap();
    servers.export("").prints("ready");
}

fn an_export_that_never_heard_of_its_eviction_stays_out_after_everything_has_restarted(
    route: Route,
) {
    for flags in ["", "--shared", "--read-only"] {
        let mut servers = Servers::on(route, CONFIG);
        let mut export = servers.export(flags);
        export.prints("ready");
        export.freeze();
        servers.admin("target", &format!("evict {}", servers.only_connection())).exited(0);
        export.signal(Signal::KILL);
        export.wait();
        // The claim now names another writer.
        servers.open_disk("ann", "disk", Access::Exclusive).unwrap().close().unwrap();
        servers.restart_target();
        servers.export(flags).wait().exited(1).logged("has evicted this client");
    }
}

crate::on_routes!(an_evicted_disk_fails_with_that_cause_and_others_go_on);

zcstore_harness::both_ways!(
    Shm,
    Tcp,
    [
        an_evicted_export_stays_out_when_it_is_restarted,
        an_export_that_never_heard_of_its_eviction_stays_out_after_everything_has_restarted,
    ]
);
