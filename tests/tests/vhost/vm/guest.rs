//! A guest with one queue, whose front end keeps an in-flight area as QEMU does.

use std::path::PathBuf;

pub use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_S_IOERR as IO_ERROR, VIRTIO_BLK_S_OK as OK, VIRTIO_BLK_T_IN as READ,
    VIRTIO_BLK_T_OUT as WRITE,
};
use zcstore_harness::virtio::{Frontend, Inflight, Queue, Ram};

pub const QUEUE_SIZE: u16 = 128;

/// The guest's first region holds its queue, and data from here on.
pub const DATA: u64 = Queue::BYTES;
pub const RAM_BYTES: u64 = 4 << 20;

/// What a guest connects to.
pub trait Backend {
    /// The path of its socket, once it listens there.
    fn ready_socket(&self) -> PathBuf;
}

impl Backend for PathBuf {
    fn ready_socket(&self) -> PathBuf {
        self.clone()
    }
}

pub struct Vm {
    pub frontend: Frontend,
    pub queue: Queue,
    pub ram: Ram,
    inflight: Inflight,
}

/// All of a guest that migrates, or goes into a file.
pub struct Saved {
    pub memory: Vec<u8>,
    queue: Queue,
    pub base: u16,
}

impl Saved {
    /// One from another process, which has made one request.
    pub fn after_one_write(memory: Vec<u8>) -> Self {
        let ram = Ram::new(0, RAM_BYTES);
        let mut queue = Queue::new(&ram, 0, QUEUE_SIZE);
        queue.submit(WRITE, 0, &[]);
        queue.publish();
        ram.write(0, &memory);
        queue.reap().unwrap();
        Self { memory, queue, base: 1 }
    }

    /// Starts it under a new front end.
    pub fn restore(&self, export: &impl Backend) -> Vm {
        let (ram, mut frontend) =
            (Ram::new(0, RAM_BYTES), Frontend::connect(&export.ready_socket(), &[]));
        ram.write(0, &self.memory);
        let inflight = frontend.new_inflight(2, QUEUE_SIZE);
        let mut vm = Vm { frontend, queue: self.queue.copy_to(&ram), ram, inflight };
        vm.resume(self.base);
        vm
    }
}

impl Vm {
    pub fn boot(export: &impl Backend) -> Self {
        Self::boot_with(export, Ram::new(0, RAM_BYTES), &[])
    }

    /// `declined` are feature bits.
    pub fn boot_with(export: &impl Backend, ram: Ram, declined: &[u32]) -> Self {
        let mut frontend = Frontend::connect(&export.ready_socket(), declined);
        let (inflight, queue) =
            (frontend.new_inflight(2, QUEUE_SIZE), Queue::new(&ram, ram.start, QUEUE_SIZE));
        let mut vm = Self { frontend, queue, ram, inflight };
        vm.start();
        vm
    }

    pub fn start(&mut self) {
        self.resume(self.queue.used_index());
    }

    /// QEMU refuses a back end that lacks a feature of its predecessor.
    pub fn reconnect(&mut self, export: &impl Backend) {
        let offered = self.frontend.offered;
        self.frontend = Frontend::connect(&export.ready_socket(), &[]);
        assert_eq!(offered & !self.frontend.offered, 0, "these features have gone");
        self.start();
    }

    /// Returns how many requests the device has ever taken.
    pub fn stop(&mut self) -> u16 {
        vhost::VhostBackend::get_vring_base(&self.frontend.socket, 0).unwrap() as u16
    }

    pub fn resume(&mut self, base: u16) {
        self.frontend.set_inflight(&self.inflight);
        self.frontend.set_memory(&[&self.ram]);
        self.frontend.start_at(0, &mut self.queue, base);
    }

    /// Stops the device, and copies the guest.
    pub fn save(&mut self) -> Saved {
        let base = self.stop();
        self.copy(base)
    }

    pub fn copy(&self, base: u16) -> Saved {
        Saved {
            memory: self.ram.read(0, RAM_BYTES as usize),
            queue: self.queue.copy_to(&self.ram),
            base,
        }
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
