//! A disk queue's data path on one connection.

use std::sync::Arc;

use zcstore_protocol::{Depth, Geometry, Status};

use crate::data_path::{Command, DataPath};
use crate::disk::durability::Durability;
use crate::disk::exclusion::Member;
use crate::disk::scheduler::{Job, PartId, Port, Scheduler};
use crate::disk::session::Session;
use crate::{Buffer, Error};

pub struct QueuePath {
    pub path: DataPath<PartId>,
    member: Member<Buffer>,
    replies: Vec<(PartId, Status)>,
    /// A buffer was lent after the path was opened, and a peer of the first release cannot add it.
    lacks_region: bool,
    session: Arc<Session>,
}

impl QueuePath {
    pub async fn open(session: Arc<Session>, slots: Depth) -> Result<Box<Self>, Error> {
        let path = DataPath::open(&session.connection, slots).await?;
        let (member, replies) =
            (session.exclusion.join(slots.get()), Vec::with_capacity(slots.get()));
        Ok(Box::new(Self { path, member, replies, lacks_region: false, session }))
    }

    /// Whether another data path must take this one's place.
    #[inline]
    pub fn is_spent(&self) -> bool {
        !self.is_up() || (self.lacks_region && self.path.in_flight() == 0)
    }

    #[inline]
    pub fn send_ready(&mut self, scheduler: &mut Scheduler<Buffer>, durability: Durability<'_>) {
        if self.is_up() {
            scheduler.dispatch(self, durability);
            self.path.send();
        }
    }

    /// Returns how many replies there were.
    #[inline]
    pub fn receive(
        &mut self,
        scheduler: &mut Scheduler<Buffer>,
        durability: Durability<'_>,
    ) -> usize {
        self.path.receive(|part, status| self.replies.push((part, status)));
        let count = self.replies.len();
        if count > 0 {
            let mut replies = std::mem::take(&mut self.replies);
            scheduler.complete(&replies, self, durability);
            replies.clear();
            self.replies = replies;
        } else if self.path.in_flight() > 0 {
            self.path.check_timeout();
        }
        count
    }
}

impl Port<Buffer> for QueuePath {
    #[inline]
    fn geometry(&self) -> &Geometry {
        self.path.geometry()
    }

    #[inline]
    fn member(&self) -> &Member<Buffer> {
        &self.member
    }

    #[inline]
    fn is_up(&self) -> bool {
        self.path.control.fault().is_none()
    }

    #[inline]
    fn adopt(&mut self, job: &mut Job<Buffer>) -> bool {
        let skip = job.overwritten_bytes();
        let Some(buffer) = &mut job.buffer else { return true };
        if !self.session.adopt(buffer, skip) {
            return false;
        }
        job.is_exposed = false;
        self.lacks_region = !self.path.knows(buffer.region);
        !self.lacks_region
    }

    #[inline]
    fn send(&mut self, part: PartId, command: Command<'_, Buffer>) -> Result<(), Error> {
        self.path.message(command).map(|message| self.path.push(message, part))
    }
}
