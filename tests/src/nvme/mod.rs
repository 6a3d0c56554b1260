//! An NVMe/TCP host for tests. It is written from the specification, and shares no code with the target.

mod command;
mod host;
mod pdu;
mod queue;

pub use command::Command;
pub use host::{Controller, DISCOVERY, Host, overtake_a_write};
pub use pdu::{Digests, Pdu};
pub use queue::{Outcome, Queue};

/// Status codes, with their types.
#[expect(missing_docs, reason = "each has its name from the specification")]
pub mod status {
    pub const INVALID_OPCODE: u16 = 0x01;
    pub const INVALID_FIELD: u16 = 0x02;
    pub const INVALID_NAMESPACE: u16 = 0x0B;
    pub const COMMAND_SEQUENCE_ERROR: u16 = 0x0C;
    pub const SGL_LENGTH_INVALID: u16 = 0x0F;
    pub const WRITE_PROTECTED: u16 = 0x20;
    pub const TRANSIENT_TRANSPORT_ERROR: u16 = 0x22;
    pub const LBA_OUT_OF_RANGE: u16 = 0x80;
    pub const CONTROLLER_BUSY: u16 = 0x181;
    pub const INVALID_PARAMETERS: u16 = 0x182;
    pub const INVALID_HOST: u16 = 0x184;
    pub const AUTHENTICATION_REQUIRED: u16 = 0x191;
    pub const ANA_INACCESSIBLE: u16 = 0x302;
}
