//! NVMe/TCP. Each queue is one stream of PDUs, in the clear or under TLS.

mod inbox;
mod listener;
mod outbox;
mod pdu;
mod stream;
mod wire;

pub use listener::TcpPort;
pub use stream::Stream;
pub use wire::TcpWire;
