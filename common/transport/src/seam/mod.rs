//! The traits that every back end implements. No method of theirs blocks.

pub mod channel;
pub mod control;
pub mod fabric;
pub mod queue;
