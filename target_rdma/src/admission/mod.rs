//! Who may use one volume, and when a new connection may start.
//!
//! Each volume has one [`Admissions`]. It owns the claim, the evictions, the storage's lock and the
//! hold for a snapshot. It does no I/O and reads no clock: [`Event`]s go in, and [`Action`]s come out.
//!
//! Four rules keep an old write from landing over a newer one:
//!
//! 1. A writer resumes only in the generation that admitted it (`rules.rs`).
//! 2. What cannot be recorded is not admitted, and changes nothing (`machine/tasks.rs`).
//! 3. A new writer waits until no writer that is being fenced has anything in flight (`members.rs`).
//! 4. Where several targets can serve the volume, every earlier holder of its lock is shut out for
//!    good before the record is read (`lock.rs`).
//!
//! A guest that moves takes its claim along. Its export stores an offer, and the one client that
//! presents the offer's ticket gets the claim, in a new generation (`rules.rs`). An NVMe host
//! has several controllers, of which one at a time may write (`hosts.rs`).

mod events;
mod hosts;
mod lock;
mod machine;
mod members;
mod refusals;
mod rules;
#[cfg(test)]
mod tests;

pub use self::events::{Action, Applicant, Command, CommandResult, Controller, Event};
pub use self::machine::Admissions;
pub use self::refusals::unavailable;
