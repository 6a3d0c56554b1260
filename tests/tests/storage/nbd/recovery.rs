//! An export whose relay or target is lost.

use rustix::process::Signal;
use zcstore_harness::{Route, Wire, suite, wait_for};

use super::Export;
use super::client::{Client, EIO, FLUSH, OPT_GO, READ, Request};
use super::model::Load;
use crate::rig::{CAPACITY, FILE, Folder, MEMORY, Rig};

const HOLDING: &str = "holding requests";

fn a_load_on_a_file_notices_no_kill(route: Route) {
    let mut rig = Rig::with(route, Folder::new(), FILE);
    let export = Export::new(&rig, "");
    let load = Load::start(&rig, &export);
    for round in 0..9 {
        load.advance(2);
        if round % 3 != 0 {
            rig.restart_target(FILE);
        }
        if round % 3 != 1 {
            rig.restart_nearest(FILE);
        }
    }
    load.advance(2);
    load.finish(&rig);
}

fn a_load_on_memory_notices_no_kill_of_the_relay(wire: Wire) {
    let mut rig = Rig::with(wire, Folder::new(), MEMORY);
    let export = Export::new(&rig, "");
    let load = Load::start(&rig, &export);
    for _ in 0..5 {
        load.advance(2);
        rig.restart_relay();
    }
    load.advance(2);
    load.finish(&rig);
}

suite!(
    shm,
    Wire::Shm,
    [],
    [a_load_on_a_file_notices_no_kill, a_load_on_memory_notices_no_kill_of_the_relay]
);
suite!(
    tcp,
    Wire::Tcp,
    [],
    [a_load_on_a_file_notices_no_kill, a_load_on_memory_notices_no_kill_of_the_relay]
);
suite!(shm_direct, Wire::Shm.direct(), [], [a_load_on_a_file_notices_no_kill]);
suite!(tcp_direct, Wire::Tcp.direct(), [], [a_load_on_a_file_notices_no_kill]);

#[track_caller]
fn assert_all_fail(client: &Client) {
    let batch =
        [Request::new(READ, 0, 4), Request::write(0, &[9; 4096]), Request::new(FLUSH, 0, 0)];
    assert_eq!(client.pipeline(&batch), [Err(EIO), Err(EIO), Err(EIO)]);
}

/// After `upset`, old and new clients get only errors, and the volume is left alone.
fn gives_up(route: Route, volume: &str, why: &str, upset: impl FnOnce(&mut Rig)) {
    let mut rig = Rig::on(route, volume);
    let mut export = Export::new(&rig, "--io-timeout 1h");
    let client = export.client();
    client.write(0, b"ours");
    export.process.freeze();
    upset(&mut rig);
    let before = rig.contents();
    export.process.signal(Signal::CONT);

    assert_all_fail(&client);
    assert!(export.process.logs("not resuming").contains(why));
    assert_all_fail(&export.client());
    assert!(rig.contents() == before);
    export.process.comes_to_rest();
    export.process.signal(Signal::TERM);
    export.process.wait().exited(1).logged("the volume was given up");
}

fn restarted_memory_gives_errors_and_never_zeros(route: Route) {
    gives_up(route, MEMORY, "started empty", |rig| rig.restart_target(MEMORY));
}

fn another_file_gives_errors(route: Route) {
    gives_up(route, FILE, "another volume", |rig| {
        rig.restart_target(&FILE.replace("disk", "other"))
    });
}

fn another_writer_gives_errors(route: Route) {
    let restarts: [fn(&mut Rig); 2] =
        [|rig| rig.restart_nearest(FILE), |rig| rig.restart_target(FILE)];
    for restart in restarts {
        gives_up(route, FILE, "another writer", |rig| {
            restart(rig);
            rig.folder.write("theirs", b"theirs");
            rig.run("put theirs --take-over").exited(0);
        });
    }
}

fn it_goes_on_with_other_blocks_or_a_grown_file_whose_size_a_new_client_sees(route: Route) {
    let mut rig = Rig::on(route, FILE);
    let export = Export::new(&rig, "");
    let client = export.client();
    client.write(0, b"kept");
    rig.restart_target(&format!("{FILE} --block-size 512"));
    assert_eq!(client.read(0, 4).unwrap(), b"kept");

    rig.servers.target.freeze();
    let file = std::fs::File::options().write(true).open(rig.folder.path("disk.img")).unwrap();
    file.set_len(2 * CAPACITY as u64).unwrap();
    rig.restart_target("--backing-file disk.img");
    assert_eq!(client.read(0, 4).unwrap(), b"kept");
    let (_, info) = export.haggle().ask(OPT_GO, &[0; 6]).remove(0);
    assert_eq!(info[2..10], (2 * CAPACITY as u64).to_be_bytes());
    export.client().write(2 * CAPACITY - 3, b"end");
    assert!(rig.folder.read("disk.img").ends_with(b"end"));
}

fn the_memory_of_lost_connections_is_freed(route: Route) {
    let mut rig = Rig::on(route, FILE);
    let export = Export::new(&rig, "");
    let regions = || export.process.proc_file("maps").matches("zcstore-region").count();
    let (client, before) = (export.client(), regions());
    for _ in 0..3 {
        rig.restart_nearest(FILE);
        client.write(0, b"again");
    }
    wait_for("the old regions to go", || (regions() == before).then_some(()));
}

#[test]
fn a_shared_export_goes_on_after_another_writer() {
    let mut rig = Rig::new(MEMORY);
    let export = Export::new(&rig, "--shared --io-timeout 1h");
    export.process.freeze();
    rig.restart_relay();
    // A write to part of a block would claim the volume.
    rig.volume().write_at(&[7; 4096], 0).unwrap();
    export.process.signal(Signal::CONT);
    assert_eq!(export.client().read(0, 4096).unwrap(), [7; 4096]);
}

fn after_the_reconnect_timeout_requests_fail_until_the_target_is_back(route: Route) {
    let mut rig = Rig::on(route, FILE);
    let export = Export::new(&rig, "--reconnect-timeout 300ms");
    let client = export.client();
    client.write(0, b"kept");
    let lost_at = std::time::Instant::now();
    rig.servers.target.signal(Signal::KILL);
    export.process.logs(HOLDING);
    assert_all_fail(&client);
    assert!(lost_at.elapsed().as_millis() >= 300);
    assert_all_fail(&client);

    rig.restart_target(FILE);
    assert_eq!(wait_for("the export to resume", || client.read(0, 4).ok()), b"kept");
}

fn an_export_that_holds_requests_sleeps_and_admits_clients(route: Route) {
    let mut rig = Rig::on(route, FILE);
    let export = Export::new(&rig, "");
    rig.servers.target.signal(Signal::KILL);
    export.process.logs(HOLDING);
    let (client, batch) =
        (export.client(), [Request::write(1, b"held"), Request::new(FLUSH, 0, 0)]);
    client.send(&batch);
    export.process.comes_to_rest();
    rig.restart_target(FILE);
    assert!(client.receive(&batch).iter().all(Result::is_ok));
    assert_eq!(&rig.folder.read("disk.img")[..6], b"\0held\0");
}

fn the_held_write_of_a_client_that_has_died_never_lands(route: Route) {
    let mut rig = Rig::on(route, FILE);
    let export = Export::new(&rig, "");
    rig.servers.target.signal(Signal::KILL);
    export.process.logs(HOLDING);
    export.client().send(&[Request::write(0, &[1; 4096])]);
    export.process.comes_to_rest();
    rig.restart_target(FILE);
    // A write to part of the block waits for every earlier one.
    let successor = export.client();
    successor.write(0, &[2]);
    assert_eq!(successor.read(0, 2), Ok(vec![2, 0]));
}

#[test]
fn nor_do_those_of_a_client_that_dies_at_its_limit_of_requests() {
    let mut rig = Rig::new(FILE);
    let export = Export::new(&rig, "");
    rig.servers.target.signal(Signal::KILL);
    export.process.logs(HOLDING);
    export.client().0.send(&Request::write(0, &[1, 1]).encode(0).repeat(300));
    export.process.comes_to_rest();
    rig.restart_target(FILE);
    let successor = export.client();
    successor.write(0, &[2]);
    assert_eq!(successor.read(0, 2), Ok(vec![2, 0]));
}

fn a_write_that_was_in_flight_is_not_reissued_for_a_client_that_has_died(route: Route) {
    let mut rig = Rig::on(route, FILE);
    let export = Export::new(&rig, "--io-timeout 1h");
    rig.servers.target.freeze();
    let client = export.client();
    client.send(&[Request::write(0, &[1; 4096])]);
    export.process.comes_to_rest();
    drop(client);
    export.process.comes_to_rest();
    rig.restart_target(FILE);
    let successor = export.client();
    successor.write(0, &[2]);
    assert_eq!(successor.read(0, 2), Ok(vec![2, 0]));
}

zcstore_harness::both_ways!(
    Shm,
    Tcp,
    [
        restarted_memory_gives_errors_and_never_zeros,
        another_file_gives_errors,
        another_writer_gives_errors,
        it_goes_on_with_other_blocks_or_a_grown_file_whose_size_a_new_client_sees,
        the_memory_of_lost_connections_is_freed,
        after_the_reconnect_timeout_requests_fail_until_the_target_is_back,
        an_export_that_holds_requests_sleeps_and_admits_clients,
        the_held_write_of_a_client_that_has_died_never_lands,
        a_write_that_was_in_flight_is_not_reissued_for_a_client_that_has_died,
    ]
);
