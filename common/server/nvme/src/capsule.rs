//! A whole command and its answer, on a queue that takes one at a time.

use crate::command::Command;
use crate::status::Status;
use crate::wire::Slot;

/// A command, and the data that has come for it.
pub struct Capsule {
    pub(crate) slot: Slot,
    pub(crate) command: Command,
    pub(crate) data: Vec<u8>,
}

/// The answer to a command.
#[derive(Debug)]
pub struct Response {
    pub(crate) status: Status,
    pub(crate) result: u64,
    pub(crate) data: Vec<u8>,
}

impl From<Status> for Response {
    fn from(status: Status) -> Self {
        Self { status, result: 0, data: Vec::new() }
    }
}

impl Response {
    pub(crate) fn result(result: u64) -> Self {
        Self { result, ..Status::SUCCESS.into() }
    }

    pub(crate) fn data(data: Vec<u8>) -> Self {
        Self { data, ..Status::SUCCESS.into() }
    }
}
