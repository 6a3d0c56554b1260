//! Pools in folders. `../ceph/pools.rs` runs the same scenarios and the same model on Ceph.

#![expect(clippy::unwrap_used, reason = "these functions are tests, or parts of them")]

mod config;
mod folders;
mod model;
mod monitoring;
mod names;
mod rig;
mod rights;
mod scenarios;
mod site;
mod targets;

macro_rules! on_folders {
    ($tests:tt) => {
        zcstore_harness::suite!(relayed, &rig::Folder::new(Wire::Shm), [], $tests);
        zcstore_harness::suite!(direct, &rig::Folder::new(Wire::Tcp.direct()), [], $tests);
        zcstore_harness::suite!(
            as_root_ext4,
            &rig::Folder::on("ext4"),
            [ignore = "needs root and loop devices"],
            $tests
        );
        zcstore_harness::suite!(
            as_root_xfs,
            &rig::Folder::on("xfs"),
            [ignore = "needs root, loop devices and XFS"],
            $tests
        );
    };
}

use model::*;
use scenarios::*;
use zcstore_harness::Wire;

with_scenarios!(on_folders);
