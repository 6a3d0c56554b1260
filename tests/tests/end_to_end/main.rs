//! The real programs, as a user runs them.

#![expect(clippy::unwrap_used, reason = "these functions are tests, called by generated ones")]

mod choosing;
mod content;
mod demo;
mod drop_in;
mod flag_file;
mod lifecycle;
mod loads;
mod output;
mod rdma;
mod usage;
mod validation;

use demo::*;
use lifecycle::*;
use loads::*;
use zcstore_harness::{Wire, suite};

/// The tests that every transport must pass.
macro_rules! end_to_end {
    ($module:ident, $wire:expr $(, $attribute:meta)*) => {
        suite!($module, $wire, [$($attribute),*], [
            validated_loads_of_every_shape_pass,
            a_random_load_matches_the_model,
            data_outlives_the_run_that_wrote_it,
            initiators_run_side_by_side,
            a_signal_ends_the_initiator_with_its_results,
            a_signal_drains_the_relay,
            a_signal_drains_the_target,
            a_relay_waits_for_its_target_and_finds_it_again,
            a_killed_relay_is_named_and_can_be_restarted,
            a_killed_initiator_leaves_nothing_behind,
            a_frozen_server_is_named,
            idle_servers_sleep,
            servers_given_once_exit_after_one_run,
            the_demo_runs_and_leaves_nothing_behind,
        ]);
    };
}

end_to_end!(shm, Wire::Shm);
end_to_end!(tcp, Wire::Tcp);
end_to_end!(verbs, Wire::Verbs, ignore = "needs an RDMA device: guest/test-verbs");
