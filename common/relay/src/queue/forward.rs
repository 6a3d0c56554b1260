//! The relay's data path for one queue: check, remember, forward, and match the reply.

use std::time::{Duration, Instant};

use zcstore_control::RegionChange;
use zcstore_metrics::Recorder;
use zcstore_protocol::control::{Fault, Role};
use zcstore_protocol::{Bounds, Checked, Depth, Operation, RegionId, Request, SlotTable};
use zcstore_transport::{Downstream, Error, Requester, Responder, Upstream};
use zcstore_worker::Polled;

/// A failure on one of a queue's two hops.
pub struct HopError(pub Role, pub Error);

impl HopError {
    pub fn channel(error: Error) -> Self {
        Self(Role::Initiator, error)
    }

    pub fn fabric(error: Error) -> Self {
        Self(Role::Target, error)
    }

    pub fn fault(self) -> Fault {
        self.1.blame(Role::Relay, self.0)
    }
}

struct Forwarded {
    operation: Operation,
    region: RegionId,
    /// A request is counted with its last segment, which has the bytes of them all here.
    bytes: Option<u32>,
}

pub struct Forwarder<C: ?Sized, F: ?Sized> {
    pub initiator: Downstream<C>,
    pub target: Upstream<Checked, F>,
    slots: SlotTable<Forwarded>,
    /// The bytes so far of a request whose last segment has yet to come.
    unfinished_bytes: u32,
    recorder: Option<Recorder>,
    bounds: Bounds,
}

impl<C: Responder + ?Sized, F: Requester<Checked> + ?Sized> Forwarder<C, F> {
    pub fn new(
        channel: Box<C>,
        fabric: Box<F>,
        depth: Depth,
        bounds: Bounds,
        io_timeout: Duration,
        recorder: Option<Recorder>,
        now: Instant,
    ) -> Self {
        Self {
            initiator: Downstream::new(channel, depth),
            // Half, so that the initiator hears from us who is at fault before it blames us.
            target: Upstream::new(fabric, depth, io_timeout / 2, now),
            slots: SlotTable::new(depth),
            unfinished_bytes: 0,
            recorder,
            bounds,
        }
    }

    pub fn in_flight(&self) -> usize {
        self.slots.in_flight()
    }

    /// Returns whether the change is complete. If not, it has to be called again.
    pub fn change_region(&mut self, change: &RegionChange) -> Result<bool, HopError> {
        let is_in_use =
            |id| self.slots.values().any(|it| it.operation.has_payload() && it.region == id);
        let Some((id, region)) = change.apply(&mut self.bounds, is_in_use) else {
            return Ok(false);
        };
        self.target.end_mut().set_region(id, region).map(|()| true).map_err(HopError::fabric)
    }

    /// Takes the initiator's new requests. Returns whether there was anything.
    ///
    /// While it `is_draining`, it takes only probes and the rest of a request that has begun. Other
    /// requests fail when the connection ends.
    pub fn take_requests(&mut self, now: Instant, is_draining: bool) -> Result<bool, HopError> {
        let Self { initiator, target, slots, unfinished_bytes, recorder, bounds } = self;
        let taken = initiator.receive(slots.in_flight(), |request| match bounds.check(request) {
            _ if is_draining && *unfinished_bytes == 0 => Ok(None),
            Ok(checked) => {
                *unfinished_bytes = unfinished_bytes.saturating_add(checked.length);
                let bytes =
                    (!checked.has_flag(Request::MORE)).then(|| std::mem::take(unfinished_bytes));
                slots.begin(
                    checked.tag,
                    Forwarded { operation: checked.operation(), region: checked.region, bytes },
                )?;
                if let (Some(recorder), Some(_)) = (&mut *recorder, bytes) {
                    recorder.begin(checked.tag.slot, now);
                }
                target.push(checked);
                Ok(None)
            }
            // The target would wait for it.
            Err(refusal) if *unfinished_bytes > 0 => {
                Err(Error::Peer(format!("sent an unsound segment: {refusal}")))
            }
            Err(refusal) => {
                if let Some(recorder) = recorder {
                    recorder.refuse(request.opcode, refusal.status());
                }
                Ok(Some(refusal.status()))
            }
        });
        taken.map_err(HopError::channel)
    }

    /// Sends the requests that were taken to the target, and its replies to the initiator.
    pub fn exchange(&mut self, now: Instant) -> Result<Polled, HopError> {
        let Self { initiator, target, slots, recorder, .. } = self;
        let forwarded = target.send().map_err(HopError::fabric)?;

        let before = slots.in_flight();
        let heard = target.receive(|reply| {
            let Forwarded { operation, bytes, .. } = slots.finish(reply.tag)?;
            if let (Some(recorder), Some(bytes)) = (&mut *recorder, bytes) {
                recorder.end(reply.tag.slot, operation, bytes, reply.status);
            }
            initiator.push(reply);
            Ok(())
        });
        if let Some(recorder) = recorder {
            recorder.publish();
        }
        // Replies that came ahead of a failure are still delivered.
        let replied = initiator.send().map_err(HopError::channel)?;
        let heard = heard.map_err(HopError::fabric)?;

        if !heard && slots.in_flight() > 0 {
            target.watch(now).map_err(HopError::fabric)?;
        }
        Ok(Polled::new(forwarded || heard || replied, before - slots.in_flight()))
    }
}
