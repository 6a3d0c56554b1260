//! A guest with one queue, whose front end keeps an in-flight area as QEMU does.

use std::path::Path;

pub use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_S_OK as OK, VIRTIO_BLK_T_IN as READ, VIRTIO_BLK_T_OUT as WRITE,
};
use zcstore_harness::virtio::{Frontend, Inflight, Queue, Ram};

const QUEUE_SIZE: u16 = 128;

/// The guest's memory holds its queue, and data from here on.
pub const DATA: u64 = Queue::BYTES;

pub struct Vm {
    pub queue: Queue,
    pub ram: Ram,
    frontend: Frontend,
    inflight: Inflight,
}

impl Vm {
    pub fn boot(socket: &Path) -> Self {
        let (mut frontend, ram) = (Frontend::connect(socket, &[]), Ram::new(0, 4 << 20));
        let inflight = frontend.new_inflight(1, QUEUE_SIZE);
        let mut vm = Self { queue: Queue::new(&ram, 0, QUEUE_SIZE), ram, frontend, inflight };
        vm.start();
        vm
    }

    /// QEMU refuses a back end that lacks a feature of its predecessor.
    pub fn reconnect(&mut self, socket: &Path) {
        let offered = self.frontend.offered;
        self.frontend = Frontend::connect(socket, &[]);
        assert_eq!(offered & !self.frontend.offered, 0, "these features have gone");
        self.start();
    }

    fn start(&mut self) {
        self.frontend.set_inflight(&self.inflight);
        self.frontend.set_memory(&[&self.ram]);
        self.frontend.start(0, &mut self.queue);
    }

    #[track_caller]
    pub fn read(&mut self, offset: u64, length: usize) -> Vec<u8> {
        self.ram.write(DATA, &vec![0xEE; length]);
        assert_eq!(self.queue.run(READ, offset, &[(DATA, length as u32)]), OK);
        self.ram.read(DATA, length)
    }
}
