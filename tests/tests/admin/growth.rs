//! Volumes grow under their users, and never shrink.

use std::fs::File;

use zcstore_client::{Access, DiskFile};
use zcstore_harness::{Deployment, Route, Wire, wait_for};

use crate::rig::{CONFIG, MIB, Servers, admin, assert_prints};
use crate::site::Site;

fn resize(site: &Site, bytes: u64) {
    File::options().write(true).open(site.path("disk.img")).unwrap().set_len(bytes).unwrap();
}

fn every_disk_learns_of_growth_without_reconnecting(route: Route) {
    let mut servers = Servers::on(route, CONFIG);
    let (disk, export) = (
        servers.open_disk("ann", "disk", Access::Exclusive).unwrap(),
        servers.export("--read-only"),
    );
    let mut file = DiskFile::new(&disk).unwrap();
    export.prints("ready");
    let mut reaches = |servers: &Servers, bytes: u64| {
        wait_for("the notice", || (disk.geometry().capacity == bytes).then_some(()));
        file.write_at(b"last", bytes - 4).unwrap();
        assert_eq!(
            wait_for("a larger export", || servers.nbd_client().read(bytes as usize - 4, 4).ok()),
            b"last"
        );
    };
    assert_prints(
        servers.reload(&CONFIG.replace("2MiB", "3MiB")),
        &["volume 'disk': changed size from 2 MiB to 3 MiB"],
    );
    assert_eq!(servers.file_bytes("disk.img"), 3 * MIB);
    reaches(&servers, 3 * MIB);

    // Only whole blocks are served.
    resize(&servers.site, 5 * MIB + 512);
    assert_prints(
        servers.admin("target", "reload"),
        &["volume 'disk': changed size from 3 MiB to 5 MiB"],
    );
    reaches(&servers, 5 * MIB);
    assert_eq!(
        (disk.outages().reconnects, export.metric("zcstore_export_reconnects_total")),
        (0, Some(0.0))
    );

    resize(&servers.site, 6 * MIB);
    servers.restart_target();
    servers.target.logs("larger than its capacity of 3 MiB, and is served whole");
    reaches(&servers, 6 * MIB);
}

#[test]
fn nothing_shrinks_a_volume_and_a_start_grows_none() {
    let mut servers = Servers::new();
    assert_prints(servers.reload(&CONFIG.replace("2MiB", "1MiB")), &["nothing has changed"]);
    servers
        .reload(&CONFIG.replace("2MiB", "2049KiB"))
        .exited(2)
        .logged("line 8, key `capacity`")
        .logged("block size, 4096");
    servers.configure(&CONFIG.replace("2MiB", "3MiB"));
    servers.restart_target();
    assert!(servers.target.logs("volume 'disk' is unavailable").contains("never resized"));
    servers.site.run_target("--check").exited(2).logged("never resized");
    servers.admin("target", "reload").exited(0);
    assert_eq!(servers.file_bytes("disk.img"), 2 * MIB);

    servers.reload(CONFIG).exited(0);
    resize(&servers.site, MIB);
    assert!(servers.reload(CONFIG).exited(0).stdout.contains("has been shrunk"));
    assert_eq!(servers.file_bytes("disk.img"), MIB);
}

#[test]
fn a_target_without_a_configuration_notices_growth_and_keeps_its_memory() {
    let site = Site::new("");
    let [content, file, socket] =
        [site.write("content", [7; 4096]), site.write("disk.img", [0; 4096]), site.path("admin")];
    let start = |flags: String| {
        Deployment::with_flags(Wire::Shm, &format!("{flags} --admin-socket {socket}"), "")
    };
    let servers = start(format!("--binary-content {content} --capacity 4096"));
    std::fs::remove_file(content).unwrap();
    assert_prints(admin(&socket, "reload"), &["nothing has changed"]);
    assert_eq!(
        zcstore_harness::BlockingIo::new(servers.connect(), 4096).read(0, 4096).unwrap(),
        [7; 4096]
    );
    drop(servers);

    let servers = start(format!("--backing-file {file}"));
    resize(&site, 8192);
    assert_prints(
        admin(&socket, "reload"),
        &["volume 'default': changed size from 4 KiB to 8 KiB"],
    );
    assert_eq!(servers.connect().geometry().capacity, 8192);
}

crate::on_routes!(every_disk_learns_of_growth_without_reconnecting);
