//! Who may use an export, who cannot hold it up, and how it ends.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::process::Signal;
use zcstore_harness::{Backend, Stack, Wire};
use zcstore_volume::Tuning;

use super::Export;
use super::client::*;
use crate::rig::{Folder, MEMORY, MIB, Rig};

const LARGE: &str = "--memory 32M";

#[test]
fn a_writable_export_keeps_other_writers_out_while_it_runs() {
    let rig = Rig::new(MEMORY);
    let mut export = Export::new(&rig, "");
    export.client().write(0, b"mine");
    rig.run("get file --length 4 --allow-mixed").exited(0);
    assert_eq!(rig.folder.read("file"), b"mine");
    for writer in ["put file", "nbd --socket second", "nbd --socket second --shared"] {
        rig.run(writer).exited(1).logged("the volume is claimed");
    }
    export.process.signal(Signal::TERM);
    export.process.wait().exited(0);
    rig.run("put file").exited(0);
}

#[test]
fn a_read_only_export_refuses_every_change() {
    for (volume, flags) in [("", "--read-only"), ("--read-only", "")] {
        let rig = Rig::on_image(&[7; 4096], volume);
        let export = Export::new(&rig, flags);
        let client = export.client();
        let changes = [
            Request::write(0, b"x"),
            Request::new(TRIM, 0, 4096),
            Request::new(WRITE_ZEROES, 0, 9),
        ];
        assert_eq!(client.pipeline(&changes), [Err(EPERM), Err(EPERM), Err(EPERM)]);
        client.run(Request::new(FLUSH, 0, 0)).unwrap();
        assert_eq!(client.read(0, 4096), Ok(vec![7; 4096]));
        // It has claimed nothing.
        Export::new(&rig, "");
    }
}

#[test]
fn a_client_that_stalls_holds_up_no_other_and_the_export_sleeps() {
    let rig = Rig::new(LARGE);
    let export = Export::new(&rig, "--control-timeout 1h --io-timeout 1h");
    export.process.comes_to_rest();
    let _silent = (UnixStream::connect(export.socket()).unwrap(), export.haggle());
    let longest = Request::new(READ, 0, MAX_PAYLOAD);
    let stalls = [
        longest.encode(0)[..10].to_vec(),
        Request::new(WRITE, 0, MAX_PAYLOAD).encode(0),
        longest.encode(0).repeat(3),
        // Each is short, but lies across two blocks.
        Request::new(READ, 1, 4096).encode(0).repeat(3000),
    ];
    for stall in stalls {
        let stalled = export.client();
        stalled.0.send(&stall);
        export.process.comes_to_rest();
        assert!(export.client().run(longest.clone()).is_ok());
    }
}

#[test]
fn clients_that_stall_with_all_the_buffers_are_dropped() {
    let rig = Rig::new(LARGE);
    let export = Export::new(&rig, "--io-timeout 2s");
    let [idle, waiting, deaf, mute] = [(); 4].map(|()| export.client());
    deaf.send(&[Request::new(READ, 0, MAX_PAYLOAD)]);
    mute.send(&[Request::new(WRITE, 0, MAX_PAYLOAD)]);
    export.process.comes_to_rest();
    assert!(waiting.read(0, 8 * MIB).is_ok());
    export.process.logs("a client was dropped: it has stalled");
    assert_eq!(idle.read(0, 1), Ok(vec![0]));
}

#[test]
fn a_client_that_does_not_negotiate_is_dropped() {
    let rig = Rig::new(MEMORY);
    let export = Export::new(&rig, "--control-timeout 2s");
    let admitted = export.client();
    assert!(export.haggle().0.is_closed());
    export.process.logs("did not negotiate in time");
    assert_eq!(admitted.read(0, 1), Ok(vec![0]));
}

#[test]
fn a_signal_flushes_and_removes_the_socket() {
    let syncs = Arc::new(AtomicUsize::new(0));
    let counter = syncs.clone();
    let sync = Arc::new(move |_: &std::fs::File| {
        counter.fetch_add(1, Relaxed);
        Ok(())
    });
    let stack = Stack::on_file(Backend::plain(Wire::Shm), Tuning { sync, ..Tuning::default() });
    // A client that stalls must not cost the others their flush.
    for (signal, stall) in [(Signal::INT, 0), (Signal::TERM, 4096)] {
        let mut export = Export::on(&stack.channel, "");
        let client = export.client();
        client.write(0, b"unflushed");
        let stalled = export.client();
        stalled.send(&[Request::new(WRITE, 0, stall)]);
        export.process.comes_to_rest();
        export.process.signal(signal);
        export.process.wait().exited(0);
        assert_eq!(syncs.swap(0, Relaxed), 1);
        assert!(client.0.is_closed() && !export.socket().exists());
    }
}

#[test]
fn an_export_that_cannot_flush_or_release_at_the_end_says_so() {
    for (last, why) in [(FLUSH, "may stay claimed"), (READ, "not been flushed")] {
        let rig = Rig::new(crate::rig::FILE);
        let mut export = Export::new(&rig, "");
        let client = export.client();
        client.write(0, b"data");
        client.run(Request::new(last, 0, 0)).unwrap();
        rig.servers.relay.signal(Signal::KILL);
        export.process.logs("holding requests");
        export.process.signal(Signal::TERM);
        export.process.wait().exited(1).logged(why);
    }
}

#[test]
fn a_killed_export_is_replaced_at_once() {
    let rig = Rig::new(MEMORY);
    let mut export = Export::new(&rig, "");
    for round in 0..10 {
        export.client().write(round, b"x");
        export.process.signal(Signal::KILL);
        let next = Export::start(&export.folder, rig.servers.relay.client_flags(), "");
        next.prints("ready");
        export.process = next;
    }
    assert_eq!(export.client().read(0, 10).unwrap(), b"xxxxxxxxxx");
}

#[test]
fn a_live_socket_and_a_file_are_left_alone() {
    let rig = Rig::new(MEMORY);
    let refusal = |folder| {
        Export::start(folder, rig.servers.relay.client_flags(), "--read-only").wait().exited(1)
    };
    let (export, folder) = (Export::new(&rig, ""), Folder::new());
    refusal(&export.folder).logged("is in use");
    assert_eq!(export.client().read(0, 1), Ok(vec![0]));

    folder.write("socket", b"precious");
    refusal(&folder).logged("is no socket");
    assert_eq!(folder.read("socket"), b"precious");
}

#[test]
fn an_export_that_stops_while_its_target_is_frozen_fails_only_if_it_loses_something() {
    let cases = [
        ("--read-only", false, 0, ""),
        ("--shared", false, 0, ""),
        ("--shared", true, 1, "not been flushed"),
        ("", false, 1, "may stay claimed"),
    ];
    let mut stopping = Vec::new();
    for route in [zcstore_harness::Wire::Shm.relayed(), zcstore_harness::Wire::Tcp.direct()] {
        for (flags, writes, status, why) in cases {
            let rig = Rig::on(route, crate::rig::FILE);
            let export = Export::new(&rig, flags);
            if writes {
                export.client().write(0, &[1; 4096]);
            }
            export.process.comes_to_rest();
            rig.servers.target.freeze();
            export.process.signal(Signal::TERM);
            stopping.push((export, rig, status, why));
        }
    }
    for (mut export, _rig, status, why) in stopping {
        export.process.wait().exited(status).logged(why);
    }
}
