//! Many tenants on the real programs.

#![expect(clippy::unwrap_used, reason = "these functions are tests, called by generated ones")]

mod access;
mod config;
mod keys;
mod listening;
mod loads;
mod monitoring;
mod odd_files;
mod relay;
mod rig;
mod strangers;

use loads::*;
use zcstore_harness::{Wire, suite};

/// The tests that every transport must pass.
macro_rules! scheduled {
    ($module:ident, $wire:expr $(, $attribute:meta)*) => {
        suite!($module, $wire, [$($attribute),*], [
            every_kind_of_tenant_validates_on_memory,
            every_kind_of_tenant_validates_on_a_file,
            max_iops_holds_over_connections_and_volumes,
            a_throttled_request_outlives_the_io_timeout,
            a_killed_initiator_frees_the_others,
        ]);
    };
}

scheduled!(shm, Wire::Shm);
scheduled!(tcp, Wire::Tcp);
scheduled!(verbs, Wire::Verbs, ignore = "needs an RDMA device: tests/scripts/verbs");
