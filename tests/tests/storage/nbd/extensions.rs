//! Structured replies, `base:allocation` and fast zero.

use super::Export;
use super::client::{Client, EINVAL, NO_HOLE, READ, REP_ACK, Request, WRITE_ZEROES};
use crate::rig::{CAPACITY, FILE, Folder, MEMORY, Rig};

const OPT_STRUCTURED_REPLY: u32 = 8;
const OPT_LIST_META_CONTEXT: u32 = 9;
const OPT_SET_META_CONTEXT: u32 = 10;
const REP_META_CONTEXT: u32 = 4;
const ERR_INVALID: u32 = 0x8000_0003;
const ERR_UNKNOWN: u32 = 0x8000_0006;
const BLOCK_STATUS: u16 = 7;
const DF: u16 = 4;
const REQ_ONE: u16 = 8;
const FAST_ZERO: u16 = 16;
const ENOTSUP: u32 = 95;

fn queries(name: &str, queries: &[&str]) -> Vec<u8> {
    let string = |text: &&str| [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat();
    [
        string(&name),
        (queries.len() as u32).to_be_bytes().into(),
        queries.iter().flat_map(string).collect(),
    ]
    .concat()
}

/// A client that has selected these contexts.
fn structured(export: &Export, contexts: &[&str]) -> Client {
    let haggler = export.haggle();
    assert_eq!(haggler.ask(OPT_STRUCTURED_REPLY, &[]), [(REP_ACK, vec![])]);
    haggler.ask(OPT_SET_META_CONTEXT, &queries("", &["base:allocation"]));
    haggler.ask(OPT_SET_META_CONTEXT, &queries("", contexts));
    haggler.go()
}

/// The type and the payload of a reply that is one chunk.
fn chunk(client: &Client, request: Request) -> (u16, Vec<u8>) {
    client.0.send(&request.encode(7));
    assert_eq!(client.0.take(6), [0x66, 0x8E, 0x33, 0xEF, 0, 1]);
    let kind = u16::from_be_bytes(client.0.take(2).try_into().unwrap());
    assert_eq!(client.0.take(8), 7_u64.to_be_bytes());
    (kind, client.0.take(u32::from_be_bytes(client.0.take(4).try_into().unwrap()) as usize))
}

fn error(number: u32) -> (u16, Vec<u8>) {
    (0x8001, [&number.to_be_bytes()[..], &[0; 2]].concat())
}

fn status(words: &[usize]) -> (u16, Vec<u8>) {
    (5, [1].iter().chain(words).flat_map(|&it| (it as u32).to_be_bytes()).collect())
}

#[test]
fn only_base_allocation_is_listed_and_selected() {
    let rig = Rig::new(MEMORY);
    let export = Export::new(&rig, "");
    let haggler = export.haggle();
    let kinds =
        |option, data: &[u8]| Vec::from_iter(haggler.ask(option, data).into_iter().map(|it| it.0));
    assert_eq!(kinds(OPT_SET_META_CONTEXT, &queries("", &["base:allocation"])), [ERR_INVALID]);
    assert_eq!(kinds(OPT_STRUCTURED_REPLY, &[0]), [ERR_INVALID]);
    assert_eq!(kinds(OPT_STRUCTURED_REPLY, &[]), [REP_ACK]);
    for asked in [&[][..], &["base:"], &["qemu:x", "base:allocation"]] {
        assert_eq!(
            haggler.ask(OPT_LIST_META_CONTEXT, &queries("", asked)),
            [(REP_META_CONTEXT, b"\0\0\0\0base:allocation".into()), (REP_ACK, vec![])]
        );
    }
    for asked in [&[][..], &["base:"], &["qemu:allocation-depth"]] {
        assert_eq!(kinds(OPT_SET_META_CONTEXT, &queries("", asked)), [REP_ACK]);
    }
    assert_eq!(kinds(OPT_SET_META_CONTEXT, &queries("other", &[])), [ERR_UNKNOWN]);
    assert_eq!(kinds(OPT_SET_META_CONTEXT, &[0, 0, 0, 0, 255, 255, 255, 255]), [ERR_INVALID]);
}

#[test]
fn reads_and_their_errors_are_chunks_once_that_is_negotiated() {
    let rig = Rig::new(MEMORY);
    let export = Export::new(&rig, "");
    let client = structured(&export, &[]);
    client.write(5, b"abc");
    assert_eq!(
        chunk(&client, Request::new(READ, 4, 5).with(DF)),
        (1, [&4_u64.to_be_bytes()[..], b"\0abc\0"].concat())
    );
    assert_eq!(chunk(&client, Request::new(READ, 4, 0)), (0, vec![]));
    assert_eq!(chunk(&client, Request::new(READ, CAPACITY, 1)), error(EINVAL));
    // The second selection has replaced the first.
    assert_eq!(client.run(Request::new(BLOCK_STATUS, 0, 1)), Err(EINVAL));
    assert_eq!(export.client().run(Request::new(READ, 0, 1).with(DF)), Err(EINVAL));
}

#[test]
fn block_status_tells_holes_from_data_through_a_restart() {
    let mut rig = Rig::new(FILE);
    let export = Export::new(&rig, "");
    let client = structured(&export, &["base:allocation"]);
    client.write(8192, &[1; 8192]);
    rig.restart_target(FILE);
    let all = Request::new(BLOCK_STATUS, 1, CAPACITY - 1);
    chunk(&client, Request::new(READ, 0, 1));
    assert_eq!(chunk(&client, all.clone()), status(&[8191, 3, 8192, 0, CAPACITY - 16_384, 3]));
    assert_eq!(chunk(&client, all.clone().with(REQ_ONE)), status(&[8191, 3]));
    client.run(Request::new(WRITE_ZEROES, 8192, 8192).with(FAST_ZERO)).unwrap();
    assert_eq!(chunk(&client, all), status(&[CAPACITY - 1, 3]));
    for (offset, length) in [(0, 0), (1, CAPACITY)] {
        assert_eq!(chunk(&client, Request::new(BLOCK_STATUS, offset, length)), error(EINVAL));
    }
}

#[test]
fn a_hole_that_any_writer_has_filled_is_data_at_once() {
    for flags in ["", "--shared", "--read-only"] {
        let rig = Rig::new(FILE);
        let export = Export::new(&rig, flags);
        let (client, first) = (
            structured(&export, &["base:allocation"]),
            Request::new(BLOCK_STATUS, 0, 8192).with(REQ_ONE),
        );
        assert_eq!(chunk(&client, first.clone()), status(&[8192, 3]));
        assert_eq!(chunk(&client, Request::new(BLOCK_STATUS, 5, 7).with(REQ_ONE)), status(&[7, 3]));
        match flags {
            "" => export.client().write(0, &[1; 4096]),
            _ => rig.volume().write_at(&[1; 4096], 0).unwrap(),
        }
        assert_eq!(chunk(&client, first), status(&[4096, 0]), "{flags}");
    }
}

#[test]
fn a_range_that_is_being_written_is_not_called_a_hole() {
    let rig = Rig::new(FILE);
    let export = Export::new(&rig, "");
    let client = structured(&export, &["base:allocation"]);
    rig.servers.target.freeze();
    client.send(&[Request::write(4096, &[1; 4096])]);
    assert_eq!(chunk(&client, Request::new(BLOCK_STATUS, 0, 8192)), status(&[8192, 0]));
    rig.servers.target.signal(rustix::process::Signal::CONT);
}

/// tmpfs can punch a hole, and cannot zero a range in place.
#[test]
fn a_fast_zero_that_would_be_slow_fails_and_changes_nothing() {
    let rig =
        Rig::with(zcstore_harness::Wire::Shm, Folder::under("/dev/shm"), crate::rig::VOLATILE_FILE);
    let export = Export::new(&rig, "");
    let (client, zero) = (export.client(), Request::new(WRITE_ZEROES, 0, 4096));
    client.write(0, &[1; 4096]);
    assert_eq!(client.run(zero.clone().with(FAST_ZERO | NO_HOLE)), Err(ENOTSUP));
    assert_eq!(client.read(0, 4096), Ok(vec![1; 4096]));
    client.run(zero.with(NO_HOLE)).unwrap();
    assert_eq!(client.read(0, 4096), Ok(vec![0; 4096]));
    rig.servers.target.logs("it is on tmpfs");
    assert!(!rig.servers.target.log().contains("failed"));
}
