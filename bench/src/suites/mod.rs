//! The measures, one file for each suite.

pub mod admin;
pub mod ceph;
pub mod file;
pub mod migration;
pub mod nbd;
pub mod nvme;
pub mod pgbench;
pub mod pools;
pub mod push;
pub mod shm;
pub mod sparse;
pub mod sweep;
pub mod tcp;
pub mod tenants;
pub mod ublk;
pub mod verbs;
pub mod vhost;
pub mod vm;
pub mod ways;
