//! Answers block status requests, on a thread of its own since asking the disk for its extents waits.
//!
//! QEMU asks for one extent at a time, so the rest of the last answer is kept. Its data stays true for
//! ever. Its holes stay true until the next change, and only the volume's one writer knows when that is.

use std::io;
use std::sync::mpsc::{self, Receiver, Sender};

use zcstore_client::{Disk, DiskStatus, Error, Extent};
use zcstore_os::{Waker, spawn_thread};

use super::header::{Errno, Header};
use super::reply::{self, Reply};
use super::request::RequestId;

/// The thread ends once this has been dropped and the disk closed.
pub struct Mapper {
    questions: Sender<Question>,
    answers: Receiver<(Question, Result<Vec<Extent>, Error>)>,
    unanswered: usize,
    /// How many changes this export has started.
    changes: u64,
    known: Vec<Extent>,
    is_only_writer: bool,
    disk: Disk,
}

#[derive(Clone, Copy)]
struct Question {
    id: RequestId,
    header: Header,
    changes: u64,
}

impl Mapper {
    /// It signals `waker` when there is a reply.
    pub fn start(disk: Disk, is_only_writer: bool, waker: Waker) -> io::Result<Self> {
        let ((questions, inbox), (outbox, answers)) = (mpsc::channel(), mpsc::channel());
        let mapper = Self {
            questions,
            answers,
            unanswered: 0,
            changes: 0,
            known: Vec::new(),
            is_only_writer,
            disk: disk.clone(),
        };
        let answer = move |question: Question| {
            let extents = disk.extents(question.header.offset, question.header.length.into());
            outbox.send((question, extents)).map(|()| waker.wake())
        };
        spawn_thread("mapper", || inbox.into_iter().try_for_each(answer))?;
        Ok(mapper)
    }

    #[inline]
    pub fn note_change(&mut self) {
        self.changes += 1;
        self.known.clear();
    }

    /// Returns the reply if it is known already.
    pub fn ask(&mut self, id: RequestId, header: Header) -> Option<Reply> {
        let is_true = |it: &&Extent| {
            !it.is_hole || (self.is_only_writer && self.disk.status() == DiskStatus::Connected)
        };
        let known = self
            .known
            .iter()
            .find(|it| (it.offset..it.offset + it.length).contains(&header.offset));
        if let Some(extent) = known.filter(is_true).filter(|_| header.wants_one_extent()) {
            let mut rest = *extent;
            rest.length = header.range().end.min(extent.offset + extent.length) - header.offset;
            return Some(reply::block_status(&header, &[rest]));
        }
        self.questions
            .send(Question { id, header, changes: self.changes })
            .expect("the thread outlives its handle");
        self.unanswered += 1;
        None
    }

    pub fn next_reply(&mut self) -> Option<(RequestId, Reply)> {
        let (Question { id, header, changes }, extents) =
            (self.unanswered > 0).then(|| self.answers.try_recv().ok())??;
        self.unanswered -= 1;
        let Ok(extents) = extents else {
            return Some((id, reply::outcome(&header, Some(Errno::Io))));
        };
        let reply = reply::block_status(&header, &extents);
        if changes == self.changes {
            self.known = extents;
        }
        Some((id, reply))
    }
}
