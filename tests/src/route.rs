//! How a rig's clients reach their target. A test that takes a [`Route`] runs with and without a relay.

/// Which fabric a rig uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wire {
    /// Shared memory.
    Shm,
    /// TCP on loopback.
    Tcp,
    /// The RDMA device that `ZCSTORE_TEST_DEVICE` names, or else the first active one.
    Verbs,
    /// Comch and RDMA on the devices of the SDK's test double.
    #[cfg(feature = "doca")]
    Doca,
}

impl Wire {
    /// The route of clients that use it with no relay.
    pub const fn direct(self) -> Route {
        Route { wire: self, is_direct: true }
    }

    /// The route through a relay that uses it.
    pub const fn relayed(self) -> Route {
        Route { wire: self, is_direct: false }
    }

    /// Its name in results.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Verbs => "verbs",
            #[cfg(feature = "doca")]
            Self::Doca => "doca",
        }
    }

    /// The device that was asked for, if any.
    pub fn device(self) -> Option<String> {
        std::env::var("ZCSTORE_TEST_DEVICE").ok().filter(|_| self == Self::Verbs)
    }

    /// The flags that choose it on a relay whose target has been given its device.
    pub fn relay_flags(self) -> String {
        match self {
            #[cfg(feature = "doca")]
            Self::Doca => format!("-d {} -r {}", crate::doca::DPU, crate::doca::HOST),
            _ => self.flags(),
        }
    }

    /// The devices that a target and a client need for it, if they cannot find them by themselves.
    pub fn target_and_client_devices(self) -> Option<[&'static str; 2]> {
        match self {
            #[cfg(feature = "doca")]
            Self::Doca => Some([crate::doca::STORAGE, crate::doca::HOST]),
            _ => None,
        }
    }

    /// The flags that choose it on a server.
    pub fn flags(self) -> String {
        let device = self.device().map(|device| format!(" --device {device}"));
        format!("--transport {}{}", self.name(), device.unwrap_or_default())
    }
}

/// A fabric, and who drives it. Where a bare [`Wire`] stands for a route, a relay does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The fabric.
    pub wire: Wire,
    /// Whether clients connect to the target themselves.
    pub is_direct: bool,
}

impl From<Wire> for Route {
    fn from(wire: Wire) -> Self {
        wire.relayed()
    }
}
