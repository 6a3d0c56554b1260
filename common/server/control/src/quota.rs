//! The limits that an administrator has set on what one tenant holds.

use zcstore_protocol::control::{Cause, Fault, Role};

/// What quotas count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is a count of what it names")]
pub struct Holdings {
    pub connections: u64,
    pub queues: u64,
    pub lent_bytes: u64,
}

/// The most of each that a tenant may hold, if there is a limit.
#[derive(Clone, Copy, Debug, Default)]
#[expect(missing_docs, reason = "each is a limit on what it names")]
pub struct Quota {
    pub connections: Option<u64>,
    pub queues: Option<u64>,
    pub lent_bytes: Option<u64>,
}

impl Holdings {
    pub(crate) fn combine(self, other: Self, apply: fn(u64, u64) -> u64) -> Self {
        Self {
            connections: apply(self.connections, other.connections),
            queues: apply(self.queues, other.queues),
            lent_bytes: apply(self.lent_bytes, other.lent_bytes),
        }
    }
}

impl Quota {
    /// Refuses `more` if that would take `holder` past a limit.
    pub fn check(self, holder: &str, held: Holdings, more: Holdings) -> Result<(), Fault> {
        for (most, held, more, unit, key) in [
            (
                self.connections,
                held.connections,
                more.connections,
                "connections",
                "max_connections",
            ),
            (self.queues, held.queues, more.queues, "queues", "max_queues"),
            (
                self.lent_bytes,
                held.lent_bytes,
                more.lent_bytes,
                "bytes of lent memory",
                "max_lent_memory",
            ),
        ] {
            if let Some(most) = most
                && more > 0
                && held.saturating_add(more) > most
            {
                let reason = format_args!(
                    "has a quota of {most} {unit} for {holder}, which has {held} and asks for {more} \
                     more; use fewer, or raise its `{key}`"
                );
                return Err(Fault::new(Role::Target, Cause::Shortage, reason));
            }
        }
        Ok(())
    }
}
