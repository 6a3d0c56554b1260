//! An export whose target comes back with another boot id, as after a loss of power.

use rustix::process::Signal;
use zcstore_harness::Wire;

use super::Export;
use super::client::{Client, EIO, FLUSH, FUA, Request, WRITE_ZEROES};
use crate::rig::{FILE, Folder, REBOOTED, Rig};

fn write() -> Request {
    Request::write(0, b"ours")
}

fn flush() -> Request {
    Request::new(FLUSH, 0, 0)
}

/// An export that has completed `requests` in turn.
fn after(requests: &[Request]) -> (Rig, Export, Client) {
    // `shm` would take a target with another boot id for another machine.
    let rig = Rig::with(Wire::Tcp, Folder::new(), FILE);
    let export = Export::new(&rig, "");
    let client = export.client();
    requests.iter().for_each(|request| _ = client.run(request.clone()).unwrap());
    (rig, export, client)
}

fn reboot(rig: &mut Rig) {
    rig.folder.choose_boot_id();
    rig.restart_target_under(REBOOTED, FILE);
}

#[track_caller]
fn assert_gives_up(rig: &Rig, mut export: Export, client: &Client) {
    let before = rig.folder.read("disk.img");
    assert_eq!(client.read(0, 4), Err(EIO));
    assert!(export.process.logs("not resuming").contains("rebooted"));
    for client in [client, &export.client()] {
        assert_eq!(client.pipeline(&[Request::write(0, b"late"), flush()]), [Err(EIO), Err(EIO)]);
    }
    assert!(rig.folder.read("disk.img") == before);
    export.process.signal(Signal::TERM);
    export.process.wait().exited(1).logged("the volume was given up");
}

#[test]
#[ignore = "needs root: tests/scripts/verbs"]
fn as_root_a_reboot_with_unflushed_changes_gives_errors() {
    let zeroes = Request::new(WRITE_ZEROES, 0, 4096);
    for requests in [&[write()][..], &[write(), flush(), write()], &[write(), flush(), zeroes]] {
        let (mut rig, export, client) = after(requests);
        reboot(&mut rig);
        assert_gives_up(&rig, export, &client);
    }
}

#[test]
#[ignore = "needs root: tests/scripts/verbs"]
fn as_root_a_restart_before_the_reboot_flushes_nothing() {
    let (mut rig, export, client) = after(&[write()]);
    rig.restart_target(FILE);
    assert_eq!(client.read(0, 4).unwrap(), b"ours");
    reboot(&mut rig);
    assert_gives_up(&rig, export, &client);
}

#[test]
#[ignore = "needs root: tests/scripts/verbs"]
fn as_root_a_reboot_with_all_flushed_or_forced_is_survived() {
    for requests in [&[write(), flush()][..], &[write().with(FUA)]] {
        let (mut rig, export, client) = after(requests);
        reboot(&mut rig);
        assert_eq!(client.read(0, 4).unwrap(), b"ours");
        client.write(0, b"more");

        // It now knows the new boot, so a mere restart loses nothing, and the next reboot does.
        rig.restart_target_under(REBOOTED, FILE);
        assert_eq!(client.read(0, 4).unwrap(), b"more");
        reboot(&mut rig);
        assert_gives_up(&rig, export, &client);
    }
}
