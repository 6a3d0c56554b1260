//! The `tcp` fabric: one stream for each queue, to the same port as the control link.
//!
//! The kernel copies payload straight between the socket and the region or the volume. That needs
//! each payload's place to be known before it is read, so a frame lists all its payloads in its
//! head, and one vectored call then moves them all.
//!
//! A write's payload is either pushed with its request, into landing memory that the relay knows to
//! be free, or pulled when the target has a place for it. Either way, a request that has to wait
//! holds up nothing behind it in the stream.
//!
//! With a key, the same frames travel in encrypted records, and are copied once more at each end.

mod bounce;
mod fabric;
mod frame;
#[cfg(fuzzing)]
pub mod fuzzing;
mod record;
mod relay_queue;
mod rendezvous;
mod socket;
mod spans;
mod stream;
mod target_queue;

pub use fabric::{TcpRelay, TcpTarget};
pub use record::RECORD_BUFFER_BYTES;
pub(crate) use rendezvous::{Rendezvous, Token};
