//! Keeps a write from taking effect once its host may have sent it elsewhere.
//!
//! A host that gives a path up closes the path's I/O queues, and then sends their commands on another.
//! The first copies may arrive any time later, and make their controller the active one. So that
//! controller changes nothing until it knows that the host still had it after it became active. From
//! then on, a command that is sent elsewhere fences this controller first.
//!
//! The proof is a command that the host could only have sent after it had read one of this
//! controller's completions. Until there is one, each change fails in a way that asks for it again.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::command::Command;

/// Until then it is 0.
const ASKED: u8 = 1;
const GIVEN: u8 = 2;

/// Linux's command ids have a tag in these bits, and count the tag's uses in the rest.
const TAG_MASK: u16 = 0x0FFF;

/// Whether a controller's host has answered. Its queues share it.
#[derive(Clone, Debug, Default)]
pub struct Proof(Arc<AtomicU8>);

impl Proof {
    /// It is not needed, or has come.
    pub fn give(&self) {
        self.0.store(GIVEN, Relaxed);
    }

    /// Whether changes are carried out.
    #[inline]
    pub fn is_given(&self) -> bool {
        self.0.load(Relaxed) == GIVEN
    }

    /// Whether a change has been sent back, and the host has not answered.
    pub fn is_awaited(&self) -> bool {
        self.0.load(Relaxed) == ASKED
    }

    pub(super) fn ask(&self) {
        self.0.fetch_max(ASKED, Relaxed);
    }
}

/// The commands that one queue has taken since its controller became active.
pub struct Witness {
    seen: Vec<Command>,
    entries: usize,
}

impl Witness {
    pub fn new(entries: u16) -> Self {
        Self { seen: Vec::new(), entries: entries.into() }
    }

    /// Whether `command` cannot have been under way together with all the earlier ones: the queue has
    /// no room for that, or it has the id of one, or it is Linux's retry of one.
    pub fn is_new(&mut self, command: &Command) -> bool {
        let follows = |earlier: &Command| {
            let content =
                |command: &Command| (command.opcode, command.qword(10), command.dword(12));
            let is_same_tag = (earlier.id.get() ^ command.id.get()) & TAG_MASK == 0;
            earlier.id == command.id || (is_same_tag && content(earlier) == content(command))
        };
        let is_new = self.seen.len() == self.entries || self.seen.iter().any(follows);
        self.seen.push(*command);
        is_new
    }
}
