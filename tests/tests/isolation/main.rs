//! One volume's trouble, or one tenant's greed, must not reach another.

#![expect(clippy::unwrap_used, reason = "these functions are tests, or parts of them")]

mod catalog;
mod frozen;
mod greed;
mod rig;
mod stalled;
