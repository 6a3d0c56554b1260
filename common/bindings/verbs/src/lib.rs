//! The parts of libibverbs and librdmacm that zcstore uses, behind safe types, and what sysfs says
//! about devices.
//!
//! Each library is loaded when first needed, so a binary starts on a machine that lacks it.
//!
//! Internal to zcstore: this crate's interface may change in any release.

mod chain;
#[allow(unsafe_code)]
mod cm;
#[allow(unsafe_code)]
mod device;
mod error;
#[allow(unsafe_code)]
mod events;
pub mod inventory;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod queue_pair;
mod unusable;
#[allow(unsafe_code)]
mod work;

pub use cm::{CmConnection, CmListener, CmRequest};
pub use device::{Device, Limits, Mtu, Port};
pub use error::memlock_limit;
pub use events::DeviceEvent;
pub use memory::{Domain, Exposed, PeerAccess, Purpose, Registration, Remote, Window};
pub use queue_pair::{AckTimeout, GlobalRoute, Path, QueuePair, QueuePairConfig};
pub use unusable::{MEMLOCK_FIX, Unusable};
pub use work::{Completion, Direction, WorkError, WorkQueues};
