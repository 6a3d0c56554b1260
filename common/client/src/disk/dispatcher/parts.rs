//! Sending a request's parts, and taking in their replies.

use zcstore_protocol::{self as protocol, Operation, Status, VolumeOffset};

use super::{Bytes, Dispatcher, PartId, PartIo, Port, RequestId};
use crate::disk::durability::{Durability, Mark};
use crate::disk::exclusion::Reservation;
use crate::disk::split::{Method, Part};
use crate::{Error, Failure};

pub struct InFlight<B> {
    pub request: RequestId,
    pub part: Part,
    /// What was sent. A patch first reads and then writes.
    operation: Operation,
    /// Present unless the method is direct.
    reservation: Option<Reservation<B>>,
    /// For a flush.
    mark: Mark,
}

impl<B: Bytes> Dispatcher<B> {
    /// Sends all that can go now.
    #[inline]
    pub fn dispatch(&mut self, port: &mut impl Port<B>, durability: Durability<'_>) {
        while let Some(&id) = self.waiting.front() {
            if let Some((part, messages)) =
                self.requests[id.0].next_part(port.geometry(), port.max_segments())
            {
                if self.must_follow(id) {
                    self.followers.extend(self.waiting.pop_front());
                    continue;
                }
                let end = part.wanted.end;
                if messages > port.room() || !self.start(id, part, port, durability) {
                    if self.requests[id.0].error.is_some() {
                        continue;
                    }
                    return;
                }
                let request = &mut self.requests[id.0];
                request.next = Some(end);
                if end < request.range.end {
                    continue;
                }
            } else {
                self.release_reservation(Some(port.member()));
            }
            self.waiting.pop_front();
            self.stop_sending(id);
        }
    }

    /// Returns whether the part could go.
    #[inline]
    fn start(
        &mut self,
        id: RequestId,
        part: Part,
        port: &mut impl Port<B>,
        durability: Durability<'_>,
    ) -> bool {
        let (request, slot) = (&mut self.requests[id.0], self.parts.next_index());
        if self.parts.len() >= port.member().slots() || !port.adopt(request) {
            return false;
        }
        let member = port.member();
        // Only a client with the claim patches blocks, and has to keep other changes from those.
        let changed = if request.operation.modifies() && port.has_claim() {
            part.blocks.clone()
        } else {
            0..0
        };
        let needs_no_reservation = part.method == Method::Direct
            && self.reservation.is_none()
            && (changed.is_empty() || member.try_publish(slot, &changed));
        let mut reservation = None;
        if !needs_no_reservation {
            // It was whole blocks when it was submitted, but this connection has larger ones.
            if part.method == Method::Patch && !port.has_claim() {
                request.error =
                    Some(Error::partial_block(port.geometry().io_alignment as usize).into());
                return false;
            }
            self.reservation = self.reservation.take().or_else(|| member.reserve(&changed));
            let Some(mut granted) =
                self.reservation.take_if(|held| member.is_granted(held, &changed))
            else {
                return false;
            };
            if part.method == Method::Direct {
                member.publish(slot, &changed, granted);
            } else {
                request.was_copied = true;
                if (part.method, request.operation) == (Method::Bounce, Operation::Write)
                    && let Err(error) = request.copy_to(&mut granted.scratch, &part)
                {
                    request.error = Some(error.into());
                    member.release(granted);
                    return false;
                }
                reservation = Some(granted);
            }
        }
        let operation =
            if part.method == Method::Patch { Operation::Read } else { request.operation };
        let mark = if operation == Operation::Flush { durability.mark() } else { Mark::default() };
        request.parts_in_flight += 1;
        self.parts.insert(InFlight { request: id, part, operation, reservation, mark });
        self.send(PartId(slot), port);
        true
    }

    #[inline(always)]
    fn send(&mut self, id: PartId, port: &mut impl Port<B>) {
        let InFlight { request, part, operation, reservation, .. } = &self.parts[id.0];
        let request = &mut self.requests[request.0];
        request.was_sent = true;
        let (data, flags) = match reservation {
            Some(held) if operation.modifies() => {
                (Some((&held.scratch, 0)), request.flags & protocol::Request::FORCE_UNIT_ACCESS)
            }
            Some(held) => (Some((&held.scratch, 0)), 0),
            None => (
                request.buffer.as_ref().map(|buffer| (buffer, request.within(&part.wanted).start)),
                request.flags,
            ),
        };
        let (offset, length) =
            (VolumeOffset(part.blocks.start), (part.blocks.end - part.blocks.start) as u32);
        let io = PartIo { operation: *operation, offset, length, flags, data };
        let sent = match reservation.is_some() || request.segments.is_empty() {
            true => port.send(id, io),
            false => {
                port.send_segments(id, io, &request.segments, request.within(&part.wanted).start)
            }
        };
        if let Err(error) = sent {
            request.error.get_or_insert(error.into());
            self.end_part(id, port);
        }
    }

    /// Takes a batch of replies. If the connection has ended, they are ignored, and
    /// [`Self::restart`] must follow: its successor may have been judged without them.
    #[inline]
    pub fn complete(
        &mut self,
        replies: &[(PartId, Status)],
        port: &mut impl Port<B>,
        durability: Durability<'_>,
    ) {
        let mut has_changes = false;
        for &(id, status) in replies {
            let InFlight { request, operation, .. } = self.parts[id.0];
            has_changes |= operation.modifies() && self.requests[request.0].needs_flush();
            if operation == Operation::Flush && status != Status::OK {
                durability.note_failed_flush();
            }
        }
        if has_changes && port.may_acknowledge() {
            durability.note_changes();
        }
        if !port.may_acknowledge() {
            return;
        }
        for &(id, status) in replies {
            let InFlight { request, part, operation, reservation, mark } = &mut self.parts[id.0];
            // Nearly every reply is one of these.
            if status == Status::OK && reservation.is_none() && *operation != Operation::Flush {
                self.end_part(id, port);
                continue;
            }
            let (request, mut result) = (&mut self.requests[request.0], Error::unless_ok(status));
            match (*operation, reservation) {
                _ if result.is_err() => {}
                (Operation::Flush, _) if !durability.note_flush(*mark) => {
                    result = Err(Error::Failed(Failure::Io));
                }
                (Operation::Read, Some(held)) if part.method == Method::Bounce => {
                    result = request.copy_from(&held.scratch, part);
                }
                (Operation::Read, Some(held)) if request.error.is_none() => {
                    result = request.copy_to(&mut held.scratch, part);
                    if result.is_ok() {
                        *operation = Operation::Write;
                        self.send(id, port);
                        continue;
                    }
                }
                _ => {}
            }
            if let Err(error) = result {
                request.error.get_or_insert(error.into());
            }
            self.end_part(id, port);
        }
    }

    #[inline(always)]
    fn end_part(&mut self, id: PartId, port: &impl Port<B>) {
        let part = &mut self.parts[id.0];
        let request_id = part.request;
        match part.reservation.take() {
            Some(reservation) => port.member().release(reservation),
            None => port.member().withdraw(id.0),
        }
        self.parts.vacate([id.0]);
        self.requests[request_id.0].parts_in_flight -= 1;
        self.finish_if_done(request_id);
    }
}

#[cfg(test)]
impl<B> Dispatcher<B> {
    /// The memory that a part in flight has named.
    pub fn buffer_of(&mut self, id: PartId) -> &mut B {
        let InFlight { request, reservation, .. } = &mut self.parts[id.0];
        reservation
            .as_mut()
            .map(|held| &mut held.scratch)
            .or(self.requests[request.0].buffer.as_mut())
            .unwrap()
    }
}
