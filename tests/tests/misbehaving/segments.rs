//! Segments that do not add up to a request.

use zcstore_harness::Wire;
use zcstore_protocol::{RegionId, Request, Status, Tag};

use crate::bad_relay::rig_and_relay;
use crate::mock::{Initiator, READ};
use crate::rig::Rig;

const FIRST: Request = Request { flags: Request::MORE, ..READ };
const SECOND: Request = Request { tag: Tag { slot: READ.tag.slot + 1, ..READ.tag }, ..READ };
const UNSOUND: Request = Request { region: RegionId(9), ..SECOND };

#[test]
fn the_target_waits_for_no_segment_after_a_request_that_does_not_fit() {
    let (_rig, mut relay) = rig_and_relay(Wire::Shm);
    let (_region, mut queue) = relay.ready();
    // The sound one starts at the same offset as the first.
    for (second, status) in [(SECOND, Status::OK), (UNSOUND, Status::OUT_OF_RANGE)] {
        [FIRST, second].into_iter().for_each(|it| queue.send(it));
        let mut replies = [(); 2].map(|()| queue.receive()).map(|it| (it.tag.slot, it.status));
        replies.sort_by_key(|it| it.0);
        assert_eq!(replies, [(FIRST.tag.slot, Status::OK), (second.tag.slot, status)]);
    }
    assert_eq!(queue.status_of(FIRST), Status::OK, "nor for ever");
    relay.close();
}

#[test]
fn the_relay_ends_a_connection_whose_request_it_cannot_finish() {
    let rig = Rig::new(Wire::Shm);
    let (initiator, _region, mut queue) = Initiator::ready(&rig.servers.channel);
    [FIRST, UNSOUND].into_iter().for_each(|it| queue.send(it));
    initiator.assert_blamed("sent an unsound segment");
}
