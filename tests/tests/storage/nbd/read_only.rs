//! An export that asks to write, of a volume that is or becomes read-only.

use rustix::process::Signal;

use super::Export;
use super::client::{EIO, EPERM, Request};
use crate::rig::Rig;

const WRITABLE: &str = "--backing-file disk.img";
const READ_ONLY: &str = "--backing-file disk.img --read-only";

#[test]
fn it_cannot_be_taken_over() {
    let rig = Rig::on_image(&[7; 4096], "--read-only");
    rig.run("nbd --socket socket --take-over").exited(1).logged("has taken nothing over");
    assert!(!rig.folder.names().iter().any(|name| name.ends_with(".state")));
}

#[test]
fn an_export_that_began_as_a_reader_goes_on_as_one() {
    let mut rig = Rig::on_image(&[7; 4096], "--read-only");
    let export = Export::new(&rig, "");
    let client = export.client();
    rig.restart_target(WRITABLE);
    assert_eq!(client.read(0, 1), Ok(vec![7]));
    assert_eq!(client.run(Request::write(0, b"x")), Err(EPERM));
}

#[test]
fn a_writer_that_comes_back_as_a_reader_never_reads_what_another_has_written() {
    let mut rig = Rig::on_image(&[7; 4096], "");
    let export = Export::new(&rig, "--io-timeout 1h");
    let client = export.client();
    rig.restart_target(READ_ONLY);
    assert_eq!(client.read(0, 1), Ok(vec![7]));
    rig.restart_target(WRITABLE);
    assert_eq!(client.read(0, 1), Ok(vec![7]));
    client.write(0, b"ours");

    // It must not hear of the take-over from its connection.
    export.process.freeze();
    rig.restart_relay();
    rig.folder.write("theirs", b"theirs");
    rig.run("put theirs --take-over").exited(0);
    rig.restart_target(READ_ONLY);
    export.process.signal(Signal::CONT);
    assert_eq!(client.read(0, 4), Err(EIO));
}
