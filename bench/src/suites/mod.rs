//! The measures, one file for each transport.

pub mod shm;
pub mod tcp;
pub mod verbs;
