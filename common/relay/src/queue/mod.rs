//! One queue at the relay.
//!
//! | File | Its job |
//! |---|---|
//! | `forward.rs` | the data path |
//! | `task.rs` | the queue's life |
//! | `shared.rs` | a direct client's queue, which that client's thread and a worker take turns at |
//! | `inbox.rs` | what such a queue has in place of a channel's rings |

mod forward;
mod inbox;
mod shared;
mod task;

use std::sync::Arc;
use std::time::Instant;

use zcstore_os::Event;
use zcstore_protocol::Checked;
use zcstore_transport::{MovableQueue, Plan, Requester, Responder};
use zcstore_worker::{Park, Polled, Task};

use self::forward::HopError;
use self::shared::Minder;
pub use self::shared::{DirectEnd, SharedQueue};
use self::task::RelayTask;
pub use self::task::{Order, QueueSettings, Report};

pub struct QueuePlan {
    pub ends: Ends,
    pub settings: QueueSettings,
}

/// A queue's ends of the channel and of the fabric.
pub enum Ends {
    Relayed(Plan<dyn Responder>, Plan<dyn Requester<Checked>>),
    Direct(Arc<SharedQueue>, Box<MovableQueue>),
}

/// A queue, as a worker has it.
#[expect(clippy::large_enum_variant, reason = "the large one is the one that is polled")]
pub enum QueueTask {
    Relayed(RelayTask<dyn Responder, dyn Requester<Checked>>),
    Direct(Minder),
}

impl Task for QueueTask {
    type Plan = QueuePlan;
    type Order = Order;
    type Report = Report;

    fn build(QueuePlan { ends, settings }: QueuePlan, now: Instant) -> Result<Self, Report> {
        let build = || match ends {
            Ends::Relayed(channel, fabric) => {
                let channel = channel().map_err(HopError::channel)?;
                let fabric = fabric().map_err(HopError::fabric)?;
                RelayTask::new(channel, fabric, settings, now).map(Self::Relayed)
            }
            Ends::Direct(queue, fabric) => {
                Minder::new(queue, fabric, settings, now).map(Self::Direct)
            }
        };
        build().map_err(|error| Report::Failed(error.fault()))
    }

    fn handle_order(&mut self, order: Order) {
        match self {
            Self::Relayed(task) => task.handle_order(order),
            Self::Direct(minder) => minder.handle_order(order),
        }
    }

    #[inline]
    fn poll(&mut self, now: Instant, report: impl FnMut(Report)) -> Polled {
        match self {
            Self::Relayed(task) => task.poll(now, report),
            Self::Direct(minder) => minder.poll(now, report),
        }
    }

    fn in_flight(&self) -> usize {
        match self {
            Self::Relayed(task) => task.forwarder.in_flight(),
            Self::Direct(_) => 0,
        }
    }

    fn is_urgent(&self) -> bool {
        matches!(self, Self::Relayed(task) if task.is_urgent())
    }

    fn park(&mut self, report: impl FnMut(Report)) -> Park {
        match self {
            Self::Relayed(task) => task.park(report),
            Self::Direct(minder) => minder.park(),
        }
    }

    fn events(&self) -> impl Iterator<Item = Event<'_>> {
        let (relayed, direct) = match self {
            Self::Relayed(task) => (Some(task.events()), None),
            Self::Direct(minder) => (None, Some(minder.event())),
        };
        relayed.into_iter().flatten().chain(direct)
    }
}
