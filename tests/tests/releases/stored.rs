//! Claims, evictions and state files that the release's programs wrote keep their meaning.

use std::fs;

use rustix::process::Signal;
use zcstore_harness::Wire;

use crate::exports::assert_gives_up;
use crate::rig::Release::{New, Old};
use crate::rig::{FILE, Folder, Mix, Release, Rig, Role, assert_fails, end};

/// Where a state file has its version.
const VERSION_OFFSET: usize = 16;

/// Where the target keeps its records.
#[derive(Clone, Copy)]
enum Store {
    Attributes,
    StateFolder,
}

macro_rules! in_either_store {
    ($tests:tt) => {
        zcstore_harness::suite!(
            attributes,
            Store::Attributes,
            [ignore = "needs a release: tests/scripts/releases"],
            $tests
        );
        zcstore_harness::suite!(
            state_folder,
            Store::StateFolder,
            [ignore = "needs a release: tests/scripts/releases"],
            $tests
        );
    };
}

in_either_store!([
    the_holder_of_a_claim_resumes_and_the_client_that_it_replaced_does_not,
    a_shared_writer_resumes_unless_the_volume_was_taken_over,
    the_claim_of_a_client_that_is_gone_keeps_nobody_out,
    an_evicted_client_stays_out,
]);

fn old_servers(store: Store) -> Rig {
    let folder = match store {
        Store::Attributes => Folder::new(),
        Store::StateFolder => Folder::without_attributes(),
    };
    let flags = format!("{FILE} --state-dir records --admin-socket admin");
    Rig::with(Mix::only(Old), Wire::Tcp, folder, &flags, "")
}

/// Checks first that the old target has its claim where the test means it to be.
#[track_caller]
fn upgrade_servers(rig: &mut Rig, store: Store) {
    let mut files = fs::read_dir(rig.folder.path("records")).into_iter().flatten();
    let is_in_folder =
        files.any(|file| file.unwrap().file_name().to_string_lossy().starts_with("claim-"));
    assert_eq!(is_in_folder, matches!(store, Store::StateFolder));
    rig.replace(Role::Target, Signal::KILL, New);
    rig.replace(Role::Relay, Signal::KILL, New);
}

fn the_holder_of_a_claim_resumes_and_the_client_that_it_replaced_does_not(store: Store) {
    let mut rig = old_servers(store);
    let (mut replaced, client) = rig.export(Old, "replaced", "");
    client.write(0, b"gone");
    end(&mut replaced, Signal::KILL);
    let (mut holder, client) = rig.export(Old, "holder", "--take-over");
    client.write(0, b"ours");
    end(&mut holder, Signal::KILL);
    upgrade_servers(&mut rig, store);

    // A vhost export that may have a guest does not start afresh.
    let resume = |socket| rig.client(New, "zcstore", &format!("vhost --socket {socket}"));
    assert_fails(resume("replaced"), 1, "take the volume over");
    resume("holder").prints("ready");
}

fn a_shared_writer_resumes_unless_the_volume_was_taken_over(store: Store) {
    let mut rig = old_servers(store);
    let (before, before_client) = rig.export(Old, "before", "--shared");
    before_client.write(0, b"gone");
    before.freeze();
    // So that it does not hear of the take-over.
    rig.replace(Role::Relay, Signal::KILL, Old);
    end(&mut rig.export(Old, "holder", "--take-over").0, Signal::TERM);
    let (after, after_client) = rig.export(Old, "after", "--shared");
    after_client.write(0, b"ours");
    after.freeze();
    upgrade_servers(&mut rig, store);

    before.signal(Signal::CONT);
    assert_gives_up(&before, &before_client);
    after.signal(Signal::CONT);
    assert_eq!(after_client.read(0, 4).unwrap(), b"ours");
    after_client.write(0, b"more");
}

/// An old claim does not say whether its client still wants it.
fn the_claim_of_a_client_that_is_gone_keeps_nobody_out(store: Store) {
    for writer in Release::BOTH {
        let mut rig = old_servers(store);
        let (export, client) = rig.export(Old, "socket", "");
        client.write(0, b"ours");
        export.freeze();
        upgrade_servers(&mut rig, store);
        rig.folder.write("data", "theirs");
        rig.tool(writer, "put data");
        export.signal(Signal::CONT);
        assert_gives_up(&export, &client);
    }
}

fn an_evicted_client_stays_out(store: Store) {
    let mut rig = old_servers(store);
    let (mut export, client) = rig.export(Old, "socket", "");
    client.write(0, b"ours");
    // It must not hear of the eviction, or its own state file would keep it out.
    export.freeze();
    rig.folder.run(Old, "zcstore", "admin --socket admin evict 1");
    end(&mut export, Signal::KILL);
    upgrade_servers(&mut rig, store);
    for release in [Old, New] {
        fs::copy(rig.folder.path("socket.state"), rig.folder.path(&format!("{release:?}.state")))
            .unwrap();
        let flags = format!("nbd --socket {release:?} --take-over");
        assert_fails(rig.client(release, "zcstore", &flags), 1, "evicted");
    }
}

#[test]
#[ignore = "needs a release: tests/scripts/releases"]
fn a_state_file_that_records_an_eviction_keeps_its_client_out() {
    let mut rig = old_servers(Store::Attributes);
    let (mut export, _client) = rig.export(Old, "socket", "");
    rig.folder.run(Old, "zcstore", "admin --socket admin evict 1");
    export.logs("evicted");
    end(&mut export, Signal::KILL);
    // Only the state file is left to know.
    rustix::fs::removexattr(rig.folder.path("disk.img"), "user.zcstore.evicted").unwrap();
    upgrade_servers(&mut rig, Store::Attributes);
    assert_fails(rig.client(New, "zcstore", "nbd --socket socket"), 1, "evicted");
}

#[test]
#[ignore = "needs a release: tests/scripts/releases"]
fn a_state_file_is_rewritten_with_the_same_client_where_it_outlasts_a_reboot() {
    for is_named in [false, true] {
        let mut rig = old_servers(Store::Attributes);
        // This is no place for a state file.
        let sockets = zcstore_harness::tempdir_in("/tmp").unwrap();
        let socket = sockets.path().join("socket").display().to_string();
        let named = rig.folder.state.path().join("named.state");
        let (old, flags) = match is_named {
            true => (named.clone(), format!("--state {}", named.display())),
            false => (sockets.path().join("socket.state"), String::new()),
        };
        let (mut export, client) = rig.export(Old, &socket, &flags);
        client.write(0, b"ours");
        end(&mut export, Signal::KILL);
        assert_eq!(fs::read(&old).unwrap()[VERSION_OFFSET], 1);
        let old_client = claim(&rig).split(' ').nth(3).unwrap().to_owned();
        upgrade_servers(&mut rig, Store::Attributes);

        let (_export, client) = rig.export(New, &socket, &flags);
        assert_eq!(client.read(0, 4).unwrap(), b"ours");
        assert!(claim(&rig).starts_with("zcstore-claim-2 ") && claim(&rig).contains(&old_client));
        let new = fs::read_dir(&rig.folder.state).unwrap().next().unwrap().unwrap().path();
        assert_eq!((fs::read(new).unwrap()[VERSION_OFFSET], old.exists()), (2, is_named));
    }
}

/// The text of the volume's stored claim.
fn claim(rig: &Rig) -> String {
    let (path, mut bytes) = (rig.folder.path("disk.img"), [0; 4096]);
    let length = rustix::fs::getxattr(path, "user.zcstore.claim", &mut bytes).unwrap();
    String::from_utf8_lossy(&bytes[..length]).into()
}
