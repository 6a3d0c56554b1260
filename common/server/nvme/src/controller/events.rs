//! Asynchronous events. A host leaves a request with its controller, which answers when it has news.

use crate::capsule::{Capsule, Response};

/// How many requests a host may leave.
pub const MAX_REQUESTS: usize = 4;

const NOTICE: u64 = 2;

/// What has changed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Notice {
    Namespace,
    Path,
    List,
}

impl Notice {
    const ALL: [Self; 3] = [Self::Namespace, Self::Path, Self::List];

    /// The bit with which a host asks for it.
    pub fn flag(self) -> u32 {
        1 << [8, 11, 31][self as usize]
    }

    /// The log page that tells more.
    pub fn page(self) -> u8 {
        [0x04, 0x0C, 0x70][self as usize]
    }

    fn result(self) -> u64 {
        NOTICE | [0x00, 0x03, 0xF0][self as usize] << 8 | u64::from(self.page()) << 16
    }
}

#[derive(Default)]
pub struct Events {
    requests: Vec<Capsule>,
    /// The flags of those whose log page has not been read since.
    unread: u32,
    /// Those among them that the host has been told of.
    reported: u32,
}

impl Events {
    pub fn has_room(&self) -> bool {
        self.requests.len() < MAX_REQUESTS
    }

    pub fn hold(&mut self, request: Capsule) {
        self.requests.push(request);
    }

    pub fn raise(&mut self, notice: Notice) {
        self.unread |= notice.flag();
    }

    pub fn is_unread(&self, notice: Notice) -> bool {
        self.unread & notice.flag() != 0
    }

    pub fn note_read(&mut self, page: u8) {
        if let Some(notice) = Notice::ALL.into_iter().find(|notice| notice.page() == page) {
            self.unread &= !notice.flag();
            self.reported &= !notice.flag();
        }
    }

    /// A request that can be answered, given the flags that the host has asked for.
    pub fn next(&mut self, wanted: u32) -> Option<(Capsule, Response)> {
        let due = self.unread & !self.reported & wanted;
        let notice = Notice::ALL.into_iter().find(|notice| due & notice.flag() != 0)?;
        let request = self.requests.pop()?;
        self.reported |= notice.flag();
        Some((request, Response::result(notice.result())))
    }
}
