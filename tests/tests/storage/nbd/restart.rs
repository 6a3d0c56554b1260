//! A client that reconnects to a restarted export gets the volume as it left it, or none.

use rustix::process::Signal;
use zcstore_harness::{Process, Route, Wire};

use super::Export;
use super::client::{EIO, Request};
use crate::rig::{FILE, Folder, MEMORY, REBOOTED, Rig};

const ENDS: [Signal; 2] = [Signal::KILL, Signal::TERM];
const OTHER_FILE: &str = "--capacity 8M --backing-file other.img";

/// An export that has been ended while a client was connected.
fn cut_off(rig: &Rig, flags: &str, signal: Signal) -> Export {
    let mut export = Export::new(rig, flags);
    let client = export.client();
    client.read(0, 1).unwrap();
    export.process.signal(signal);
    export.process.wait();
    export
}

impl Export {
    /// Starts the next, which may not be ready yet.
    fn succeed(&mut self, rig: &Rig, flags: &str) -> &mut Process {
        self.process = Self::start(&self.folder, rig.servers.relay.client_flags(), flags);
        &mut self.process
    }

    #[track_caller]
    fn assert_needs_flag(&mut self, rig: &Rig, flags: &str, why: &str) {
        // A service manager tries again.
        for _ in 0..2 {
            self.succeed(rig, flags).wait().exited(1).logged(why).logged("--start-afresh");
        }
        self.succeed(rig, &format!("{flags} --start-afresh")).prints("ready");
    }
}

fn replace_target(rig: &mut Rig, volume: &str) {
    rig.restart_target(volume);
    rig.contents();
}

fn the_same_volume_is_served_again_and_let_go_once_the_client_has_left(route: Route) {
    for (signal, flags) in ENDS.into_iter().flat_map(|end| [(end, ""), (end, "--shared")]) {
        let mut rig = Rig::on(route, FILE);
        let mut export = cut_off(&rig, flags, signal);
        replace_target(&mut rig, FILE);
        export.succeed(&rig, flags).prints("ready");
        export.client().write(0, &[1; 4096]);
        export.process.stop().exited(0);
        assert_eq!(export.folder.names(), [""; 0]);
    }
}

#[test]
fn another_volume_is_refused() {
    for (first, second) in [(FILE, OTHER_FILE), (MEMORY, MEMORY)] {
        for (signal, flags) in ENDS
            .into_iter()
            .zip(["--read-only", ""])
            .chain([(Signal::KILL, "--take-over"), (Signal::TERM, "--shared")])
        {
            let mut rig = Rig::new(first);
            let mut export = cut_off(&rig, flags, signal);
            replace_target(&mut rig, second);
            export.assert_needs_flag(&rig, flags, "another volume");
        }
    }
}

fn a_volume_that_has_had_another_writer_is_refused(route: Route) {
    // A clean stop releases the claim.
    for (signal, put) in ENDS.into_iter().zip(["put theirs --take-over", "put theirs"]) {
        let rig = Rig::on(route, FILE);
        let mut export = cut_off(&rig, "", signal);
        rig.folder.write("theirs", b"theirs");
        rig.run(put).exited(0);
        export.assert_needs_flag(&rig, "", "another writer");
    }
}

#[test]
fn other_options_are_refused_and_release_nothing() {
    let folder = Folder::new();
    let volume = |name| format!("[[volume]]\nname = '{name}'\nmemory = '1M'\n");
    folder.write("target.toml", (volume("a") + &volume("b")).as_bytes());
    let rig = Rig::with(Wire::Shm, folder, "--config target.toml");
    let mut export = cut_off(&rig, "--volume a", Signal::KILL);
    for flags in ["--volume b", "--volume a --shared"] {
        export.succeed(&rig, flags).wait().exited(1).logged("--start-afresh");
        rig.run("put target.toml --volume a").exited(1).logged("claimed");
    }
    export.assert_needs_flag(&rig, "--volume b", "its volume was 'a', not 'b'");
    rig.run("put target.toml --volume a").exited(0);
}

#[test]
fn a_client_is_awaited_through_further_restarts_and_through_other_clients() {
    const SOCKET: &str = "ZCSTORE_TEST_NBD_CLIENT_OF";
    // The other client is this test again, in a process of its own.
    if let Some(socket) = std::env::var_os(SOCKET) {
        let flags = super::client::FIXED_NEWSTYLE | super::client::NO_ZEROES;
        return drop(super::Negotiation::new(socket.as_ref(), flags).go().read(0, 1).unwrap());
    }
    let mut rig = Rig::new(FILE);
    let mut export = cut_off(&rig, "", Signal::TERM);
    export.succeed(&rig, "").prints("ready");
    let mut other = std::process::Command::new(std::env::current_exe().unwrap());
    Process::spawn(other.arg("a_client_is_awaited").env(SOCKET, export.socket())).wait().exited(0);
    export.process.stop().exited(0);
    replace_target(&mut rig, OTHER_FILE);
    export.assert_needs_flag(&rig, "", "another volume");
}

#[test]
fn once_the_clients_have_left_and_the_claim_is_released_any_volume_is_served() {
    for signal in ENDS {
        let mut rig = Rig::new(FILE);
        let mut export = Export::new(&rig, "");
        export.client().write(0, b"old");
        export.process.comes_to_rest();
        export.process.signal(signal);
        export.process.wait();
        replace_target(&mut rig, MEMORY);
        match signal {
            Signal::KILL => export.assert_needs_flag(&rig, "", "cannot release its claim"),
            _ => drop(export.succeed(&rig, "").prints("ready")),
        }
        assert_eq!(export.client().read(0, 3), Ok(vec![0; 3]));
    }
}

#[test]
fn a_start_with_the_wrong_target_is_refused_and_forgets_no_claim() {
    let (rig, wrong) = (Rig::new(FILE), Rig::on(Wire::Shm.direct(), FILE));
    for has_client in [false, true] {
        let mut export = Export::new(&rig, "");
        let client = has_client.then(|| export.client());
        client.iter().for_each(|client| client.write(0, b"ours"));
        export.process.signal(Signal::KILL);
        export.process.wait();
        // The second would first release the claim.
        for flags in ["", "--read-only"] {
            export.succeed(&wrong, flags).wait().exited(1).logged(". Check --target, --tenant");
        }
        export.succeed(&rig, "").prints("ready");
        export.process.stop().exited(0);
    }
}

#[test]
fn an_export_that_has_served_another_volume_has_its_old_claim_again_while_it_keeps_its_state() {
    for signal in ENDS {
        let mut rig = Rig::new(FILE);
        let mut export = Export::new(&rig, "");
        for (end, volume) in [(Signal::KILL, OTHER_FILE), (signal, FILE)] {
            export.process.prints("ready");
            export.process.signal(end);
            export.process.wait();
            replace_target(&mut rig, volume);
            export.succeed(&rig, "--start-afresh");
        }
        // A clean stop has removed the state file, and so the id.
        if signal == Signal::TERM {
            export.process.wait().exited(1).logged("claimed").logged("--take-over");
            export.succeed(&rig, "--take-over");
        }
        export.process.prints("ready");
    }
}

#[test]
fn an_export_that_has_given_up_does_not_forget_that_by_a_restart() {
    let mut rig = Rig::new(MEMORY);
    let mut export = Export::new(&rig, "");
    let client = export.client();
    replace_target(&mut rig, MEMORY);
    assert_eq!(client.run(Request::write(0, b"late")), Err(EIO));
    export.process.stop().exited(1);
    export.assert_needs_flag(&rig, "", "given its volume up");
}

#[test]
#[ignore = "needs root: tests/scripts/verbs"]
fn as_root_a_volume_that_has_lost_unflushed_writes_is_refused() {
    let mut rig = Rig::with(Wire::Tcp, Folder::new(), FILE);
    let mut export = Export::new(&rig, "");
    let client = export.client();
    client.write(0, b"unflushed");
    export.process.signal(Signal::KILL);
    export.process.wait();
    rig.folder.choose_boot_id();
    rig.restart_target_under(REBOOTED, FILE);
    rig.contents();
    export.assert_needs_flag(&rig, "", "had not been flushed");
}

zcstore_harness::both_ways!(
    Shm,
    Tcp,
    [
        the_same_volume_is_served_again_and_let_go_once_the_client_has_left,
        a_volume_that_has_had_another_writer_is_refused,
    ]
);
