//! The real programs on a real Ceph cluster. `tests/scripts/ceph` runs these in a network namespace.

#![expect(clippy::unwrap_used, reason = "these functions are tests, or parts of them")]

mod copies;
mod deletions;
mod demo;
mod failover;
mod faults;
mod fencing;
mod fitness;
mod frozen;
mod machine;
mod nvme;
mod osds;
mod pools;
mod rig;
mod servers;
mod snapshots;
mod strangers;
mod volumes;

/// Makes tests of functions that take the cluster, which they use one at a time.
#[macro_export]
macro_rules! on_ceph {
    ($($test:ident),* $(,)?) => {
        zcstore_harness::suite!(ceph, &mut $crate::rig::Ceph::take(), [ignore = "needs Ceph: tests/scripts/ceph"], [$($test),*]);
    };
}
