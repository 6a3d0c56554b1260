//! What the control threads of relay and target have in common. A control thread sets connections
//! up and takes them down, and never blocks.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod background;
mod connection_info;
mod consequences;
mod fair_share;
mod handle;
mod handshakes;
mod link;
mod mailbox;
mod quota;
mod reactor;
mod region_change;
mod shutdown;
mod tables;
mod throttle;

pub use background::{Background, JobGroup};
pub use connection_info::{Claim, ConnectionInfo, ConnectionNumber};
pub use consequences::Consequences;
pub use fair_share::{Charge, FairShare, Footprint};
pub use handle::{Command, Handle, Stopped};
pub use handshakes::PendingHandshakes;
pub use link::{ControlLink, LinkMessage};
pub use mailbox::{Mailbox, Sender};
pub use quota::{Holdings, Quota};
pub use reactor::{ACCEPT_RETRY, Reactor};
pub use region_change::RegionChange;
pub use shutdown::{Shutdown, ShutdownStep};
pub use tables::{ConnectionTables, Region};
pub use throttle::Throttle;
