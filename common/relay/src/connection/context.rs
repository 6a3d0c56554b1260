//! What a connection's state acts on: the initiator, the targets, the workers and the background.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use log::Level;
use zcstore_control::{Background, Charge, FairShare, Footprint, Region, Throttle};
use zcstore_metrics::Registry;
use zcstore_protocol::ConnectionId;
use zcstore_protocol::control::channel::Answer;
use zcstore_protocol::control::{Blob, Cause, Fault, Role, link};
use zcstore_transport::{Error, Messages, RelayAttachment, RelayChannel};
use zcstore_worker::WorkerPool;

use super::clients::Clients;
use super::tenant::{Tenant, TenantId};
use crate::queue::{QueuePlan, QueueTask, SharedQueue};
use crate::upstream::{Path, Uplinks};

/// What all connections have in common.
pub struct Shared {
    pub now: Instant,
    /// How long a step of set-up may take.
    pub step_timeout: Duration,
    pub workers: WorkerPool<QueueTask, ConnectionId>,
    pub background: Background<Done>,
    pub uplinks: Uplinks,
    pub tenants: BTreeMap<TenantId, Tenant>,
    pub clients: Clients,
    pub fair_share: FairShare,
    pub meters: Option<Registry>,
    pub warnings: Throttle,
}

/// What background threads tell the control thread.
pub enum Done {
    Job(ConnectionId, Outcome),
    ChannelClosed(TenantId),
}

/// The result of a connection's background job.
pub enum Outcome {
    Attached(Result<Arc<dyn RelayAttachment>, Fault>),
    Exported(Result<(Region, Blob), Fault>),
    Planned(Result<(Box<QueuePlan>, Charge), Fault>),
    Released,
}

impl Shared {
    /// Logs what a stranger can cause, unless there has been too much of it.
    pub fn warn(&mut self, warning: impl Display) {
        self.warnings.warn(self.now, warning);
    }

    pub fn count_refusal(&self, fault: &Fault) {
        if let Some(meters) = &self.meters {
            meters.events().note_refusal(fault.cause());
        }
    }
}

pub type DirectQueues = mpsc::Receiver<Arc<SharedQueue>>;

/// What a connection has in every state.
pub struct Core {
    pub id: ConnectionId,
    pub tenant: TenantId,
    pub channel: Box<dyn RelayChannel>,
    /// If the initiator is in this process, its queues come this way.
    pub direct_queues: Option<DirectQueues>,
    pub since: Instant,
    /// When it has waited too long.
    pub deadline: Option<Instant>,
    /// Its part of the tenant's share, apart from its regions and queues.
    pub charges: Vec<Charge>,
    /// A background job of its own is running. It never has two.
    pub has_job: bool,
    /// It has had a queue.
    pub has_served: bool,
}

impl Core {
    pub fn is_direct(&self) -> bool {
        self.direct_queues.is_some()
    }

    /// Logs a step of its life, which is no news to a direct client.
    pub fn log(&self, level: Level, news: impl Display) {
        log::log!(if self.is_direct() { Level::Debug } else { level }, "{}: {news}", self.id);
    }

    /// Who the initiator is, for the log.
    pub fn peer(&self) -> String {
        self.channel.process().map_or("a process on the host".into(), |process| process.to_string())
    }
}

pub struct Context<'a> {
    pub core: &'a mut Core,
    pub shared: &'a mut Shared,
}

impl Context<'_> {
    pub fn tenant(&self) -> &Tenant {
        &self.shared.tenants[&self.core.tenant]
    }

    pub fn charge(&self, cost: Footprint) -> Result<Charge, Fault> {
        self.shared.fair_share.charge(&self.tenant().holder, cost, self.shared.tenants.len())
    }

    pub fn set_timeout(&mut self, time: Duration) {
        self.core.deadline = Some(self.shared.now + time);
    }

    pub fn tell(&mut self, answer: &Answer) -> Result<(), Fault> {
        self.core.channel.send(answer).map_err(on_channel)
    }

    pub fn call(&mut self, path: &Path, call: link::Call) {
        self.shared.uplinks.call(path.via, self.core.id, call);
    }

    pub fn start_job(&mut self, job: impl FnOnce() -> Outcome + Send + 'static) {
        self.core.has_job = true;
        let (id, group) = (self.core.id, self.core.tenant.job_group());
        self.shared.background.run(group, move || Done::Job(id, job()));
    }

    /// Drops `held` in the background.
    pub fn release(&mut self, held: impl Send + 'static) {
        self.start_job(|| {
            drop(held);
            Outcome::Released
        });
    }

    /// The answer that fails only the current call, if the fault allows that.
    pub fn refusal(&mut self, fault: Fault) -> Result<Answer, Fault> {
        if !fault.is_refusal() {
            return Err(fault);
        }
        self.shared.count_refusal(&fault);
        if !self.core.is_direct() {
            self.shared.warn(format_args!("{}: a call was refused: {fault}", self.core.id));
        }
        Ok(Answer::Refused(fault))
    }

    /// The fault for a step that `role` has not finished in time.
    pub fn late(&self, role: Role, what: &str) -> Fault {
        let reason = format_args!("{what} within {:?}", self.shared.step_timeout);
        Fault::new(role, Cause::TimedOut, reason)
    }
}

/// The fault for an error in talking to the initiator.
pub fn on_channel(error: Error) -> Fault {
    error.blame(Role::Relay, Role::Initiator)
}

/// The fault for an error in talking to the target.
pub fn on_fabric(error: Error) -> Fault {
    error.blame(Role::Relay, Role::Target)
}
