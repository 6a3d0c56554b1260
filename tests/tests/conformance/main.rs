//! What every back end must do, written once. The real role logic runs on threads of this process.

#![expect(clippy::unwrap_used, reason = "these functions are tests, called by generated ones")]

mod data;
mod endings;
mod holes;
mod live;
mod operations;
mod segments;
mod unruly;

use data::*;
use endings::*;
use holes::*;
use live::*;
use operations::*;
use segments::*;
use unruly::*;
use zcstore_harness::{Backend, Store, Wire, suite};

macro_rules! conformance {
    (direct $module:ident, $backend:expr $(, $attribute:meta)*) => {
        conformance!(@with [] $module, $backend.direct(), [$($attribute),*]);
    };
    ($module:ident, $backend:expr $(, $attribute:meta)*) => {
        conformance!(@with [
            a_stopping_relay_finishes_what_it_forwarded,
            a_write_cut_off_has_an_unknown_outcome,
            a_close_that_was_never_acknowledged_is_an_error,
            the_relay_refuses_a_bad_request,
            reusing_a_slot_ends_only_that_connection
        ] $module, $backend, [$($attribute),*]);
    };
    (@with [$($relayed:ident),*] $module:ident, $backend:expr, $attributes:tt) => {
        suite!($module, $backend, $attributes, [
            every_size_comes_back_as_written,
            unwritten_blocks_read_as_zeros,
            a_random_load_matches_the_model,
            a_full_queue_completes_each_request_once,
            a_write_is_visible_on_another_connection,
            threads_share_a_connection_with_a_region_each,
            a_parked_queue_wakes_up,
            zeroes_and_discards_reach_their_range_and_no_further,
            blocking_calls_match_the_model_at_any_alignment,
            a_claim_keeps_other_writers_out,
            a_descriptor_signals_completions_and_the_end,
            regions_come_and_go_under_an_open_queue,
            queues_that_are_closed_or_dropped_give_up_their_ids,
            segments_are_used_in_place_and_in_order,
            many_segments_reach_the_volume_as_one_operation,
            extents_follow_writes_and_zeroes,
            a_stuck_volume_is_all_data_and_keeps_its_connection,
            offsets_have_64_bits,
            an_io_error_fails_only_its_request,
            a_slow_request_outlives_the_io_timeout,
            a_new_connection_waits_for_an_old_write,
            a_stopping_target_finishes_what_it_started,
            an_unknown_volume_is_named,
            the_library_refuses_a_bad_request,
            $($relayed),*
        ]);
    };
}

/// A file volume changes only the tests that are about data.
macro_rules! on_a_file {
    ($module:ident, $wire:expr, $store:expr $(, $attribute:meta)*) => {
        suite!($module, Backend::plain($wire).on($store), [$($attribute),*], [
            every_size_comes_back_as_written,
            a_random_load_matches_the_model,
            a_full_queue_completes_each_request_once,
            threads_share_a_connection_with_a_region_each,
            a_parked_queue_wakes_up,
            zeroes_and_discards_reach_their_range_and_no_further,
            regions_come_and_go_under_an_open_queue,
            segments_are_used_in_place_and_in_order,
            a_flush_is_acknowledged_only_after_a_sync_that_began_after_it,
            after_a_failed_flush_none_succeeds,
            extents_follow_writes_and_zeroes,
        ]);
    };
}

macro_rules! pushed_on_verbs {
    ($module:ident, $route:expr, $stopping:ident) => {
        suite!(
            $module,
            Backend::plain($route).pushing(),
            [ignore = "needs an RDMA device: tests/scripts/verbs"],
            [
                every_size_comes_back_as_written,
                a_random_load_matches_the_model,
                a_full_queue_completes_each_request_once,
                a_new_connection_waits_for_an_old_write,
                $stopping,
                segments_are_used_in_place_and_in_order,
            ]
        );
    };
}

pushed_on_verbs!(verbs_push, Wire::Verbs, a_stopping_relay_finishes_what_it_forwarded);
pushed_on_verbs!(
    verbs_push_direct,
    Wire::Verbs.direct(),
    a_stopping_target_finishes_what_it_started
);

on_a_file!(shm_file, Wire::Shm, Store::File);
on_a_file!(shm_file_threads, Wire::Shm, Store::FileByThreads);
on_a_file!(tcp_file, Wire::Tcp, Store::File);
on_a_file!(tcp_file_threads, Wire::Tcp, Store::FileByThreads);
on_a_file!(
    verbs_file,
    Wire::Verbs,
    Store::File,
    ignore = "needs an RDMA device: tests/scripts/verbs"
);
#[cfg(feature = "doca")]
on_a_file!(doca_file, Wire::Doca, Store::File);

conformance!(shm, Backend::plain(Wire::Shm));
conformance!(shm_late, Backend::plain(Wire::Shm).on(Store::Late));
conformance!(awkward, Backend { awkward: true, ..Backend::plain(Wire::Shm) });
conformance!(awkward_late, Backend::worst(Wire::Shm));
conformance!(tcp, Backend::plain(Wire::Tcp));
conformance!(tcp_worst, Backend::worst(Wire::Tcp));
conformance!(tcp_worst_push, Backend::worst(Wire::Tcp).pushing());
conformance!(
    verbs,
    Backend::plain(Wire::Verbs),
    ignore = "needs an RDMA device: tests/scripts/verbs"
);
conformance!(
    verbs_worst,
    Backend::worst(Wire::Verbs),
    ignore = "needs an RDMA device: tests/scripts/verbs"
);
conformance!(direct shm_direct, Backend::plain(Wire::Shm));
conformance!(direct tcp_direct, Backend::plain(Wire::Tcp));
conformance!(direct tcp_worst_direct, Backend::worst(Wire::Tcp));
conformance!(direct verbs_direct, Backend::plain(Wire::Verbs), ignore = "needs an RDMA device: tests/scripts/verbs");
#[cfg(feature = "doca")]
conformance!(doca, Backend::plain(Wire::Doca));
#[cfg(feature = "doca")]
conformance!(doca_late, Backend::plain(Wire::Doca).on(Store::Late));
