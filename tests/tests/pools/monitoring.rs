//! What an operator alerts on.

use std::fs;

use zcstore_client::Access;
use zcstore_harness::virtio::{Frontend, Queue, Ram};
use zcstore_harness::{RelayRole, Wire, unique_channel, wait_for};

use crate::rig::Folder;
use crate::site::{MIB, Site, write};

const RULES: &str = include_str!("../../../packaging/prometheus/zcstore.rules.yml");

#[test]
fn a_vm_sees_a_resize_and_every_metric_of_the_alert_rules_exists() {
    let site = Folder::new(Wire::Tcp.direct());
    site.create("vms/a", &[1; 512]);
    let relay = RelayRole::start(
        Wire::Tcp.relayed(),
        &[&site.address],
        &unique_channel(),
        "--metrics-port 0",
    )
    .ready();
    let export = site
        .start(&format!("vhost --volume vms/a --metrics-port 0 --socket {}", site.path("vhost")));
    export.prints("ready");
    let has_guest = |value| {
        wait_for("the gauge", || {
            export.metric("zcstore_export_guest_connected").filter(|&found| found == value)
        })
    };
    has_guest(0.0);

    let ram = Ram::new(0, 2 * Queue::BYTES);
    let (mut frontend, mut queue) =
        (Frontend::connect(site.path("vhost").as_ref(), &[]), Queue::new(&ram, 0, 128));
    frontend.set_memory(&[&ram]);
    frontend.start(0, &mut queue);
    has_guest(1.0);
    site.run("volume resize vms/a --size 2M").exited(0);
    while frontend.config(0, 8) != 2 * MIB as u64 / 512 {
        frontend.await_announcement();
    }

    let free = wait_for("the survey", || {
        site.target().metric("zcstore_target_pool_free_bytes{pool=\"vms\"}")
    });
    assert!(
        free > 0.0
            && Some(free) <= site.target().metric("zcstore_target_pool_total_bytes{pool=\"vms\"}")
    );
    wait_for("the volume", || site.target().metric("zcstore_target_volume_up{volume=\"vms/a\"}"));
    let pages = [site.target().metrics(), relay.metrics(), export.metrics()].concat();
    let words = RULES.split(|sign: char| !sign.is_ascii_alphanumeric() && sign != '_');
    for metric in words.filter(|word| word.starts_with("zcstore_")) {
        assert!(
            pages.lines().any(|line| line.split(['{', ' ']).next() == Some(metric)),
            "{metric}"
        );
    }
    drop(frontend);
    has_guest(0.0);
}

#[test]
fn a_lost_file_and_a_lost_folder_show_as_down() {
    let site = Folder::new(Wire::Tcp.direct());
    site.create("vms/a", &[1; 512]);
    let disk = site.open("vms/a", Access::Exclusive).unwrap();
    write(&disk, 0, &[2; 512]).unwrap();
    let becomes = |series: &str, value| {
        wait_for(series, || (site.target().metric(series) == value).then_some(()))
    };
    let (volume, pool) =
        ("zcstore_target_volume_up{volume=\"vms/a\"}", "zcstore_target_pool_up{pool=\"vms\"}");
    becomes(volume, Some(1.0));
    becomes(pool, Some(1.0));

    fs::remove_dir_all(&site.pool).unwrap();
    becomes(volume, Some(0.0));
    becomes(pool, Some(0.0));
    // The target has the only copy of the data now, and keeps it until it is told not to.
    let problem = site.target().logs("To keep the old data, copy ");
    drop(disk);
    let descriptor = problem.split(' ').find(|word| word.starts_with("/proc/")).unwrap();
    assert_eq!(fs::read(descriptor).unwrap()[..512], [2; 512]);
    fs::create_dir(&site.pool).unwrap();
    site.admin("reload").exited(0);
    becomes(volume, None);
    becomes(pool, Some(1.0));
}
