//! An export on its servers, and a guest that uses it.

use std::path::PathBuf;

use rustix::process::Signal;
pub use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_S_IOERR as IO_ERROR, VIRTIO_BLK_S_OK as OK, VIRTIO_BLK_T_IN as READ,
    VIRTIO_BLK_T_OUT as WRITE,
};
use zcstore_harness::virtio::{Frontend, Inflight, Queue, Ram};
use zcstore_harness::{Process, Route};

use crate::rig::{Folder, Rig};

pub const QUEUE_SIZE: u16 = 128;

/// The guest's first region holds its queue, and data from here on.
pub const DATA: u64 = Queue::BYTES;
pub const RAM_BYTES: u64 = 4 << 20;

pub struct Export {
    pub process: Process,
    pub rig: Rig,
    pub flags: String,
    volume: String,
    /// For a socket whose path is short enough. A boot would empty it, so the state file is in the
    /// rig's folder.
    folder: Folder,
}

impl Export {
    pub fn new(route: impl Into<Route>, volume: &str, flags: &str) -> Self {
        let route = route.into();
        let wire = route.wire;
        let [target, client] = wire
            .target_and_client_devices()
            .map_or([wire.flags(), String::new()], |it| it.map(|it| format!("-d {it}")));
        let (volume, folder) = (format!("{volume} {target}"), Folder::under("/tmp"));
        let rig = Rig::with(route, Folder::new(), &volume);
        // An emulated guest is slow, so only a test that asks for a timeout meets one.
        let timeout = if flags.contains("--io-timeout") { "" } else { "--io-timeout 60s" };
        let flags = format!(
            "vhost --socket {} --metrics-port 0 {client} {timeout} {flags}",
            folder.path("socket").display()
        );
        let process = Process::spawn(&mut rig.tool(&flags));
        process.prints("ready");
        Self { process, rig, flags, volume, folder }
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path("socket")
    }

    pub fn has_state_file(&self) -> bool {
        self.state_file().is_some()
    }

    pub fn state_file(&self) -> Option<PathBuf> {
        let name = self.rig.folder.names().into_iter().find(|name| name.ends_with(".state"))?;
        Some(self.rig.folder.path(&name))
    }

    /// Starts a successor, which need not be ready yet. Returns how the predecessor has ended.
    pub fn replace(&mut self, signal: Signal) -> zcstore_harness::Ended {
        self.process.signal(signal);
        let ended = self.process.wait();
        self.start_successor();
        ended
    }

    pub fn start_successor(&mut self) {
        self.process = Process::spawn(&mut self.command());
    }

    pub fn command(&self) -> std::process::Command {
        self.rig.tool(&self.flags)
    }

    pub fn restart_target(&mut self) {
        self.rig.restart_target(&self.volume);
    }

    /// The value of `zcstore_export_NAME_total`.
    pub fn counter(&self, name: &str) -> u64 {
        self.process.metric(&format!("zcstore_export_{name}_total")).unwrap() as u64
    }
}

/// A guest with one queue, whose front end keeps an in-flight area as QEMU does.
pub struct Vm {
    pub frontend: Frontend,
    pub queue: Queue,
    pub ram: Ram,
    inflight: Inflight,
}

impl Vm {
    pub fn boot(export: &Export) -> Self {
        Self::boot_with(export, Ram::new(0, RAM_BYTES), &[])
    }

    /// `declined` are feature bits.
    pub fn boot_with(export: &Export, ram: Ram, declined: &[u32]) -> Self {
        let mut frontend = Frontend::connect(&export.socket(), declined);
        let (inflight, queue) =
            (frontend.new_inflight(2, QUEUE_SIZE), Queue::new(&ram, ram.start, QUEUE_SIZE));
        let mut vm = Self { frontend, queue, ram, inflight };
        vm.start();
        vm
    }

    pub fn start(&mut self) {
        self.frontend.set_inflight(&self.inflight);
        self.frontend.set_memory(&[&self.ram]);
        self.frontend.start(0, &mut self.queue);
    }

    pub fn reconnect(&mut self, export: &Export) {
        export.process.prints("ready");
        self.frontend = Frontend::connect(&export.socket(), &[]);
        self.start();
    }

    /// Returns how many requests the device has ever taken.
    pub fn stop(&mut self) -> u16 {
        vhost::VhostBackend::get_vring_base(&self.frontend.socket, 0).unwrap() as u16
    }

    /// Stops the device, and starts it with an empty queue.
    pub fn reboot(&mut self) {
        self.stop();
        self.inflight = self.frontend.new_inflight(2, QUEUE_SIZE);
        self.queue = Queue::new(&self.ram, self.ram.start, QUEUE_SIZE);
        self.start();
    }

    #[track_caller]
    pub fn write(&mut self, offset: u64, data: &[u8]) {
        self.ram.write(self.ram.start + DATA, data);
        assert_eq!(
            self.queue.run(WRITE, offset, &[(self.ram.start + DATA, data.len() as u32)]),
            OK
        );
    }

    #[track_caller]
    pub fn read(&mut self, offset: u64, length: usize) -> Vec<u8> {
        self.ram.write(self.ram.start + DATA, &vec![0xEE; length]);
        assert_eq!(self.queue.run(READ, offset, &[(self.ram.start + DATA, length as u32)]), OK);
        self.ram.read(self.ram.start + DATA, length)
    }

    /// Asserts that a block can be written from one address, and read back to another.
    #[track_caller]
    pub fn round_trip(&mut self, (from_ram, from): (&Ram, u64), (to_ram, to): (&Ram, u64)) {
        let data = fastrand::u64(..).to_le_bytes().repeat(512);
        from_ram.write(from, &data);
        assert_eq!(
            [self.queue.run(WRITE, 0, &[(from, 4096)]), self.queue.run(READ, 0, &[(to, 4096)])],
            [OK; 2]
        );
        assert_eq!(to_ram.read(to, 4096), data);
    }

    #[track_caller]
    pub fn assert_works(&mut self) {
        let ram = self.ram.clone();
        self.round_trip((&ram, ram.start + DATA), (&ram, ram.start + DATA + 4096));
    }
}
