//! The real programs, as a user runs them.

#![expect(clippy::unwrap_used, reason = "these functions are tests, called by generated ones")]

mod choosing;
mod churn;
mod content;
mod demo;
mod direct_usage;
mod drop_in;
mod encryption;
mod faults;
mod flag_file;
mod keys;
mod lifecycle;
mod loads;
mod manual;
mod output;
mod push;
mod rdma;
mod scratch;
mod shortage;
mod sweep;
mod usage;
mod users;
mod validation;
mod windows;

use churn::*;
use demo::*;
use faults::*;
use lifecycle::*;
use loads::*;
use zcstore_harness::{Wire, suite};

/// The tests that every transport must pass.
macro_rules! end_to_end {
    (direct $module:ident, $wire:expr $(, $attribute:meta)*) => {
        end_to_end!(@with [] $module, $wire.direct(), [$($attribute),*]);
    };
    ($module:ident, $wire:expr $(, $attribute:meta)*) => {
        end_to_end!(@with [
            data_outlives_the_run_that_wrote_it,
            a_signal_drains_the_relay,
            a_relay_waits_for_its_target,
            a_lost_relay_fails_each_request_once,
            a_lost_server_fails_each_step_of_set_up_and_teardown,
            the_target_frees_what_a_lost_idle_relay_held,
            a_relay_that_was_given_up_lands_no_write,
            churn_leaves_nothing_behind,
            idle_servers_sleep,
            servers_given_once_exit_after_one_run,
            the_demo_runs_and_leaves_nothing_behind
        ] $module, $wire, [$($attribute),*]);
    };
    (@with [$($relayed:ident),*] $module:ident, $route:expr, $attributes:tt) => {
        suite!($module, $route, $attributes, [
            validated_loads_of_every_shape_pass,
            a_random_load_matches_the_model,
            initiators_run_side_by_side,
            a_signal_ends_the_initiator_with_its_results,
            a_signal_drains_the_target,
            a_lost_target_fails_each_request_once,
            a_killed_initiator_leaves_nothing_behind,
            a_frozen_initiator_holds_nobody_up,
            the_benchmark_names_the_server_that_it_lost,
            an_idle_connection_outlives_many_timeouts,
            a_thawed_server_lands_no_old_write_over_a_new_one,
            an_initiator_can_be_lost_at_any_moment,
            $($relayed),*
        ]);
    };
}

end_to_end!(shm, Wire::Shm);
end_to_end!(tcp, Wire::Tcp);
end_to_end!(verbs, Wire::Verbs, ignore = "needs an RDMA device: tests/scripts/verbs");
// Only those in which a direct client on `shm` does what one on `tcp` does not.
suite!(
    shm_direct,
    Wire::Shm.direct(),
    [],
    [
        validated_loads_of_every_shape_pass,
        a_signal_drains_the_target,
        a_lost_target_fails_each_request_once,
        a_killed_initiator_leaves_nothing_behind,
    ]
);
end_to_end!(direct tcp_direct, Wire::Tcp);
end_to_end!(direct verbs_direct, Wire::Verbs, ignore = "needs an RDMA device: tests/scripts/verbs");
