//! The names that a target has listed. They are remembered while it is down, so that its absence
//! neither holds up other targets' volumes nor lets one of those pass for its own.

use std::collections::BTreeMap;

use zcstore_protocol::control::link::Listed;
use zcstore_protocol::control::{Location, Text, pool_prefix};

use super::ranking::Holding;

/// A target that lists more is treated as one that has listed nothing.
const MAX_NAMES: usize = 1 << 16;

#[derive(Default)]
pub struct Directory {
    /// By tenant and name.
    volumes: BTreeMap<[String; 2], Location>,
    is_complete: bool,
}

impl Directory {
    /// Takes one step of the list, and returns whether to ask for the next.
    pub fn take(&mut self, listed: Listed) -> bool {
        match listed {
            Listed::Start => *self = Self::default(),
            _ if self.volumes.len() >= MAX_NAMES => return false,
            Listed::Volume(tenant, name, location) => {
                self.volumes.insert([tenant.to_string(), name.to_string()], location);
            }
            Listed::End => self.is_complete = true,
        }
        !self.is_complete
    }

    pub fn look_up(&self, tenant: &Text, name: &Text) -> Holding {
        let listed = |name: &str| self.volumes.get(&[tenant.to_string(), name.into()]).copied();
        let name = name.to_string();
        let pool = pool_prefix(&name).and_then(listed).map(Holding::Pool);
        let otherwise = if self.is_complete { Holding::Nothing } else { Holding::Unknown };
        pool.or(listed(&name).map(Holding::Volume)).unwrap_or(otherwise)
    }
}
