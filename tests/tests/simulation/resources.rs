//! Counts what the roles hold, so that a run can check that they let go of it.

use std::cell::RefCell;

thread_local! {
    static LIVE: RefCell<Vec<Kind>> = RefCell::default();
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    ChannelEnd,
    LinkEnd,
    QueueEnd,
    Attachment,
    VolumeQueue,
}

/// Counts as one of its kind until it is dropped.
pub struct Counted(Kind);

impl Counted {
    pub fn new(kind: Kind) -> Self {
        LIVE.with_borrow_mut(|live| live.push(kind));
        Self(kind)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        LIVE.with_borrow_mut(|live| live.remove(live.iter().position(|&it| it == self.0).unwrap()));
    }
}

pub fn live() -> Vec<Kind> {
    LIVE.with_borrow(Vec::clone)
}
