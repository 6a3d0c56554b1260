//! The way to the targets: links, keys, the search for a volume, and failover. Nothing here knows
//! of channels or workers.
//!
//! | File | Its job |
//! |---|---|
//! | `uplink.rs` | one control link |
//! | `uplinks.rs` | all of them, one for each target and key |
//! | `directory.rs` | the names that a target has listed |
//! | `search.rs` | finds a connection its target, and another if that one refuses |
//! | `ranking.rs` | which target is best, by what each has said |

mod directory;
mod pauses;
mod ranking;
mod search;
mod uplink;
mod uplinks;

pub use search::{Path, Request, Search};
pub use uplink::{LinkEvent, LinkLog, LinkTerms, Rejection};
pub use uplinks::{TargetDialers, UplinkId, Uplinks};
