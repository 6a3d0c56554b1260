//! `zcstore demo --ceph`, which has a cluster of its own.

use std::process::Command;

use zcstore_harness::binary;

#[test]
#[ignore = "needs Ceph: tests/scripts/ceph"]
fn the_demo_reports_a_failover_and_a_rebuild_and_leaves_nothing_behind() {
    let folder = zcstore_harness::tempdir().unwrap();
    let mut demo = Command::new(binary("zcstore"));
    let output = demo
        .args(["demo", "--ceph", "--output-format=json"])
        .env("TMPDIR", folder.path())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let result: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    for figure in
        ["/failover_pause_seconds", "/rebuild_seconds", "/rebuilding/requests", "/bytes_checked"]
    {
        assert!(result.pointer(figure).unwrap().as_f64().unwrap() > 0.0, "{result}");
    }
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
}
