//! `--metrics-port` and `zcstore status`.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::json;
use zcstore_harness::{BlockingIo, PATIENCE, Process, wait_for};

use crate::rig::{NEIGHBOURS, Site};

fn metrics_address(server: &Process) -> SocketAddr {
    let line = server.logs("metrics at http://");
    line.split('/').nth_back(1).unwrap().parse().unwrap()
}

fn get(server: &Process, path: &str) -> String {
    let mut stream = TcpStream::connect(metrics_address(server)).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes()).unwrap();
    std::io::read_to_string(stream).unwrap()
}

/// Waits, since a server counts a batch after it has answered it.
#[track_caller]
fn shows(server: &Process, line: &str) {
    wait_for(line, || get(server, "/metrics").lines().any(|it| it == line).then_some(()));
}

/// 30 reads of 4 KiB and 20 writes of 8 KiB.
fn counted_run(site: &Site) {
    for flags in ["30", "20 --operation write --allow-overwrite --buffer-size 8k"] {
        let flags = format!("--volume db --run-limit-operation-count {flags}");
        site.initiator("ann", &flags).wait().exited(0);
    }
}

#[test]
fn both_servers_count_exactly_by_tenant_and_volume() {
    let site = Site::calibrated(NEIGHBOURS);
    let [relay, target] = site.serve(&["ann", "bob"], "--metrics-port 0");
    counted_run(&site);
    let mut held = BlockingIo::new(site.connect("bob", "library").unwrap(), 4096);
    held.read(0, 512).unwrap();
    for (server, role) in [(&relay, "relay"), (&target, "target")] {
        for line in [
            r#"operations_total{tenant="ann",volume="db",operation="read"} 30"#,
            r#"operations_total{tenant="ann",volume="db",operation="write"} 20"#,
            r#"bytes_total{tenant="ann",volume="db",operation="read"} 122880"#,
            r#"bytes_total{tenant="ann",volume="db",operation="write"} 163840"#,
            r#"errors_total{tenant="ann",volume="db",operation="write"} 0"#,
            r#"latency_seconds_count{tenant="ann",volume="db",operation="read"} 30"#,
            r#"latency_seconds_bucket{tenant="ann",volume="db",operation="write",le="+Inf"} 20"#,
            r#"queue_depth{tenant="ann",volume="db"} 0"#,
            r#"connections{tenant="ann",volume="db"} 0"#,
            r#"connections{tenant="bob",volume="library"} 1"#,
            r#"bytes_total{tenant="bob",volume="library",operation="read"} 512"#,
        ] {
            shows(server, &format!("zcstore_{role}_{line}"));
        }
    }
}

#[test]
fn names_are_escaped_and_throttling_shows() {
    let site = Site::calibrated(
        r#"
        volume = [{ name = "db", memory = "1MiB" }, { name = 'é\n"}', memory = "1MiB" }]
        tenant = [{ name = 'a"b\', volumes = ['é\n"}'], max_iops = 10 }]
        "#,
    );
    let [relay, target] = site.serve(&[r#"a"b\"#], "--metrics-port 0");
    site.initiator(r#"a"b\"#, "--run-limit-operation-count 5").wait().exited(0);
    let labels = r#"tenant="a\"b\\",volume="é\\n\"}""#;
    shows(&relay, &format!("zcstore_relay_operations_total{{{labels},operation=\"read\"}} 5"));
    shows(&target, &format!("zcstore_target_operations_total{{{labels},operation=\"read\"}} 5"));
    let page = get(&target, "/metrics");
    for name in ["throttled_total", "throttled_seconds_total", "cost_seconds_total"] {
        let series = format!("zcstore_target_{name}{{{labels}}} ");
        let value = page.lines().find_map(|it| it.strip_prefix(&series)).unwrap();
        assert!(value.parse::<f64>().unwrap() > 0.0, "{page}");
    }
}

#[test]
fn metrics_are_on_loopback_and_silent_peers_block_no_scrape() {
    let site = Site::calibrated(NEIGHBOURS);
    for server in &site.serve(&["ann"], "--metrics-port 0") {
        let address = metrics_address(server);
        assert!(address.ip().is_loopback());
        let mut silent: Vec<_> = (0..40).map(|_| TcpStream::connect(address).unwrap()).collect();
        assert!(get(server, "/metrics").starts_with("HTTP/1.1 200 OK"));
        assert!(get(server, "/other").starts_with("HTTP/1.1 404"));
        // The scrapes did not wait for the last of them to be timed out.
        let mut last = silent.pop().unwrap();
        last.set_nonblocking(true).unwrap();
        assert_eq!(last.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    }
}

#[test]
fn status_shows_a_tenants_view_as_a_table_and_as_json() {
    let site = Site::calibrated(NEIGHBOURS);
    let _servers = site.serve(&["ann", "bob"], "");
    counted_run(&site);
    let db = wait_for("the counts", || Some(site.activity("ann")).filter(|it| it["writes"] == 20));
    let fields = ["name", "capacity", "reads", "read_bytes", "written_bytes", "errors"];
    assert_eq!(json!(fields.map(|it| &db[it])), json!(["db", 1 << 20, 30, 122_880, 163_840, 0]));

    let table = site.status("bob", "--interval 1ms").stdout;
    let rows: Vec<Vec<_>> = table.lines().map(|it| it.split_whitespace().collect()).collect();
    assert_eq!(rows[0], ["tenant", "bob,", "transport", "shm"]);
    assert_eq!([rows[1][0], rows[2][0], rows[3][0]], ["VOLUME", "payroll", "library"]);
    assert!(rows.len() == 4 && rows[2].contains(&"read-write") && rows[3].contains(&"read-only"));

    let one = site.status("bob", "--interval 1ms --volume library --output-format json").json();
    assert_eq!((&one["tenant"], one["volumes"].as_array().unwrap().len()), (&json!("bob"), 1));

    let _load = site.initiator("ann", "--volume db --rate 500 --duration 1h");
    let db = wait_for("a rate", || Some(site.activity("ann")).filter(|it| it["read_iops"] != 0.0));
    assert_eq!((&db["connections"], &db["write_iops"]), (&json!(1), &json!(0.0)));
}
