//! A server's workers: threads that poll many queues each, and take orders from its control thread.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod pool;

mod run_queue;
mod stop;
mod task;

mod timers;
mod worker;

pub use pool::{TaskEvent, TaskId, WorkerPool, Workers};
pub use stop::Stop;
pub use task::{Park, Polled, Task};
pub use worker::WorkerStats;
