//! The threads that relay and target have in common: workers, which poll many queues each, and a
//! control thread, which sets queues up and never holds a worker up.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod lobby;
mod pool;
mod reactor;
mod roster;
mod stop;
mod task;
mod throttle;
mod timers;
mod worker;

pub use lobby::Lobby;
pub use pool::{Notice, Pool, TaskId, Workers};
pub use reactor::{ACCEPT_RETRY, Reactor};
pub use stop::Stop;
pub use task::{Polled, Rest, Task};
pub use throttle::Throttle;
pub use worker::WorkerStats;
