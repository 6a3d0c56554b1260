//! Sending a job's parts, and taking in their replies.

use zcstore_protocol::{self as protocol, Operation, Status, VolumeOffset};

use super::{Bytes, JobId, PartId, Port, Scheduler};
use crate::data_path::Command;
use crate::disk::durability::{Durability, Mark};
use crate::disk::exclusion::Reservation;
use crate::disk::split::{Method, Part};
use crate::{Error, Failure};

pub struct InFlight<B> {
    pub job: JobId,
    pub part: Part,
    /// What was sent. A patch first reads and then writes.
    operation: Operation,
    /// Present unless the method is direct.
    reservation: Option<Reservation<B>>,
    /// For a flush.
    mark: Mark,
}

impl<B: Bytes> Scheduler<B> {
    /// Sends all that can go now.
    #[inline]
    pub fn dispatch(&mut self, port: &mut impl Port<B>, durability: Durability<'_>) {
        while let Some(&id) = self.waiting.front() {
            if let Some((part, messages)) =
                self.jobs[id.0].next_part(port.geometry(), port.max_segments())
            {
                if self.must_follow(id) {
                    self.followers.extend(self.waiting.pop_front());
                    continue;
                }
                let end = part.wanted.end;
                if messages > port.room() || !self.start(id, part, port, durability) {
                    if self.jobs[id.0].error.is_some() {
                        continue;
                    }
                    return;
                }
                let job = &mut self.jobs[id.0];
                job.next = Some(end);
                if end < job.range.end {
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
        id: JobId,
        part: Part,
        port: &mut impl Port<B>,
        durability: Durability<'_>,
    ) -> bool {
        let (job, slot) = (&mut self.jobs[id.0], self.parts.vacant_key());
        if self.parts.len() >= port.member().slots() || !port.adopt(job) {
            return false;
        }
        let member = port.member();
        let changed = if job.operation.modifies() { part.blocks.clone() } else { 0..0 };
        let needs_no_reservation = part.method == Method::Direct
            && self.reservation.is_none()
            && (changed.is_empty() || member.try_publish(slot, &changed));
        let mut reservation = None;
        if !needs_no_reservation {
            // It was whole blocks when it was submitted, but this connection has larger ones.
            if part.method == Method::Patch && !port.has_claim() {
                job.error = Some(Error::partial_block(port.geometry().io_alignment as usize));
                return false;
            }
            self.reservation = self.reservation.take().or_else(|| member.reserve(&changed));
            let Some(mut granted) = self.reservation.take_if(|it| member.is_granted(it, &changed))
            else {
                return false;
            };
            if part.method == Method::Direct {
                member.publish(slot, &changed, granted);
            } else {
                job.was_copied = true;
                if (part.method, job.operation) == (Method::Bounce, Operation::Write)
                    && let Err(error) = job.copy_to(&mut granted.scratch, &part)
                {
                    job.error = Some(error);
                    member.release(granted);
                    return false;
                }
                reservation = Some(granted);
            }
        }
        let operation = if part.method == Method::Patch { Operation::Read } else { job.operation };
        let mark = if operation == Operation::Flush { durability.mark() } else { Mark::default() };
        job.parts_in_flight += 1;
        self.parts.insert(InFlight { job: id, part, operation, reservation, mark });
        self.send(PartId(slot), port);
        true
    }

    #[inline]
    fn send(&mut self, id: PartId, port: &mut impl Port<B>) {
        let InFlight { job, part, operation, reservation, .. } = &self.parts[id.0];
        let job = &mut self.jobs[job.0];
        job.was_sent = true;
        let (data, flags) = match reservation {
            Some(it) if operation.modifies() => {
                (Some((&it.scratch, 0)), job.flags & protocol::Request::FORCE_UNIT_ACCESS)
            }
            Some(it) => (Some((&it.scratch, 0)), 0),
            None => (job.buffer.as_ref().map(|it| (it, job.within(&part.wanted).start)), job.flags),
        };
        let (offset, length) =
            (VolumeOffset(part.blocks.start), (part.blocks.end - part.blocks.start) as u32);
        let command = Command { operation: *operation, offset, length, flags, data };
        let sent = match reservation.is_some() || job.segments.is_empty() {
            true => port.send(id, command),
            false => port.send_segments(id, command, &job.segments, job.within(&part.wanted).start),
        };
        if let Err(error) = sent {
            self.end_part(id, Err(error), port);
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
            let InFlight { job, operation, .. } = self.parts[id.0];
            has_changes |= operation.modifies() && self.jobs[job.0].needs_flush();
            if operation == Operation::Flush && status != Status::OK {
                durability.note_failed_flush();
            }
        }
        if has_changes && port.is_up() {
            durability.note_changes();
        }
        if !port.is_up() {
            return;
        }
        for &(id, status) in replies {
            let InFlight { job, part, operation, reservation, mark } = &mut self.parts[id.0];
            let (job, mut result) = (&mut self.jobs[job.0], Error::unless_ok(status));
            match (*operation, reservation) {
                _ if result.is_err() => {}
                (Operation::Flush, _) if !durability.note_flush(*mark) => {
                    result = Err(Error::Failed(Failure::Io));
                }
                (Operation::Read, Some(it)) if part.method == Method::Bounce => {
                    result = job.copy_from(&it.scratch, part);
                }
                (Operation::Read, Some(it)) if job.error.is_none() => {
                    result = job.copy_to(&mut it.scratch, part);
                    if result.is_ok() {
                        *operation = Operation::Write;
                        self.send(id, port);
                        continue;
                    }
                }
                _ => {}
            }
            self.end_part(id, result, port);
        }
    }

    #[inline]
    fn end_part(&mut self, id: PartId, result: Result<(), Error>, port: &impl Port<B>) {
        let InFlight { job: job_id, reservation, .. } = self.parts.remove(id.0);
        match reservation {
            Some(reservation) => port.member().release(reservation),
            None => port.member().withdraw(id.0),
        }
        let job = &mut self.jobs[job_id.0];
        job.parts_in_flight -= 1;
        if let Err(error) = result {
            job.error.get_or_insert(error);
        }
        self.finish_if_done(job_id);
    }
}

#[cfg(test)]
impl<B> Scheduler<B> {
    /// The memory that a part in flight has named.
    pub fn buffer_of(&mut self, id: PartId) -> &mut B {
        let InFlight { job, reservation, .. } = &mut self.parts[id.0];
        reservation.as_mut().map(|it| &mut it.scratch).or(self.jobs[job.0].buffer.as_mut()).unwrap()
    }
}
