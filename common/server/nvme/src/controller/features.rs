//! Get Features and Set Features.

use std::time::Duration;

use crate::command::Command;
use crate::status::Status;

const ARBITRATION: u8 = 0x01;
const POWER_MANAGEMENT: u8 = 0x02;
const TEMPERATURE_THRESHOLD: u8 = 0x04;
const ERROR_RECOVERY: u8 = 0x05;
const WRITE_CACHE: u8 = 0x06;
const QUEUES: u8 = 0x07;
const WRITE_ATOMICITY: u8 = 0x0A;
const EVENTS: u8 = 0x0B;
const KEEP_ALIVE: u8 = 0x0F;

const SAVE: u32 = 1 << 31;

pub struct Features {
    /// How many I/O queues the host may connect.
    pub queues: u16,
    /// The flags of the events that it wants.
    pub events: u32,
    pub keep_alive: Duration,
}

impl Features {
    pub fn new(keep_alive: Duration, queues: u16) -> Self {
        Self { queues, events: 0, keep_alive }
    }

    pub fn get(&self, command: &Command) -> Result<u64, Status> {
        Ok(match command.dword(10) as u8 {
            // No limit on a burst.
            ARBITRATION => 0b111,
            POWER_MANAGEMENT | TEMPERATURE_THRESHOLD | ERROR_RECOVERY | WRITE_ATOMICITY => 0,
            WRITE_CACHE => 1,
            QUEUES if self.queues > 0 => u64::from(self.queues - 1) * 0x1_0001,
            EVENTS => self.events.into(),
            KEEP_ALIVE => self.keep_alive.as_millis() as u64,
            _ => return Err(Status::INVALID_FIELD),
        })
    }

    pub fn set(&mut self, command: &Command) -> Result<u64, Status> {
        let (present, value) = (self.get(command)?, command.dword(11));
        match command.dword(10) as u8 {
            _ if command.dword(10) & SAVE != 0 => return Err(Status::NOT_SAVEABLE),
            // A controller may grant more than is asked for.
            QUEUES => return Ok(present),
            EVENTS => self.events = value,
            KEEP_ALIVE => self.keep_alive = Duration::from_millis(value.into()),
            _ if u64::from(value) == present => {}
            _ => return Err(Status::NOT_CHANGEABLE),
        }
        Ok(0)
    }
}
