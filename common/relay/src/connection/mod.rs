//! One initiator's connection, from its preamble to the release of its memory.
//! [`Connection::handle`] takes everything that happens to it.
//!
//! | File | Its job |
//! |---|---|
//! | `state.rs` | the states of its life, and which event means what in each |
//! | `opening.rs` | from its `Open` to the answer |
//! | `open.rs` | its calls |
//! | `closing.rs` | its fencing, and the release of what it holds |
//! | `resources.rs` | what it holds |
//! | `context.rs` | what a state acts on |
//! | `tenant.rs`, `clients.rs` | whose it is |

mod clients;
mod closing;
mod context;
mod open;
mod opening;
mod resources;
mod state;
mod tenant;

use std::time::Instant;

use zcstore_control::ConnectionInfo;
use zcstore_protocol::ConnectionId;
use zcstore_protocol::control::channel::Call;
use zcstore_protocol::control::{Fault, Preamble, Purpose, Role};
use zcstore_transport::{Messages, RelayChannel};

use self::closing::Closing;
use self::context::{Context, Core, on_channel};
pub use self::context::{DirectQueues, Done, Shared};
use self::state::State;
pub use self::state::{Ending, Event};
pub use self::tenant::{Tenant, TenantId};
use crate::upstream::UplinkId;

pub struct Connection {
    pub core: Core,
    state: State,
}

impl Connection {
    pub fn new(
        id: ConnectionId,
        tenant: TenantId,
        channel: Box<dyn RelayChannel>,
        direct_queues: Option<DirectQueues>,
        shared: &Shared,
    ) -> Self {
        let (since, deadline) = (shared.now, Some(shared.now + shared.step_timeout));
        let (charges, has_job, has_served) = Default::default();
        let core = Core {
            id,
            tenant,
            channel,
            direct_queues,
            since,
            deadline,
            charges,
            has_job,
            has_served,
        };
        Self { core, state: State::Accepted }
    }

    pub fn handle(&mut self, event: Event, shared: &mut Shared) {
        if let Event::Background(_) = event {
            self.core.has_job = false;
        }
        let (state, cx) = (&mut self.state, &mut Context { core: &mut self.core, shared });
        if let Err(ending) = state.apply(event, cx).and_then(|()| state.advance(cx)) {
            *state = std::mem::replace(state, State::Accepted).end(ending, cx);
        }
    }

    /// The initiator's next message, or else the timeout if that is due.
    pub fn next_event(&mut self, now: Instant) -> Option<Event> {
        match self.receive() {
            Ok(Some(call)) => Some(Event::Initiator(call)),
            Ok(None) => self.core.deadline.take_if(|due| now >= *due).map(|_| Event::Timeout),
            Err(fault) => Some(Event::End(Ending::Fail(fault))),
        }
    }

    fn receive(&mut self) -> Result<Option<Call>, Fault> {
        let channel = &mut self.core.channel;
        if let State::Accepted = self.state
            && let Some(bytes) = channel.receive_bytes().map_err(on_channel)?
        {
            Preamble::decode(&bytes)
                .map_err(|error| on_channel(error.into()))?
                .filter(|preamble| preamble.purpose == Purpose::Channel)
                .ok_or_else(|| Fault::out_of_turn(Role::Initiator))?;
            self.state = State::Greeted;
        }
        match self.state {
            State::Accepted | State::Closing(_) => Ok(None),
            _ => channel.receive().map_err(on_channel),
        }
    }

    /// When it has to be visited although nothing has come.
    pub fn next_visit(&self, now: Instant) -> Option<Instant> {
        let search = if let State::Opening(opening) = &self.state {
            opening.search.deadline(now)
        } else {
            None
        };
        search.into_iter().chain(self.core.deadline).min()
    }

    /// The link to its target, for as long as a target has it.
    pub fn uplink(&self) -> Option<UplinkId> {
        self.state.path().map(|path| path.via)
    }

    pub fn is_greeting(&self) -> bool {
        matches!(self.state, State::Accepted | State::Greeted)
    }

    /// Whether it waits for a target, or for the end of its client's older connections.
    pub fn is_waiting(&self) -> bool {
        matches!(&self.state, State::Opening(opening) if opening.path().is_none())
    }

    pub fn is_ending(&self) -> bool {
        matches!(self.state, State::Draining(..) | State::Closing(_))
    }

    /// Whether nothing is left of it but its channel.
    pub fn has_finished(&self) -> bool {
        matches!(self.state, State::Closing(Closing { fencing: None, resources: None, .. }))
            && !self.core.has_job
    }

    /// What an administrator is shown, if it has a volume.
    pub fn describe(&self, shared: &Shared) -> Option<ConnectionInfo> {
        let (resources, state) = match &self.state {
            State::Accepted | State::Greeted | State::Opening(_) => return None,
            State::Open(open) => (&open.resources, "open"),
            State::Draining(open, _) => (&open.resources, "closing"),
            State::Closing(closing) => (closing.resources.as_ref()?, "closing"),
        };
        resources.describe(self.core.id, state, shared.now - self.core.since)
    }
}
