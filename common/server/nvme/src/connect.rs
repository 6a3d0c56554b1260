//! The Connect command, with which each queue starts.

use std::time::Duration;

use zcstore_protocol::Depth;
use zcstore_protocol::control::Cause;

use crate::capsule::{Capsule, Response};
use crate::command::CONNECT;
use crate::nqn::{Nqn, Subsystem};
use crate::status::Status;
use crate::wire::MAX_ENTRIES;

pub const DATA_BYTES: u32 = 1024;

/// Where its fields are: in the command, or with this flag in its data.
const IN_DATA: u64 = 1 << 16;
const QUEUE_SIZE: u64 = 44;
const CONTROLLER: u64 = IN_DATA | 16;
const SUBSYSTEM: u64 = IN_DATA | 256;
const HOST: u64 = IN_DATA | 512;

const NO_FLOW_CONTROL: u32 = 1 << 18;
const AUTHENTICATION_REQUIRED: u64 = 1 << 17;

/// What a queue's host has asked for.
#[derive(Clone, Debug)]
pub struct Connect {
    /// Who it says that it is.
    pub host: Nqn,
    /// What it wants.
    pub subsystem: Nqn,
    /// 0 for the admin queue of a new controller.
    pub queue: u16,
    /// The controller that an I/O queue is for.
    pub controller: u16,
    pub(crate) entries: u16,
    pub(crate) has_flow_control: bool,
    pub(crate) keep_alive: Duration,
}

impl Connect {
    /// Whether it asks for the list of subsystems.
    pub fn is_for_discovery(&self) -> bool {
        self.subsystem.subsystem() == Some(Subsystem::Discovery)
    }

    /// How many commands the queue can have in flight.
    pub fn depth(&self) -> Depth {
        Depth::new(self.entries.into()).expect("a queue's size has been checked")
    }

    pub(crate) fn parse(Capsule { command, data, .. }: &Capsule) -> Result<Self, Response> {
        let invalid = |result| Response { result, ..Status::INVALID_CONNECT.into() };
        if command.fabrics_type() != Some(CONNECT) {
            return Err(Status::OUT_OF_SEQUENCE.into());
        }
        if command.dword(10) as u16 != 0 {
            return Err(Status::INCOMPATIBLE_FORMAT.into());
        }
        let name = |field: u64| {
            Nqn::from_field(&data[field as u16 as usize..][..256]).ok_or(invalid(field))
        };
        // SPDK's tools leave their name out by default, and have only an id.
        let unnamed = data.first_chunk().filter(|&&id| id != [0; 16] && data[512] == 0);
        let connect = Self {
            subsystem: name(SUBSYSTEM)?,
            host: unnamed.map_or_else(|| name(HOST), |&id| Ok(Nqn::of_host(id)))?,
            queue: (command.dword(10) >> 16) as u16,
            controller: u16::from_le_bytes([data[16], data[17]]),
            entries: (command.dword(11) as u16).wrapping_add(1),
            has_flow_control: command.dword(11) & NO_FLOW_CONTROL == 0,
            keep_alive: Duration::from_millis(command.dword(12).into()),
        };
        if !(2..=MAX_ENTRIES).contains(&connect.entries) {
            Err(invalid(QUEUE_SIZE))
        } else if connect.queue == 0 && connect.controller != u16::MAX {
            Err(invalid(CONTROLLER))
        } else {
            Ok(connect)
        }
    }
}

impl Response {
    /// Lets a queue connect to the controller with this id.
    pub fn connected(controller: u16, must_authenticate: bool) -> Self {
        let demand = if must_authenticate { AUTHENTICATION_REQUIRED } else { 0 };
        Self::result(u64::from(controller) | demand)
    }

    /// Refuses it.
    pub fn refused(cause: Cause) -> Self {
        let result = match cause {
            Cause::NoSuchVolume | Cause::OtherVolume => SUBSYSTEM,
            _ => 0,
        };
        Self { result, ..Status::of_refusal(cause).into() }
    }
}
