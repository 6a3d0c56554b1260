//! One queue at the relay: its life on a worker, and its data path.

mod forward;
mod task;

pub use task::{Order, QueuePlan, RelayTask, Report};
