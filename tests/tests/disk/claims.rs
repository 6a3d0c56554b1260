//! Claims that outlast their connections, and clients that outlast their machine's boot.

use std::time::Duration;

use zcstore_client::stepped::State;
use zcstore_client::{Access, Cause, Disk, DiskFile, Monitor, Options, StateFile};
use zcstore_harness::{Route, wait_for};

use crate::rig::{FILE, Folder, Rig};
use crate::{options, stepped};

/// Why another writer cannot have the volume, once the last has been seen to go.
fn refusal_of_another(way: Options) -> Option<Cause> {
    let monitor = Monitor::open(&way).unwrap();
    wait_for("the writer to go", || (monitor.volumes().unwrap()[0].connections == 0).then_some(()));
    Disk::open(&options(way)).and_then(Disk::close).err().map(|error| error.cause())
}

fn a_claim_outlasts_a_dropped_disk_only_if_its_state_is_on_persistent_storage(route: Route) {
    for (folder, is_persistent) in [(Folder::new(), true), (Folder::under("/dev/shm"), false)] {
        let rig = Rig::on(route, FILE);
        assert_eq!(StateFile::is_persistent_at(folder.path("")), is_persistent);
        let state = StateFile::open(folder.path("state")).unwrap();
        drop(Disk::open_with_state(&options(rig.options()), state).unwrap());
        assert_eq!(refusal_of_another(rig.options()), is_persistent.then_some(Cause::Claimed));

        let monitor = Monitor::open(&rig.options()).unwrap();
        let claim = monitor.volumes().unwrap().remove(0).claim;
        let host = rustix::system::uname().nodename().to_str().unwrap().to_owned();
        let found = claim.map(|claim| (claim.host, claim.away_since.is_some()));
        assert_eq!(found, is_persistent.then_some((host, true)));
    }
}

fn a_close_releases_the_claim_and_keeps_the_file_only_for_unflushed_changes(route: Route) {
    for is_flushed in [true, false] {
        let rig = Rig::on(route, FILE);
        let path = rig.folder.path("state");
        let disk = Disk::open_with_state(&options(rig.options()), StateFile::open(&path).unwrap())
            .unwrap();
        if !is_flushed {
            DiskFile::new(&disk).unwrap().write_at(b"unflushed", 0).unwrap();
        }
        disk.close().unwrap();
        assert_eq!((refusal_of_another(rig.options()), path.exists()), (None, !is_flushed));
    }
}

#[test]
fn a_close_without_a_connection_fails_and_keeps_the_file() {
    let mut rig = Rig::new(FILE);
    let (options, path) = (options(rig.options()), rig.folder.path("state"));
    let open = || Disk::open_with_state(&options, StateFile::open(&path).unwrap()).unwrap();
    let disk = open();
    rig.servers.relay.signal(rustix::process::Signal::KILL);
    assert!(disk.close().is_err() && path.exists());
    rig.restart_relay();
    open().close().unwrap();
    assert!(!path.exists());
}

#[test]
fn a_rebooted_machine_gets_its_claim_back_or_releases_it() {
    for (access, refusal) in [(Access::Exclusive, Some(Cause::Claimed)), (Access::ReadOnly, None)] {
        let mut rig = stepped::Rig::new();
        rig.state = State::on_simulated_disk().unwrap();
        drop(rig.open(1).unwrap());
        rig.state.cut_power();
        (rig.host.boot.0[0], rig.options.connection.access) = (1, access);
        drop(rig.open(2).unwrap());
        assert_eq!(refusal_of_another(rig.stack.options()), refusal);
    }
}

#[test]
fn a_clone_neither_takes_nor_releases_the_claim_of_a_running_machine() {
    for access in [Access::Exclusive, Access::ReadOnly] {
        let mut rig = stepped::Rig::new();
        rig.state = State::on_simulated_disk().unwrap();
        let mut original = rig.open(1).unwrap();
        rig.state = rig.state.copy_to_simulated_disk().unwrap();
        (rig.host.boot.0[0], rig.options.connection.access) = (1, access);
        rig.options.connection.control_timeout = Duration::from_millis(700);
        // On a busy machine, an attempt may run out of so short a time.
        wait_for("a refusal", || {
            (rig.open(2).err().unwrap().cause() == Cause::OtherBoot).then_some(())
        });
        rig.end(&mut original, Cause::Disconnected).unwrap();
    }
}

#[test]
fn a_disk_that_gives_its_volume_up_leaves_no_claim() {
    let mut rig = stepped::Rig::new();
    rig.state = State::on_simulated_disk().unwrap();
    let mut disk = rig.open(1).unwrap();
    stepped::run(&mut disk, zcstore_client::Request::write_zeroes(0, 1)).unwrap();
    rig.proxy.script().is_rebooted = true;
    assert_eq!(rig.end(&mut disk, Cause::Disconnected).unwrap_err().cause(), Cause::Rebooted);
    assert_eq!(refusal_of_another(rig.stack.options()), None);
}

zcstore_harness::both_ways!(
    Shm,
    Tcp,
    [
        a_claim_outlasts_a_dropped_disk_only_if_its_state_is_on_persistent_storage,
        a_close_releases_the_claim_and_keeps_the_file_only_for_unflushed_changes,
    ]
);
