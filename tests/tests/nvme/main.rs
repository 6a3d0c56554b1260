//! The real target, and a scripted NVMe/TCP host. `tests/scripts/nvme` has Linux as the host.

#![expect(clippy::unwrap_used, reason = "a rig that cannot be built fails its test")]

mod admin;
mod claims;
mod commands;
mod hostile;
mod keys;
mod paths;
mod rig;
