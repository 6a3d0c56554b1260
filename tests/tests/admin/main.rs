//! Administering the real programs while they run.

#![expect(clippy::unwrap_used, reason = "these functions are tests, or parts of them")]

mod churn;
mod claims;
mod connections;
mod forcing;
mod growth;
mod keys;
mod metrics;
#[path = "../storage/nbd/client.rs"]
#[expect(dead_code, reason = "these tests send only sound requests")]
mod nbd_client;
mod quotas;
mod relay;
mod reload;
mod rig;
#[path = "../tenants/rig.rs"]
#[expect(dead_code, reason = "the tests of tenants use the rest")]
mod site;
mod snapshots;
mod socket;
mod targets;
mod unavailable;

/// Runs tests on every fabric.
#[macro_export]
macro_rules! on_fabrics {
($($test:ident),*) => {
        zcstore_harness::suite!(shm, Wire::Shm, [], [$($test),*]);
        zcstore_harness::suite!(tcp, Wire::Tcp, [], [$($test),*]);
        zcstore_harness::suite!(verbs, Wire::Verbs, [ignore = "needs an RDMA device: tests/scripts/verbs"], [$($test),*]);
    };
}

/// The same, and directly on those that cross a network.
#[macro_export]
macro_rules! on_routes {
    ($($test:ident),*) => {
        $crate::on_fabrics!($($test),*);
        zcstore_harness::suite!(tcp_direct, Wire::Tcp.direct(), [], [$($test),*]);
        zcstore_harness::suite!(verbs_direct, Wire::Verbs.direct(), [ignore = "needs an RDMA device: tests/scripts/verbs"], [$($test),*]);
    };
}
