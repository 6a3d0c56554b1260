//! Which fabrics a relay or a direct client offers its targets.

use std::io;
use std::sync::Arc;

use crate::shm::Shm;
use crate::tcp::TcpRelay;
use crate::verbs::{self, Nic, VerbsRelay};
use crate::{RelayFabric, WriteMode};

/// The transport on which data travels to and from a target.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Fabric {
    /// Shared memory if the target runs as the same user on this machine, and TCP if not.
    #[default]
    Auto,
    /// Shared memory. The target must run as the same user on this machine.
    Shm,
    /// TCP, which is encrypted if there is a key.
    Tcp,
    /// RDMA, through libibverbs. Data is not encrypted.
    Verbs(verbs::Options),
}

/// The back ends for `fabric`, in order of preference. Their queues will be polled on `cpus`, or on
/// any CPU if there are none.
pub fn open_fabrics(
    fabric: Fabric,
    mode: WriteMode,
    cpus: &[usize],
) -> io::Result<Vec<Arc<dyn RelayFabric>>> {
    Ok(match fabric {
        Fabric::Auto => vec![Arc::new(Shm), Arc::new(TcpRelay(mode))],
        Fabric::Shm => vec![Arc::new(Shm)],
        Fabric::Tcp => vec![Arc::new(TcpRelay(mode))],
        Fabric::Verbs(options) => {
            let unusable = |why| io::Error::other(format!("cannot use verbs: {why}"));
            vec![Arc::new(VerbsRelay::new(Nic::open(options, cpus).map_err(unusable)?, mode)?)]
        }
    })
}
