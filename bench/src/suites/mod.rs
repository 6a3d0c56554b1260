//! The measures, one file for each transport.

pub mod shm;
