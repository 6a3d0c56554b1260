//! The traits that every back end implements. A method that may block says so, and no control
//! thread calls it.

pub mod channel;
pub mod control;
pub mod fabric;
pub mod queue;
pub mod region;
