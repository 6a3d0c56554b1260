//! The three exports, and the runtime that they share.
//!
//! Each takes the same `flags`, keeps its `state` file where that outlasts a reboot, opens and
//! closes its `disk` in the same way, and runs its data path in the loop of `polling`. The two that
//! listen on a socket remember their `users`. What is left to an export is to translate its protocol
//! into calls on a [`Disk`](zcstore_client::Disk). Each has these files, beside those that its
//! protocol needs:
//!
//! | File | Job |
//! |---|---|
//! | `mod` | its own flags, and starting up |
//! | `export` | the main thread, and stopping |
//! | `device` | the disk as its user sees it |
//! | `request` | one request of the protocol |
//! | `worker` | the data path, from requests to the disk's queue and back |

pub mod nbd;
pub mod ublk;
pub mod vhost;

mod counters;
mod disk;
mod flags;
mod health;
mod namesake;
mod polling;
mod sector;
mod state;
mod users;
