//! A host whose export lets its guest migrate.

use std::path::PathBuf;

use rustix::process::Signal;
use tempfile::TempDir;
use zcstore_harness::{Process, tempdir};

use super::vm::{Backend, DATA, READ, Vm};

pub struct Host {
    pub export: Process,
    flags: String,
    folder: TempDir,
}

impl Host {
    /// `route` are the flags that lead to the volume.
    pub fn new(route: &str) -> Self {
        let folder = tempdir().unwrap();
        let flags = format!(
            "vhost --migratable --socket {0}/socket --state {0}/state --metrics-port 0 --io-timeout 60s {route}",
            folder.path().display()
        );
        let export = Process::start("zcstore", flags.split_whitespace());
        export.prints("ready");
        Self { export, flags, folder }
    }

    pub fn restart(&mut self) {
        self.export.signal(Signal::KILL);
        self.export.wait();
        self.start();
    }

    pub fn start(&mut self) {
        self.export = Process::start("zcstore", self.flags.split_whitespace());
        self.export.prints("ready");
    }

    pub fn has_state_file(&self) -> bool {
        self.folder.path().join("state").exists()
    }

    /// Has the guest read, and asserts that the export gives this reason for leaving that unanswered.
    #[track_caller]
    pub fn assert_holds(&self, vm: &mut Vm, reason: &str) {
        vm.queue.submit(READ, 0, &[(DATA, 512)]);
        vm.queue.publish();
        self.export.logs(reason);
        assert_eq!(self.export.metric("zcstore_export_waiting_for_claim"), Some(1.0));
        assert!(!vm.queue.has_answer());
    }
}

impl Backend for Host {
    fn ready_socket(&self) -> PathBuf {
        self.folder.path().join("socket")
    }
}
