//! Sharing a device among tenants. All but `calibrate/` is pure logic, with time as a parameter.
//!
//! A request's *cost* is the time that it takes of its device when that is saturated (`model.rs`).
//! A tenant with an objective spends a reservation (`bucket.rs`) and waits for nobody. The others
//! take turns by weight, and only so much of their work is in the device at a time, its *window*
//! (`arbiter.rs`), so that a reserved request never finds a long queue there. `shares.rs` works
//! out reservations and windows, and `gate.rs` applies all this to one queue. Before that, a
//! request passes its volume's own limits (`limiter.rs`).

mod arbiter;
mod bucket;
pub mod calibrate;
mod gate;
mod limiter;
mod model;
mod shares;
#[cfg(test)]
mod tests;
mod turns;

pub use bucket::Bucket;
pub use gate::{Flow, Gate, Wake};
pub use limiter::{Limiter, VolumeRates};
pub use model::{Cost, Model, Point, Slo};
pub use shares::{Device, Policy, Share, cap};
