//! A disk queue's data path on one connection.

use std::sync::Arc;

use zcstore_protocol::limits::MAX_SEGMENTS;
use zcstore_protocol::{Depth, Geometry, Request, Status};

use crate::data_path::{Command, DataPath};
use crate::disk::durability::Durability;
use crate::disk::exclusion::Member;
use crate::disk::lent_file::Segment;
use crate::disk::scheduler::{Job, PartId, Port, Scheduler};
use crate::disk::segments::{Piece, Segments};
use crate::disk::session::Session;
use crate::{Buffer, Error};

pub struct QueuePath {
    pub inner: DataPath<PartId>,
    member: Member<Buffer>,
    /// For each part: how many of its messages have yet to be answered, and how the others went.
    unanswered: Box<[(usize, Status)]>,
    replies: Vec<(PartId, Status)>,
    max_segments: usize,
    session: Arc<Session>,
}

impl QueuePath {
    /// It has `slots` parts in flight at most, in `messages`.
    pub async fn open(
        session: Arc<Session>,
        slots: usize,
        messages: Depth,
    ) -> Result<Box<Self>, Error> {
        Ok(Box::new(Self {
            inner: DataPath::open(&session.connection, messages).await?,
            member: session.exclusion.join(slots),
            unanswered: vec![(0, Status::OK); slots].into(),
            replies: Vec::with_capacity(slots),
            max_segments: messages.get().min(MAX_SEGMENTS),
            session,
        }))
    }

    /// Whether another data path must take this one's place.
    #[inline]
    pub fn is_spent(&self) -> bool {
        !self.is_up()
    }

    #[inline]
    pub fn send_ready(&mut self, scheduler: &mut Scheduler<Buffer>, durability: Durability<'_>) {
        if self.is_up() {
            scheduler.dispatch(self, durability);
            self.inner.send();
        }
    }

    /// Returns how many replies there were.
    #[inline]
    pub fn receive(
        &mut self,
        scheduler: &mut Scheduler<Buffer>,
        durability: Durability<'_>,
    ) -> usize {
        let mut count = 0;
        self.inner.receive(|part, status| {
            let (left, outcome) = &mut self.unanswered[part.0];
            (*left, count) = (*left - 1, count + 1);
            if status != Status::OK {
                *outcome = status;
            }
            if *left == 0 {
                self.replies.push((part, std::mem::replace(outcome, Status::OK)));
            }
        });
        if count > 0 {
            let mut replies = std::mem::take(&mut self.replies);
            scheduler.complete(&replies, self, durability);
            replies.clear();
            self.replies = replies;
        } else if self.inner.in_flight() > 0 {
            self.inner.check_timeout();
        }
        count
    }
}

impl Port<Buffer> for QueuePath {
    #[inline]
    fn geometry(&self) -> &Geometry {
        self.inner.geometry()
    }

    #[inline]
    fn member(&self) -> &Member<Buffer> {
        &self.member
    }

    #[inline]
    fn is_up(&self) -> bool {
        self.inner.control.fault().is_none()
    }

    fn has_claim(&self) -> bool {
        self.session.connection.options.access == crate::Access::Exclusive
    }

    #[inline]
    fn room(&self) -> usize {
        self.inner.room()
    }

    #[inline]
    fn max_segments(&self) -> usize {
        self.max_segments
    }

    #[inline]
    fn adopt(&mut self, job: &mut Job<Buffer>) -> bool {
        let skip = job.overwritten_bytes();
        let Some(buffer) = &mut job.buffer else {
            // There is a new connection only once the last one's peers have let go.
            job.is_exposed = false;
            return job.segments.0.iter().all(|Segment { file, .. }| {
                file.status().map_err(|it| job.error = Some(it)).is_ok()
                    && file.region_on(self.inner.control.serial).is_some()
            });
        };
        if !self.session.adopt(buffer, skip) {
            return false;
        }
        job.is_exposed = false;
        true
    }

    #[inline]
    fn send(&mut self, part: PartId, command: Command<'_, Buffer>) -> Result<(), Error> {
        self.inner.push(self.inner.message(command)?, part);
        self.unanswered[part.0].0 = 1;
        Ok(())
    }

    #[inline]
    fn send_segments(
        &mut self,
        part: PartId,
        whole: Command<'_, Buffer>,
        segments: &Segments,
        start: usize,
    ) -> Result<(), Error> {
        let Command { mut offset, length: mut left, .. } = whole;
        for Piece { file, offset: region_offset, length } in
            segments.pieces(start..start + left as usize)
        {
            // The file has been lent to the next connection, so this one has ended meanwhile. The
            // part counts as sent, and starts again with all others.
            let Some(region) = file.region_on(self.inner.control.serial) else { break };
            let length = length as u32;
            left -= length;
            let flags = whole.flags | if left > 0 { Request::MORE } else { 0 };
            match self
                .inner
                .message_at(Command { offset, length, flags, ..whole }, (region, region_offset))
            {
                Ok(message) => self.inner.push(message, part),
                Err(error) if offset == whole.offset => return Err(error),
                // The segments that have gone cannot be taken back.
                Err(_) => {
                    self.inner.control.give_up("could not send all of a request's segments");
                    break;
                }
            }
            self.unanswered[part.0].0 += 1;
            offset.0 += u64::from(length);
        }
        Ok(())
    }
}
