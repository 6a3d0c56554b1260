//! A path that no longer leads to the file that was served there.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use zcstore_harness::wait_for;

use super::{serve_once, shell};
use crate::rig::Folder;

const VOLUME: &str = "--backing-file mount/disk.img --capacity 1M";

fn records(folder: &Folder) -> Vec<String> {
    folder.names().into_iter().filter(|name| name.starts_with("served-")).collect()
}

/// Starts a target that must refuse, and then does what its message offers last.
fn overrule(folder: &Folder, flags: &str, complaint: &str) {
    let log = folder.target(flags).wait().exited(2).logged(complaint).stderr;
    assert!(!log.contains("creat") && !log.contains("capacity"), "{log}");
    fs::remove_file(log.rsplit_once("remove ").unwrap().1.trim()).unwrap();
}

#[test]
fn a_file_that_has_been_served_never_comes_back_empty_unless_that_is_asked_for() {
    for (loss, flags) in [
        ("rm mount/disk.img", VOLUME),
        ("rm mount/disk.img", "--backing-file mount/disk.img"),
        ("rm mount/disk.img; ln -s mount alias", "--backing-file ./alias/disk.img --capacity 2M"),
        ("mv mount unmounted; mkdir mount", VOLUME),
        ("mv mount unmounted", VOLUME),
    ] {
        let folder = Folder::new();
        shell(&folder, "mkdir mount");
        serve_once(&folder, VOLUME);
        shell(&folder, loss);
        overrule(&folder, flags, "it has been served before, and is missing now");
        assert!(!folder.path("mount/disk.img").exists(), "{loss}");
        shell(&folder, "mkdir -p mount");
        serve_once(&folder, VOLUME);
    }
}

#[test]
fn the_mount_points_own_file_is_refused_and_one_that_is_put_in_place_is_not() {
    let folder = Folder::new();
    shell(&folder, "mkdir mount bare; truncate --size 1M bare/disk.img mount/backup.img");
    let changed_at =
        |name| folder.path(name).metadata().map(|file| (file.ctime(), file.ctime_nsec()));
    wait_for("the file system's clock to tick", || {
        folder.write("clock", b"tick");
        (changed_at("clock").unwrap() > changed_at("mount/backup.img").unwrap()).then_some(())
    });
    serve_once(&folder, VOLUME);
    shell(&folder, "mv mount/backup.img mount/disk.img");
    serve_once(&folder, VOLUME);
    shell(&folder, "mv mount unmounted; mv bare mount");
    overrule(&folder, VOLUME, "not the file that was served by this path");
    serve_once(&folder, VOLUME);
}

#[test]
fn a_target_without_a_state_folder_serves_a_file_but_creates_none() {
    let (folder, flags) = (Folder::new(), format!("{VOLUME} --state-dir file/state"));
    shell(&folder, "mkdir mount; touch file");
    folder.target(&flags).wait().exited(1).logged("cannot record the files that it creates");
    assert!(!folder.path("mount/disk.img").exists());
    shell(&folder, "truncate --size 1M mount/disk.img");
    serve_once(&folder, &flags);
}

#[test]
fn only_old_records_of_temporary_folders_that_have_gone_are_dropped() {
    let (state, lasting) = (Folder::new(), "served-lasting");
    let [present, recent, gone] = [(); 3].map(|()| Folder::under(std::env::temp_dir()));
    let serve = |folder: &Folder| {
        let path = folder.path("disk.img");
        serve_once(&state, &format!("--capacity 1M --volatile --backing-file {}", path.display()));
    };
    serve(&present);
    serve(&gone);
    state.write(
        lasting,
        format!("zcstore-served-1 {} /unmounted/a.img\n", "1".repeat(32)).as_bytes(),
    );
    for name in records(&state) {
        let record = File::open(state.path(&name)).unwrap();
        record.set_modified(SystemTime::now() - Duration::from_secs(2 * 24 * 3600)).unwrap();
    }
    serve(&recent);
    drop((recent, gone));
    serve(&present);
    assert_eq!(records(&state).len(), 3);
    for name in records(&state).iter().filter(|&name| name != lasting) {
        assert_eq!(state.path(name).metadata().unwrap().mode() & 0o777, 0o600);
    }
}
