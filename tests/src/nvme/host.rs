//! A host, and its controllers.

use super::{Command, Digests, Outcome, Queue, status};
use crate::wait_for;

/// The subsystem that lists the others.
pub const DISCOVERY: &str = "nqn.2014-08.org.nvmexpress.discovery";

const SHUT_DOWN: u32 = 1 << 14;
/// As often as Linux sends a command again.
const RETRIES: u16 = 5;

/// What a host connects with.
#[derive(Clone, Debug)]
pub struct Host {
    /// Its name.
    pub nqn: String,
    /// For all its queues.
    pub digests: Digests,
    /// 0 for none.
    pub keep_alive_ms: u32,
}

/// A controller with one I/O queue. Dropping it is what a host's crash does.
pub struct Controller {
    /// Its id.
    pub id: u16,
    /// Its admin queue.
    pub admin: Queue,
    /// Its I/O queue.
    pub io: Queue,
    /// The size of its namespace's blocks.
    pub block_bytes: usize,
}

fn text(field: &[u8]) -> String {
    String::from_utf8_lossy(field).trim_end_matches([' ', '\0']).into()
}

impl Host {
    /// One whose NQN ends in this name.
    pub fn new(name: &str) -> Self {
        Self {
            nqn: format!("nqn.2014-08.org.example:{name}"),
            digests: Digests(false),
            keep_alive_ms: 0,
        }
    }

    /// A queue that has been greeted.
    pub fn dial(&self, address: &str) -> Queue {
        Queue::dial(address, self.digests).greet().expect("the target has hung up")
    }

    /// The command that makes a controller.
    pub fn connect_command(&self, subsystem: &str) -> Command {
        Command::connect(&self.nqn, subsystem, u16::MAX, 0, self.keep_alive_ms)
    }

    /// Makes and enables a controller, and returns its id, or how its Connect command has ended.
    pub fn enable(&self, admin: &mut Queue, subsystem: &str) -> Result<u16, Outcome> {
        let connected =
            admin.call(&self.connect_command(subsystem)).expect("the target has hung up");
        if connected.status != 0 {
            return Err(connected);
        }
        admin.expect(&Command::configure(1));
        Ok(connected.result as u16)
    }

    /// Each entry of a discovery controller's log: the subsystem, and its address.
    pub fn list(admin: &mut Queue) -> Vec<(String, String)> {
        let header = admin.expect(&Command::log(0x70, 0, 1024)).data;
        let entry = |index: u32| {
            let entry = admin.expect(&Command::log(0x70, 1024 * (index + 1), 1024)).data;
            (text(&entry[256..512]), format!("{}:{}", text(&entry[512..768]), text(&entry[32..64])))
        };
        (0..u32::from_le_bytes(*header[8..].first_chunk().unwrap())).map(entry).collect()
    }

    /// The same for a new one.
    pub fn discover(&self, address: &str) -> Vec<(String, String)> {
        let mut admin = self.dial(address);
        self.enable(&mut admin, DISCOVERY).unwrap();
        Self::list(&mut admin)
    }

    /// The subsystem of the volume with this name, once there is one.
    pub fn find(&self, address: &str, volume: &str) -> String {
        let is_it = |subsystem: &String| subsystem.contains(&format!(":{volume}:"));
        wait_for("a subsystem", || {
            self.discover(address).into_iter().map(|entry| entry.0).find(is_it)
        })
    }

    /// Connects a controller and its I/O queue.
    pub fn connect(&self, address: &str, subsystem: &str) -> Result<Controller, Outcome> {
        self.connect_by(|| self.dial(address), subsystem)
    }

    /// The same on queues of any kind.
    pub fn connect_by(
        &self,
        mut dial: impl FnMut() -> Queue,
        subsystem: &str,
    ) -> Result<Controller, Outcome> {
        let mut admin = dial();
        let id = self.enable(&mut admin, subsystem)?;
        let block_bytes = 1 << admin.expect(&Command::identify(0, 1)).data[130];
        let mut io = dial();
        io.expect(&Command::connect(&self.nqn, subsystem, id, 1, 0));
        Ok(Controller { id, admin, io, block_bytes })
    }

    /// The status with which it is refused.
    #[track_caller]
    pub fn refusal(&self, address: &str, subsystem: &str) -> u16 {
        self.connect(address, subsystem).err().expect("the host has been admitted").status
    }
}

impl Controller {
    /// Runs an I/O command, and repeats it when asked to, with the ids that Linux would use.
    #[track_caller]
    pub fn run(&mut self, command: &Command) -> Option<Outcome> {
        let tag = fastrand::u16(1..64);
        for generation in 0..RETRIES {
            self.io.submit(command, generation << 12 | tag);
            let outcome = self.io.finish()?;
            if outcome.status != status::TRANSIENT_TRANSPORT_ERROR {
                return Some(outcome);
            }
        }
        panic!("the target has sent a command back too often");
    }

    /// The status of a write at a byte offset, unless the target hangs up.
    #[track_caller]
    pub fn try_write(&mut self, offset: usize, data: &[u8]) -> Option<u16> {
        let command = Command::write((offset / self.block_bytes) as u64, data, self.block_bytes);
        self.run(&command).map(|outcome| outcome.status)
    }

    /// A write that has to succeed.
    #[track_caller]
    pub fn write(&mut self, offset: usize, data: &[u8]) {
        assert_eq!(self.try_write(offset, data), Some(0));
    }

    /// A read that has to.
    #[track_caller]
    pub fn read(&mut self, offset: usize, bytes: usize) -> Vec<u8> {
        self.io
            .expect(&Command::read((offset / self.block_bytes) as u64, bytes, self.block_bytes))
            .data
    }

    /// The size of its namespace.
    pub fn bytes(&mut self) -> u64 {
        let namespace = self.admin.expect(&Command::identify(0, 1)).data;
        u64::from_le_bytes(*namespace.first_chunk().unwrap()) * self.block_bytes as u64
    }

    /// Whether its ANA state is "optimized".
    pub fn is_optimized(&mut self) -> bool {
        self.admin.expect(&Command::log(0x0C, 0, 64)).data[32] == 1
    }

    /// Waits until the target has hung up on both its queues.
    #[track_caller]
    pub fn assert_ends(mut self) {
        assert!(self.admin.next_pdu().is_none() && self.io.next_pdu().is_none());
    }

    /// Does what `nvme disconnect` does.
    pub fn shut_down(self) {
        let Self { mut admin, io, .. } = self;
        drop(io);
        admin.expect(&Command::configure(1 | SHUT_DOWN));
        wait_for("a shutdown", || {
            (admin.expect(&Command::controller_status()).result >> 2 & 3 == 2).then_some(())
        });
    }
}

/// A write is held up on the `slow` path, so its host sends it on the `fast` one, and then writes the
/// block again. Then the first copy arrives. Returns whether the newer data has stayed, as `reread` finds.
pub fn overtake_a_write(
    mut slow: Controller,
    mut fast: Controller,
    [freeze, thaw]: [&dyn Fn(); 2],
    reread: impl FnOnce() -> Controller,
) -> bool {
    let (old, new) = (vec![1; slow.block_bytes], vec![2; slow.block_bytes]);
    let capsule = slow.io.digests.capsule(&Command::write(0, &old, slow.block_bytes), 7, true);
    let (start, last_byte) = capsule.split_at(capsule.len() - 1);
    freeze();
    slow.io.send(start);
    fast.write(0, &old);
    fast.write(0, &new);
    slow.io.send(last_byte);
    thaw();
    // The real host has gone, and its farewell is behind the write. We only wait for the target to act.
    slow.io.finish();
    drop((slow, fast));
    reread().read(0, new.len()) == new
}
