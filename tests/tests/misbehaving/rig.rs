//! Real servers, with a well-behaved initiator on them that must notice nothing.

use rustix::process::Signal;
use zcstore_client::Buffer;
use zcstore_harness::{BlockingIo, Deployment, Process, Wire};

use crate::mock::{BLOCK, Lent};

/// So long that no server probes a mock's control link, or gives up on a step.
pub const PATIENT: &str = "--control-timeout 10m";

pub const CAPACITY: u64 = 32 << 20;

/// No sound request of a mock writes here.
const BYSTANDERS_BLOCK: u64 = CAPACITY - BLOCK as u64;
const CANARY: u8 = 0x5A;

pub struct Rig {
    bystander: BlockingIo,
    /// The bystander's region 0, which is the id that the mocks' requests name.
    canary: Buffer,
    written: u8,
    pub servers: Deployment,
}

impl Rig {
    pub fn new(wire: Wire) -> Self {
        zcstore_os::host::raise_descriptor_limit();
        let servers =
            Deployment::with_flags(wire, &format!("--capacity {CAPACITY} {PATIENT}"), PATIENT);
        let connection = servers.connect();
        let mut canary = connection.lend(1, Lent::BYTES).unwrap().remove(0);
        canary.fill(CANARY);
        let mut rig =
            Self { bystander: BlockingIo::new(connection, BLOCK), canary, written: 0, servers };
        rig.check();
        rig
    }

    /// Asserts that the bystander's connection works, and its block and its memory are its own.
    #[track_caller]
    pub fn check(&mut self) {
        assert_eq!(self.bystander.read(BYSTANDERS_BLOCK, BLOCK).unwrap(), [self.written; BLOCK]);
        self.written = self.written.wrapping_add(1);
        self.bystander.write(BYSTANDERS_BLOCK, &[self.written; BLOCK]).unwrap();
        assert!(self.canary.iter().all(|&byte| byte == CANARY));
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.check();
            assert_stops_cleanly(&mut self.servers.relay);
            assert_stops_cleanly(&mut self.servers.target);
        }
    }
}

/// A debug build outlives a worker's panic, so the log is read too.
pub fn assert_stops_cleanly(server: &mut Process) {
    server.signal(Signal::TERM);
    let log = server.wait().exited(0).stderr;
    assert!(!log.contains("panicked"), "{log}");
}
