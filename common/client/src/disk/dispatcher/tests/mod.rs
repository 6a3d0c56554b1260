mod model;
mod rig;

use zcstore_protocol::Operation::{Flush, Read, Write, WriteZeroes};
use zcstore_protocol::{Request, Status};

use self::rig::Rig;
use super::PendingRequest;
use crate::{Error, Failure};

fn errors(rig: &mut Rig, queue: usize) -> Vec<Option<Error>> {
    rig.finished(queue).into_iter().map(|request| request.error.map(|error| *error)).collect()
}

#[test]
fn a_partial_block_waits_for_a_write_on_another_queue_and_holds_up_the_next() {
    let mut rig = Rig::new(3);
    rig.submit(0, Write, 0..16, 1);
    rig.submit(1, Write, 9..10, 2);
    rig.submit(2, Write, 8..16, 3);
    assert_eq!([0, 1, 2].map(|queue| rig.dispatch(queue)), [vec![(Write, 0..16)], vec![], vec![]]);
    rig.answer(0, 0, Status::OK);
    assert_eq!([2, 1].map(|queue| rig.dispatch(queue)), [vec![], vec![(Read, 8..16)]]);
    rig.answer(1, 0, Status::OK);
    assert_eq!([2, 1].map(|queue| rig.dispatch(queue)), [vec![], vec![(Write, 8..16)]]);
    rig.answer(1, 0, Status::OK);
    assert_eq!(rig.volume[7..12], [1, 1, 2, 1, 1]);
    assert_eq!(rig.dispatch(2), [(Write, 8..16)]);
}

#[test]
fn after_a_reconnect_requests_start_again_whole_and_in_order() {
    let mut rig = Rig::new(1);
    rig.submit(0, Read, 120..128, 0);
    rig.submit(0, Write, 0..32, 1);
    rig.dispatch(0);
    rig.answer(0, 0, Status::OK);
    rig.answer(0, 0, Status::OK);
    // This request gets the place in the table that the first has left.
    rig.submit(0, Write, 64..72, 2);
    assert_eq!(rig.dispatch(0), [(Write, 16..32), (Write, 64..72)]);
    rig.reconnect(8);
    assert_eq!(rig.dispatch(0), [(Write, 0..16), (Write, 16..32), (Write, 64..72)]);
}

#[test]
fn without_a_claim_a_change_fails_if_a_reconnect_makes_it_part_of_a_block() {
    let mut rig = Rig::new(1);
    rig.submit(0, Write, 8..16, 1);
    rig.submit(0, WriteZeroes, 16..24, 2);
    rig.submit(0, Read, 8..16, 3);
    rig.reconnect(16);
    rig.queues[0].1.has_claim = false;
    assert_eq!(rig.dispatch(0), [(Read, 0..16)]);
    assert_eq!(errors(&mut rig, 0), vec![Some(Error::partial_block(16)); 2]);
}

#[test]
fn only_an_overlapping_request_waits_for_a_cancelled_one() {
    let mut rig = Rig::new(1);
    rig.submit(0, Write, 0..8, 1);
    rig.dispatch(0);
    rig.submit(0, Write, 16..24, 1);
    rig.cancel(0, 1);
    assert_eq!(errors(&mut rig, 0), [Some(Error::Cancelled)]);
    rig.submit(0, Read, 0..8, 2);
    rig.submit(0, Write, 16..24, 3);
    assert_eq!(rig.dispatch(0), [(Write, 0..8), (Write, 16..24)]);
    rig.answer(0, 0, Status::OK);
    assert_eq!(rig.dispatch(0), [(Write, 16..24), (Read, 0..8)]);
}

#[test]
fn a_cancelled_request_is_not_sent_again_and_its_buffer_is_not_trusted() {
    let mut rig = Rig::new(1);
    rig.submit(0, Read, 0..8, 1);
    rig.dispatch(0);
    rig.cancel(0, 1);
    assert!(rig.finished(0).is_empty());
    rig.reconnect(8);
    assert!(rig.finished(0)[0].is_exposed && rig.dispatch(0).is_empty());
}

#[test]
fn a_reply_from_a_connection_that_has_ended_acknowledges_nothing() {
    let mut rig = Rig::new(1);
    rig.submit(0, Write, 0..8, 1);
    rig.dispatch(0);
    rig.queues[0].1.is_up = false;
    rig.answer(0, 0, Status::OK);
    assert!(rig.finished(0).is_empty() && rig.state.durability().is_clean());
    rig.reconnect(8);
    assert_eq!(rig.dispatch(0), [(Write, 0..8)]);
}

#[test]
fn a_flush_covers_what_had_completed_on_any_queue_when_it_was_sent() {
    let mut rig = Rig::new(2);
    rig.submit(0, Write, 0..8, 1);
    rig.dispatch(0);
    for covers_the_write in [false, true] {
        rig.submit(1, Flush, 0..0, 2);
        rig.dispatch(1);
        if !covers_the_write {
            rig.answer(0, 0, Status::OK);
        }
        rig.answer(1, 0, Status::OK);
        assert_eq!(rig.state.durability().is_clean(), covers_the_write);
    }
}

#[test]
fn a_failed_flush_fails_all_later_ones_on_every_connection() {
    let mut rig = Rig::new(2);
    for (queue, status) in [(0, Status::IO_ERROR), (1, Status::OK)] {
        rig.submit(queue, Flush, 0..0, 0);
        rig.dispatch(queue);
        rig.answer(queue, 0, status);
        assert_eq!(errors(&mut rig, queue), [Some(Error::Failed(Failure::Io))]);
        rig.reconnect(8);
    }
}

#[test]
fn every_change_of_a_forced_request_is_forced() {
    let mut rig = Rig::new(1);
    let (forced, kept) = (Request::FORCE_UNIT_ACCESS, Request::KEEP_ALLOCATED);
    rig.queues[0].0.submit(PendingRequest::new(WriteZeroes, 7..16, forced | kept, None, 0));
    rig.dispatch(0);
    let mut seen = Vec::new();
    while let Some(sent) = rig.queues[0].1.sent.first() {
        seen.push((sent.operation, sent.flags));
        rig.answer(0, 0, Status::OK);
    }
    assert_eq!(seen, [(Read, 0), (WriteZeroes, forced | kept), (Write, forced)]);
    assert!(rig.state.durability().is_clean());
}

#[test]
fn a_request_stops_at_its_first_failure_and_frees_its_block() {
    let mut rig = Rig::new(2);
    rig.submit(0, Write, 1..2, 1);
    rig.submit(0, Write, 16..128, 2);
    rig.dispatch(0);
    for _ in 0..4 {
        rig.answer(0, 0, Status::NO_SPACE);
    }
    assert_eq!(rig.dispatch(0), []);
    assert_eq!(errors(&mut rig, 0), vec![Some(Error::Failed(Failure::NoSpace)); 2]);
    rig.submit(1, Write, 0..8, 3);
    assert_eq!(rig.dispatch(1), [(Write, 0..8)]);
}
