//! A guest that moves has its disk on one host at a time, and never a disk that is newer than its cache.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use zcstore_harness::virtio::Ram;
use zcstore_harness::{PATIENCE, Process, Route, Wire, noise, wait_for};

use crate::host::Host;
use crate::rig::{FILE, Rig};
use crate::vm::{Backend, DATA, OK, READ, Saved, Vm, WRITE};

const NO_OFFER: &str = "has no offer for this guest";

fn hosts<const N: usize>(route: impl Into<Route>) -> (Rig, [Host; N]) {
    let route = route.into();
    let rig = Rig::on(route, &format!("{FILE} {}", route.wire.flags()));
    rig.folder.write("image", &[9; 4096]);
    let hosts = std::array::from_fn(|_| Host::new(rig.servers.relay.client_flags()));
    (rig, hosts)
}

fn a_guest_moves_there_and_back_and_its_old_self_gets_nothing(route: Route) {
    let (rig, hosts) = hosts::<2>(route);
    let mut vm = Vm::boot(&hosts[0]);
    for round in 1..=6 {
        let (from, to) = (&hosts[(round + 1) % 2], &hosts[round % 2]);
        let data = noise(round as u64, 4096);
        vm.write(4096, &data);
        rig.run("put image").exited(1).logged("refuses a second writer");
        let saved = vm.save();
        rig.run("put image").exited(1).logged("paused or migrating guest");
        let mut old = std::mem::replace(&mut vm, saved.restore(to));
        assert_eq!(vm.read(4096, 4096), data);
        if round <= 2 {
            old.resume(saved.base);
            from.assert_holds(&mut old, NO_OFFER);
        }
    }
}

fn a_guest_that_goes_on_where_it_was_withdraws_its_offer(route: Route) {
    let (_rig, [source, destination]) = hosts(route);
    let mut vm = Vm::boot(&source);
    vm.assert_works();
    vm.reboot();
    vm.assert_works();
    let saved = vm.save();
    vm.resume(saved.base);
    vm.assert_works();
    destination.assert_holds(&mut saved.restore(&destination), NO_OFFER);
    vm.assert_works();
    assert_eq!(source.export.metric("zcstore_export_reconnects_total"), Some(0.0));
}

fn requests_that_an_outage_has_left_unanswered_move_with_their_guest(route: Route) {
    let (mut rig, [source, destination]) = hosts(route);
    let mut vm = Vm::boot(&source);
    vm.write(0, &[1; 4096]);
    rig.servers.target.signal(Signal::KILL);
    source.export.logs("holding requests");
    vm.ram.write(DATA, &noise(1, 3 * 4096));
    for offset in [0, 4096, 8192] {
        vm.queue.submit(WRITE, 4096 + offset, &[(DATA + offset, 4096)]);
    }
    vm.queue.publish();
    source.export.comes_to_rest();
    let saved = vm.save();
    assert_eq!((saved.base, vm.queue.used_index()), (4, 1));
    let mut moved = saved.restore(&destination);
    rig.restart_target(FILE);
    assert!((0..3).all(|_| u32::from(moved.queue.wait().status) == OK));
    assert!(moved.read(0, 4 * 4096) == [vec![1; 4096], noise(1, 3 * 4096)].concat());
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Victim {
    Source,
    Destination,
    Relay,
    Target,
}

/// The steps are: before the stop, after it, after the start elsewhere, and after a request there.
fn a_guest_arrives_whoever_is_killed_at_any_step(route: Route) {
    use Victim::{Destination, Relay, Source, Target};
    let (mut rig, mut hosts) = hosts::<2>(route);
    let mut vm = Vm::boot(&hosts[0]);
    let victims = [Source, Destination, Target, Relay]
        .into_iter()
        .filter(|&victim| victim != Relay || !route.is_direct);
    for (round, (victim, fatal)) in
        victims.flat_map(|victim| (0..4).map(move |step| (victim, step))).enumerate()
    {
        let data = noise(round as u64, 4096);
        vm.write(0, &data);
        let mut reach = |step, hosts: &mut [Host; 2], vm: &mut Vm| match victim {
            _ if step != fatal => {}
            Source | Destination => {
                let host = &mut hosts[usize::from(victim == Destination)];
                host.restart();
                if (victim == Source && step == 0) || (victim == Destination && step > 1) {
                    vm.reconnect(host);
                }
            }
            Relay => rig.restart_relay(),
            Target => rig.restart_target(FILE),
        };
        reach(0, &mut hosts, &mut vm);
        let saved = vm.save();
        reach(1, &mut hosts, &mut vm);
        vm = saved.restore(&hosts[1]);
        reach(2, &mut hosts, &mut vm);
        vm.queue.submit(WRITE, 4096, &[(DATA, 4096)]);
        vm.queue.publish();
        reach(3, &mut hosts, &mut vm);
        assert_eq!(u32::from(vm.queue.wait().status), OK);
        assert!(vm.read(0, 8192) == data.repeat(2), "{victim:?} at step {fatal}");
        hosts.reverse();
    }
}

#[test]
fn a_guest_that_moves_while_its_export_is_dead_waits_until_it_is_reset() {
    let (rig, [source, destination]) = hosts(Wire::Tcp.direct());
    let mut vm = Vm::boot(&source);
    vm.write(0, &[1; 512]);
    source.export.signal(Signal::KILL);
    let mut moved = vm.copy(1).restore(&destination);
    destination.assert_holds(&mut moved, "reset the guest");
    wait_for("a release", || (rig.run("volume release default").code == Some(0)).then_some(()));
    // Not even a claim that is free will do.
    destination.export.logs("nobody has the claim");
    assert!(!moved.queue.has_answer());
    moved.reboot();
    assert_eq!(moved.read(0, 512), [1; 512]);
}

#[test]
fn a_paused_guest_moves_without_a_message_even_after_its_export_has_restarted() {
    let (_rig, [mut source, idle, destination]) = hosts(Wire::Shm);
    let mut vm = Vm::boot(&source);
    vm.assert_works();
    vm.ram.write(DATA, &[1; 512]);
    source.export.comes_to_rest();
    vm.queue.submit(WRITE, 0, &[(DATA, 512)]);
    // The export is not told of it, and the stop must still not leave it in the ring.
    vm.queue.kick = vm.queue.copy_to(&vm.ram).kick;
    vm.queue.publish();
    let base = vm.stop();
    assert_eq!(u32::from(vm.queue.reap().unwrap().status), OK);
    source.restart();
    vm.reconnect(&source);
    source.export.comes_to_rest();
    let saved = vm.copy(base).restore(&idle).save();
    assert_eq!(saved.restore(&destination).read(0, 512), [1; 512]);
}

const SOCKET: &str = "ZCSTORE_TEST_GUEST_OF";
const FATE: &str = "ZCSTORE_TEST_GUEST_IS";

/// A QEMU whose guest has booted and written a sector, and is now `running`, `saved` or `migrated`. It
/// runs until it is dropped. Each test that calls this starts with `be_guest_if_asked`.
fn guest(host: &Host, test: &str, fate: &str) -> Process {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--nocapture", test]).env(SOCKET, host.ready_socket()).env(FATE, fate);
    let qemu = Process::spawn(&mut command);
    qemu.prints("the guest is ready");
    qemu
}

fn saved_guest(host: &Host, test: &str) -> (Process, Saved) {
    let qemu = guest(host, test, "saved");
    (
        qemu,
        Saved::after_one_write(std::fs::read(host.ready_socket().with_file_name("saved")).unwrap()),
    )
}

fn be_guest_if_asked() {
    if let Some(socket) = std::env::var_os(SOCKET).map(PathBuf::from) {
        let mut vm = Vm::boot(&socket);
        vm.write(0, &[1; 512]);
        let fate = std::env::var(FATE).unwrap();
        if fate == "migrated" {
            vm.frontend.set_log(&Ram::new(0, 4096));
            vm.frontend.want_log(true);
        }
        if fate != "running" {
            std::fs::write(socket.with_file_name("saved"), vm.save().memory).unwrap();
            drop(vm);
        }
        println!("the guest is ready");
        std::thread::sleep(PATIENCE);
        std::process::exit(1);
    }
}

fn await_free(rig: &Rig) {
    let claim =
        || rig.run("status --output-format json").exited(0).json()["volumes"][0]["claim"].clone();
    wait_for("a free volume", || claim().is_null().then_some(()));
}

#[test]
fn a_saved_guest_is_restored_only_if_nobody_has_written_since() {
    const TEST: &str = "a_saved_guest_is_restored";
    be_guest_if_asked();
    let (_rig, [mut first, second, third]) = hosts(Wire::Tcp.direct());
    let (_, older) = saved_guest(&first, TEST);
    // This one stops at the very same addresses and positions.
    let (_, newer) = saved_guest(&first, TEST);
    second.assert_holds(&mut older.restore(&second), NO_OFFER);
    first.export.stop().exited(0);
    assert!(!first.has_state_file());
    assert_eq!(newer.restore(&third).read(0, 512), [1; 512]);

    let (rig, [host]) = hosts(Wire::Tcp.direct());
    let (_, saved) = saved_guest(&host, TEST);
    await_free(&rig);
    rig.run("put image").exited(0);
    host.assert_holds(&mut saved.restore(&host), NO_OFFER);
}

#[test]
fn a_second_guest_boots_only_once_the_first_has_exited() {
    be_guest_if_asked();
    for is_same_host in [false, true] {
        let (_rig, hosts) = hosts::<2>(Wire::Shm);
        let (qemu, _) = saved_guest(&hosts[0], "a_second_guest_boots");
        let (host, reason) = match is_same_host {
            true => (&hosts[0], format!("process {} has had this disk", qemu.id())),
            false => (&hosts[1], "paused or migrating guest".into()),
        };
        let mut second = Vm::boot(host);
        host.assert_holds(&mut second, &reason);
        drop(qemu);
        assert_eq!(u32::from(second.queue.wait().status), OK);
        assert_eq!(second.ram.read(DATA, 512), [1; 512]);
    }
}

#[test]
fn a_guest_that_has_arrived_keeps_others_out_although_it_is_idle() {
    be_guest_if_asked();
    let (rig, [source, destination, other]) = hosts(Wire::Tcp.direct());
    let (_, saved) = saved_guest(&source, "a_guest_that_has_arrived");
    await_free(&rig);
    let mut vm = saved.restore(&destination);
    let claim =
        || rig.run("status --output-format json").exited(0).json()["volumes"][0]["claim"].clone();
    wait_for("the offer's adoption", || (!claim().is_null()).then_some(()));
    let mut second = Vm::boot(&other);
    other.assert_holds(&mut second, "paused or migrating guest");
    assert_eq!(vm.read(0, 512), [1; 512]);
    other.export.logs("has another writer");
    assert!(!second.queue.has_answer());
}

#[test]
fn a_guest_that_has_migrated_gets_time_to_arrive_although_its_old_qemu_has_exited() {
    be_guest_if_asked();
    let ((_rig, [source, other]), start) = (hosts(Wire::Tcp.direct()), Instant::now());
    drop(guest(&source, "a_guest_that_has_migrated", "migrated"));
    assert_eq!(Vm::boot(&other).read(0, 512), [1; 512]);
    assert!(start.elapsed() >= Duration::from_secs(5));
}

#[test]
fn an_export_that_has_given_up_does_not_pass_its_errors_on_to_the_next_guest() {
    be_guest_if_asked();
    let (rig, [mut host]) = hosts(Wire::Tcp.direct());
    let qemu = guest(&host, "an_export_that_has_given_up", "running");
    rig.run("put image --take-over").exited(0);
    host.export.logs("Every request will fail");
    drop(qemu);
    host.export.wait().exited(1).logged("start this export again");
    host.start();
    assert_eq!(Vm::boot(&host).read(0, 512), [9; 512]);
}

#[test]
fn a_ring_whose_indices_have_wrapped_to_zero_does_not_pass_for_a_boot() {
    let (rig, [source, destination]) = hosts(Wire::Shm.direct());
    let mut vm = Vm::boot(&source);
    for _ in 0..(1 << 16) / 32 {
        (0..32).for_each(|_| _ = vm.queue.submit(READ, 0, &[(DATA, 512)]));
        vm.queue.publish();
        (0..32).for_each(|_| _ = vm.queue.wait());
    }
    source.export.signal(Signal::KILL);
    rig.run("put image --take-over").exited(0);
    destination.assert_holds(&mut vm.copy(0).restore(&destination), NO_OFFER);
}

#[test]
fn the_flag_can_be_added_under_a_running_guest_and_not_taken_away() {
    let mut export = crate::vm::Export::new(Wire::Shm, FILE, "");
    let mut vm = Vm::boot(&export);
    vm.write(0, &[1; 512]);
    let plain = export.flags.clone();
    export.flags += " --migratable";
    export.replace(Signal::TERM).exited(0);
    vm.reconnect(&export);
    let saved = vm.save();

    export.flags = plain;
    export.replace(Signal::TERM).exited(0);
    export.process.wait().exited(1).logged("--migratable");
    let other = Host::new(export.rig.servers.relay.client_flags());
    assert_eq!(saved.restore(&other).read(0, 512), [1; 512]);
}

#[test]
fn an_export_without_the_flag_serves_no_guest_that_was_saved() {
    let (_rig, [source]) = hosts(Wire::Shm);
    let mut vm = Vm::boot(&source);
    vm.assert_works();
    let (saved, plain) = (vm.save(), crate::vm::Export::new(Wire::Shm, FILE, ""));
    // This front end takes a refusal for a failure.
    assert!(
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| saved.restore(&plain))).is_err()
    );
    plain.process.logs("lacks --migratable");
}

#[test]
fn an_export_without_the_flag_is_told_of_it_when_a_guest_has_the_volume() {
    let (rig, [source]) = hosts(Wire::Shm);
    let mut vm = Vm::boot(&source);
    vm.assert_works();
    rig.run("vhost --socket plain").exited(1).logged("give --migratable on both hosts");
    vm.assert_works();
}

zcstore_harness::both_ways!(
    Shm,
    Tcp,
    [
        a_guest_moves_there_and_back_and_its_old_self_gets_nothing,
        a_guest_that_goes_on_where_it_was_withdraws_its_offer,
        requests_that_an_outage_has_left_unanswered_move_with_their_guest,
        a_guest_arrives_whoever_is_killed_at_any_step,
    ]
);
crate::on_fabrics!(verbs[a_guest_moves_there_and_back_and_its_old_self_gets_nothing]);
crate::on_fabrics!(verbs_direct[a_guest_moves_there_and_back_and_its_old_self_gets_nothing]);
