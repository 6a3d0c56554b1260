//! The vhost-user-blk export, as real programs under a bare virtio driver and under libblkio.

#![expect(clippy::unwrap_used, reason = "these functions are tests, or parts of them")]

mod balloon;
mod claim;
mod device;
mod dirty_log;
mod full_disk;
mod hand_over;
mod host;
mod hostile;
mod late_transfers;
mod libblkio;
mod load;
mod memory;
mod recovery;
#[path = "../storage/rig.rs"]
#[allow(dead_code, reason = "the storage tests use the rest")]
mod rig;
mod vm;

/// Runs tests on every route, or on those that are named.
#[macro_export]
macro_rules! on_fabrics {
($tests:tt) => {
$crate::on_fabrics!(shm $tests);
$crate::on_fabrics!(tcp $tests);
$crate::on_fabrics!(verbs $tests);
$crate::on_fabrics!(shm_direct $tests);
$crate::on_fabrics!(tcp_direct $tests);
$crate::on_fabrics!(verbs_direct $tests);
#[cfg(feature = "doca")]
zcstore_harness::suite!(doca, Wire::Doca, [], $tests);
};
(shm $tests:tt) => { zcstore_harness::suite!(shm, Wire::Shm, [], $tests); };
(tcp $tests:tt) => { zcstore_harness::suite!(tcp, Wire::Tcp, [], $tests); };
(shm_direct $tests:tt) => { zcstore_harness::suite!(shm_direct, Wire::Shm.direct(), [], $tests); };
(tcp_direct $tests:tt) => { zcstore_harness::suite!(tcp_direct, Wire::Tcp.direct(), [], $tests); };
(verbs_direct $tests:tt) => { zcstore_harness::suite!(verbs_direct, Wire::Verbs.direct(), [ignore = "needs an RDMA device: tests/scripts/verbs"], $tests); };
(verbs $tests:tt) => { zcstore_harness::suite!(verbs, Wire::Verbs, [ignore = "needs an RDMA device: tests/scripts/verbs"], $tests); };
}
