//! What holds for a pool on any storage.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::json;
use zcstore_client::{Access, Cause, Disk, DiskStatus, NewVolume, Request};
use zcstore_harness::{PATIENCE, Process, noise, wait_for};

use super::site::{MIB, Site, cause, padded, read, write};

/// Gives a macro the list of these tests, and of the model's.
#[macro_export]
macro_rules! with_scenarios {
    ($suite:ident) => {
        $suite!([
            an_image_is_imported_and_its_clone_outlives_it,
            create_and_snapshot_succeed_again_only_for_the_same_contents,
            nothing_that_is_open_is_destroyed,
            nothing_that_is_claimed_is_destroyed_until_it_is_released,
            a_rollback_keeps_the_size_and_makes_another_volume,
            a_volume_that_is_created_again_is_another_and_reads_as_zeros,
            a_client_sees_growth_and_nothing_shrinks,
            limits_apply_at_once_and_last,
            an_import_that_is_given_up_leaves_nothing,
            an_import_takes_a_name_that_has_become_free,
            random_commands_and_kills_end_as_the_model_says,
        ]);
    };
}

pub fn an_image_is_imported_and_its_clone_outlives_it(site: &impl Site) {
    let data = [noise(1, MIB), vec![0; 2 * MIB], noise(2, MIB + 512)].concat();
    let [raw, qcow2] = ["image.raw", "image.qcow2"].map(|name| site.path(name));
    fs::write(&raw, &data).unwrap();
    Process::spawn(Command::new("qemu-img").args(["convert", "-c", "-O", "qcow2", &raw, &qcow2]))
        .wait()
        .exited(0);
    site.run(&format!("volume create vms/base --from {qcow2}")).exited(0);
    site.run("snapshot create vms/base@v1").exited(0);
    site.write("vms/base", &[1; 512]);
    site.run("volume create vms/web --from vms/base@v1 --size 8M").exited(0);

    assert!(site.read("vms/base@v1") == data);
    assert!(site.open("vms/base@v1", Access::Exclusive).unwrap().geometry().read_only);
    let (base, web) = (site.listed("vms/base"), site.listed("vms/web"));
    assert_eq!([&base["size"], &base["source"]], [&json!(data.len()), &json!("image.qcow2")]);
    assert_eq!([&web["size"], &web["source"]], [&json!(8 * MIB), &json!("vms/base@v1")]);
    assert!(base["used"].as_u64().unwrap() >= 2 * MIB as u64, "{base}");
    let snapshots = site.run("snapshot list vms/base --output-format json").exited(0).json();
    assert_eq!(snapshots["snapshots"][0]["name"], "vms/base@v1");

    site.run("volume remove vms/base").exited(1).logged("it has snapshots");
    site.run("snapshot remove vms/base@v1").exited(0);
    site.run("volume remove vms/base").exited(0);
    assert_eq!(cause(site.open("vms/base", Access::ReadOnly)), Cause::NoSuchVolume);
    assert!(site.read("vms/web") == padded(&data, 8 * MIB));
    site.run("volume remove vms/web").exited(0);
    wait_for("the pool to be empty", || site.stored().is_empty().then_some(()));
}

pub fn create_and_snapshot_succeed_again_only_for_the_same_contents(site: &impl Site) {
    let [one, other] = ["one.raw", "other.raw"].map(|name| site.path(name));
    fs::write(&one, noise(1, MIB)).unwrap();
    fs::write(&other, [noise(1, MIB - 1), vec![7]].concat()).unwrap();
    let is_changed = |words: &str| {
        site.run(&format!("{words} --output-format json")).exited(0).json()["changed"] == true
    };
    for words in [
        "volume create vms/blank --size 1M",
        &format!("volume create vms/image --from {one}"),
        "snapshot create vms/image@s",
        "volume create vms/clone --from vms/image@s",
    ] {
        assert!(is_changed(words) && !is_changed(words), "{words}");
    }
    site.run("volume create vms/blank --size 2M").exited(1).logged("another size");
    site.run("volume create vms/image --size 1M").exited(1).logged("other contents");
    site.run(&format!("volume create vms/image --from {other}")).exited(1).logged("other contents");
    site.run("volume create vms/blank --from vms/image@s").exited(1).logged("other contents");
    assert!(site.read("vms/image") == noise(1, MIB));

    site.write("vms/image", &[1; 512]);
    site.run("snapshot create vms/image@s").exited(1).logged("has changed since");
    assert!(site.read("vms/image@s") == noise(1, MIB));
    assert!(is_changed("volume remove vms/clone") && !is_changed("volume remove vms/clone"));
}

pub fn nothing_that_is_open_is_destroyed(site: &impl Site) {
    site.create("vms/a", &[1; 512]);
    site.create("vms/b", &[2; 512]);
    site.run("snapshot create vms/a@s").exited(0);
    site.write("vms/a", &[3; 512]);
    let readers =
        ["vms/a", "vms/b", "vms/a@s"].map(|name| site.open(name, Access::ReadOnly).unwrap());
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let commands = ["snapshot rollback vms/a@s", "volume remove vms/b", "snapshot remove vms/a@s"];
    for mut command in commands.map(|words| site.start(words)) {
        command.wait().exited(1).logged("tenant 'default'").logged(host.trim());
    }
    for (reader, byte) in readers.into_iter().zip([3, 2, 1]) {
        assert!(read(&reader).unwrap() == padded(&[byte; 512], MIB));
        reader.close().unwrap();
    }
    commands.into_iter().for_each(|words| drop(site.run(words).exited(0)));
}

pub fn nothing_that_is_claimed_is_destroyed_until_it_is_released(site: &impl Site) {
    site.create("vms/a", &[1; 512]);
    let mut export = site.export("vms/a");
    site.run("snapshot create vms/a@s").exited(0);
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let claim = site.listed("vms/a")["claim"].clone();
    assert_eq!(claim, json!({ "tenant": "default", "host": host.trim(), "away_since": null }));
    site.run("volume release vms/a").exited(1).logged("connected writer");

    export.signal(Signal::KILL);
    export.wait();
    wait_for("the claim's client to be away", || {
        site.listed("vms/a")["claim"]["away_since"].as_str().map(drop)
    });
    site.run("snapshot rollback vms/a@s")
        .exited(1)
        .logged("it is claimed by tenant 'default'")
        .logged(host.trim());
    site.run("snapshot remove vms/a@s").exited(0);
    site.run("volume remove vms/a").exited(1).logged("it is claimed by tenant 'default'");
    assert!(site.run("volume release vms/a").exited(0).stdout.contains(host.trim()));
    assert!(site.listed("vms/a")["claim"].is_null());
    site.run("volume remove vms/a").exited(0);
}

/// A reader that has left, and would resume if the volume were the same.
fn resumes_after(site: &impl Site, volume: &str, change: impl FnOnce()) -> bool {
    let open = || {
        let state = zcstore_client::StateFile::open(site.path("reader"))?;
        Disk::open_with_state(&site.options(volume, Access::ReadOnly), state)
    };
    let _ = fs::remove_file(site.path("reader"));
    open().unwrap().suspend().unwrap();
    change();
    open()
        .inspect_err(|error| assert_eq!(error.cause(), Cause::OtherVolume))
        .map(Disk::close)
        .is_ok()
}

pub fn a_rollback_keeps_the_size_and_makes_another_volume(site: &impl Site) {
    let pools = site.pools();
    site.create("vms/a", &[1; 512]);
    pools.create_snapshot("vms/a@old").unwrap();
    assert!(resumes_after(site, "vms/a", || assert_eq!(
        pools.resize("vms/a", 8 * MIB as u64, false),
        Ok(true)
    )));
    pools.set_limits("vms/a", Some(90_000), None).unwrap();
    site.write("vms/a", &noise(1, 8 * MIB));
    pools.create_snapshot("vms/a@new").unwrap();

    assert!(!resumes_after(site, "vms/a", || pools.roll_back("vms/a@old").unwrap()));
    assert!(site.read("vms/a") == padded(&[1; 512], 8 * MIB));
    assert_eq!(site.listed("vms/a")["max_iops"], 90_000);
    assert_eq!(cause(pools.roll_back("vms/a@none")), Cause::NoSuchVolume);
    pools.roll_back("vms/a@new").unwrap();
    assert!(site.read("vms/a") == noise(1, 8 * MIB));
    let names = pools.snapshots("vms/a").unwrap().into_iter().map(|snapshot| snapshot.name);
    assert_eq!(Vec::from_iter(names), ["vms/a@old", "vms/a@new"]);
}

pub fn a_volume_that_is_created_again_is_another_and_reads_as_zeros(site: &impl Site) {
    let pools = site.pools();
    site.create("vms/a", &noise(1, MIB));
    pools.set_limits("vms/a", Some(90_000), None).unwrap();
    assert!(!resumes_after(site, "vms/a", || {
        pools.remove("vms/a").unwrap();
        pools.create("vms/a", &NewVolume::empty(MIB as u64)).unwrap();
    }));
    assert!(site.read("vms/a") == vec![0; MIB]);
    assert!(site.listed("vms/a")["max_iops"].is_null());
}

pub fn a_client_sees_growth_and_nothing_shrinks(site: &impl Site) {
    site.create("vms/a", &[1; 512]);
    let disk = site.open("vms/a", Access::Exclusive).unwrap();
    site.run("volume resize vms/a --size 3M").exited(0);
    wait_for("the disk to grow", || (disk.geometry().capacity == 3 * MIB as u64).then_some(()));
    write(&disk, 3 * MIB - 512, &[2; 512]).unwrap();
    site.run("snapshot create vms/a@s").exited(0);

    site.run("volume resize vms/a --size 2M").exited(1).logged("nothing shrinks");
    site.run("volume create vms/b --from vms/a@s --size 2M").exited(1).logged("nothing shrinks");
    site.run("volume resize vms/a --size 3146000").exited(1).logged("multiple");
    site.run("volume resize vms/a --size 400T").exited(1).logged("--allow-oversize");
    assert_eq!(read(&disk).unwrap()[3 * MIB - 512..], [2; 512]);
    assert_eq!((disk.status(), disk.outages().reconnects), (DiskStatus::Connected, 0));
}

/// At one request a second, these would take several times a test's patience.
pub fn limits_apply_at_once_and_last(site: &impl Site) {
    const COUNT: usize = 256;
    site.create("vms/a", &[1; 512]);
    let start_reads = |disk: &Disk| {
        let mut queue = disk.open_queue(COUNT).unwrap();
        disk.lend(COUNT, 4096)
            .unwrap()
            .into_iter()
            .for_each(|buffer| queue.submit(Request::read(0, buffer)).unwrap());
        queue
    };
    for (set, is_restarted) in [("--max-iops 1", false), ("--max-bandwidth 64k", true)] {
        let mut disk = site.open("vms/a", Access::ReadOnly).unwrap();
        site.run(&format!("volume set vms/a {set}")).exited(0);
        if is_restarted {
            disk.close().unwrap();
            site.restart();
            disk = wait_for("the target", || site.open("vms/a", Access::ReadOnly).ok());
        }
        let (start, mut queue, mut done) = (Instant::now(), start_reads(&disk), Vec::new());
        while done.len() < 2 || start.elapsed() < Duration::from_millis(300) {
            queue.wait(&mut done, Duration::from_millis(10));
        }
        // However slow the machine is, no more can have passed than the time allows.
        assert!(
            done.len() as f64 <= 2.0 + 16.0 * start.elapsed().as_secs_f64(),
            "{} with {set}",
            done.len()
        );
        site.run("volume set vms/a --max-iops none --max-bandwidth none").exited(0);
        while done.len() < COUNT {
            assert!(start.elapsed() < PATIENCE, "the limit has not been lifted");
            queue.wait(&mut done, Duration::from_millis(10));
        }
        assert!(done.iter().all(|completion| completion.result.is_ok()));
    }
}

pub fn an_import_takes_a_name_that_has_become_free(site: &impl Site) {
    let (pools, new) = (site.pools(), NewVolume::empty(MIB as u64));
    pools.create("vms/a", &new).unwrap();
    let import = pools.import("vms/a", &new, "test").unwrap();
    write(import.disk(), 0, &[1; 4096]).unwrap();
    site.run("volume remove vms/a").exited(0);
    assert_eq!(import.publish(), Ok(true));
    assert_eq!(site.read("vms/a")[..4096], [1; 4096]);
}

pub fn an_import_that_is_given_up_leaves_nothing(site: &impl Site) {
    let pools = site.pools();
    let import = pools.import("vms/a", &NewVolume::empty(MIB as u64), "test").unwrap();
    write(import.disk(), 0, &[1; 4096]).unwrap();
    assert!(!site.stored().is_empty() && pools.volumes("vms").unwrap().is_empty());
    assert_eq!(cause(site.open("vms/a", Access::ReadOnly)), Cause::NoSuchVolume);
    drop(import);
    wait_for("the draft to go", || site.stored().is_empty().then_some(()));

    let import = pools.import("vms/a", &NewVolume::empty(MIB as u64), "test").unwrap();
    write(import.disk(), 0, &[1; 4096]).unwrap();
    site.restart();
    import.publish().unwrap_err();
    wait_for("the sweep", || site.stored().is_empty().then_some(()));
}
