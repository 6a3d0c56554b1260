//! Ceph's librbd and librados behind safe types. They are loaded at run time, so zcstore builds and
//! starts without them.
//!
//! Every call may wait for the cluster, and so may dropping a [`Client`] or an [`Image`]. Only
//! [`AsyncImage::submit`], [`AsyncImage::poll`] and [`Pool::check_presence`] never do.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#[allow(unsafe_code)]
mod aio;
#[allow(unsafe_code)]
mod allocation;
mod blocklist;
#[allow(unsafe_code)]
mod client;
mod directory;
mod encoding;
mod error;
#[allow(unsafe_code)]
mod fitness;
mod header;
#[allow(unsafe_code)]
mod image;
#[allow(unsafe_code)]
mod library;
#[allow(unsafe_code)]
mod lock;
#[allow(unsafe_code)]
mod lock_watch;
#[allow(unsafe_code)]
mod managing;
mod metadata;
mod monitors;
mod name;
#[allow(unsafe_code)]
mod pool;
mod presence;

pub use aio::{AsyncImage, ImageIo};
pub use blocklist::Blocklist;
pub use client::{Client, Login};
pub use error::Error;
pub use header::{Header, SnapshotInfo};
pub use image::Image;
pub use library::{is_loaded, version};
pub use lock::{LockAnswer, Locker};
pub use lock_watch::LockWatch;
pub use name::ImageName;
pub use pool::Pool;
