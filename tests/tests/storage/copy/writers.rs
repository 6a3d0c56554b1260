//! `zcstore get` copies one state of the volume, or fails.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::process::{Child, Stdio};

use rustix::process::Signal;
use zcstore_client::Access;
use zcstore_harness::{Process, Wire, noise};

use crate::rig::{CAPACITY, FILE, Folder, Rig};

/// A `get` that has started, and cannot end before its output is read.
struct UnfinishedGet(Child);

impl UnfinishedGet {
    fn start(rig: &Rig, flags: &str) -> Self {
        let mut command = rig.tool(&format!("get - {flags}"));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        Self(child)
    }

    /// Whether it succeeds. Only then is its output complete.
    #[track_caller]
    fn succeeds(self) -> bool {
        let output = self.0.wait_with_output().unwrap();
        let (has_succeeded, log) = (output.status.success(), String::from_utf8(output.stderr));
        assert_eq!(output.stdout.len() + 1 == CAPACITY, has_succeeded, "{log:?}");
        assert!(has_succeeded || log.as_ref().unwrap().contains("during the copy"), "{log:?}");
        has_succeeded
    }
}

fn rig() -> Rig {
    let rig = Rig::on_image(&noise(1, CAPACITY), "");
    rig.folder.write("block", &[1; 4096]);
    rig
}

#[test]
fn a_volume_with_a_writer_is_refused_unless_a_mix_will_do() {
    let rig = rig();
    for access in [Access::ReadWrite, Access::Exclusive] {
        let writer = rig.connect(access);
        rig.run("get out").exited(1).logged("has a writer").logged("--allow-mixed");
        assert!(!rig.folder.path("out").exists());
        rig.run("get mixed --allow-mixed").exited(0);
        writer.close().unwrap();
    }
    let _reader = rig.connect(Access::ReadOnly);
    rig.run("get out").exited(0);
}

#[test]
fn a_claim_whose_holder_is_away_counts_as_a_writer() {
    let rig = rig();
    let mut export = Process::spawn(&mut rig.tool("nbd --socket socket"));
    export.prints("ready");
    export.signal(Signal::KILL);
    export.wait();
    rig.run("get out").exited(1).logged("is away").logged("admin release");
}

#[test]
fn a_writer_that_comes_and_goes_is_let_in_and_fails_the_copy() {
    let mut rig = rig();
    let upsets: [fn(&mut Rig); 3] = [|_| (), Rig::restart_relay, |rig| rig.restart_target(FILE)];
    for upset in upsets {
        // The second shared writer is in the generation of the first.
        for put in ["put block", "put block --shared", "put block --shared"] {
            let get = UnfinishedGet::start(&rig, "");
            rig.run(put).exited(0);
            upset(&mut rig);
            assert!(!get.succeeds(), "{put}");
        }
    }
    let get = UnfinishedGet::start(&rig, "--allow-mixed");
    rig.run("put block").exited(0);
    assert!(get.succeeds());
}

#[test]
fn a_target_that_serves_one_client_serves_a_whole_copy() {
    let mut rig = Rig::on_image(&noise(1, CAPACITY), "--once");
    rig.run("get out").exited(0);
    rig.servers.target.wait().exited(0);
}

#[test]
fn readers_and_restarts_do_not_fail_the_copy() {
    let mut rig = rig();
    for put in ["put block", "put block --shared"] {
        rig.run(put).exited(0);
        let get = UnfinishedGet::start(&rig, "");
        rig.run("get other").exited(0);
        rig.restart_target(FILE);
        rig.restart_relay();
        assert!(get.succeeds(), "{put}");
    }
}

#[test]
fn a_file_that_is_changed_while_its_target_is_stopped_fails_the_copy() {
    let folder = Folder::new();
    let file = File::create(folder.path("disk.img")).unwrap();
    file.write_all_at(&noise(1, CAPACITY - 8192), 8192).unwrap();
    let mut rig = Rig::with(Wire::Shm, folder, FILE);
    // Zeros that stop being a hole are no change.
    for (byte, is_the_same) in [(0, true), (1, false)] {
        let get = UnfinishedGet::start(&rig, "");
        rig.servers.target.freeze();
        file.write_all_at(&[byte], 0).unwrap();
        rig.restart_target(FILE);
        assert_eq!(get.succeeds(), is_the_same);
    }
}
