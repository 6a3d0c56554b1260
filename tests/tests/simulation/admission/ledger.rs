//! Every request, and what has become of each write. A write is one block, which holds its number.

use std::cell::RefCell;

use super::rights::{self, ClientNumber, TurnId};
use crate::census::{self, events};
use crate::storage::Contents;
use crate::timeline::{Time, now};
use crate::volume::BLOCK_BYTES;

/// Few, so that a late write nearly always meets a newer one.
pub const BLOCKS: usize = 4;

events! {
    enum CacheEvent {
        AcknowledgedWriteLost,
        /// A writer with nothing unflushed has gone on.
        FlushedAfterLossOfCache,
        FlushFailed,
    }
}

thread_local! {
    static LEDGER: RefCell<Ledger> = RefCell::default();
}

pub fn reset() {
    LEDGER.take();
}

pub fn with<T>(act: impl FnOnce(&mut Ledger) -> T) -> T {
    LEDGER.with_borrow_mut(act)
}

/// Numbers the requests in the order of their submission.
pub type RequestId = usize;

/// One run of a writer's program.
#[derive(Clone, Copy)]
pub struct Author {
    pub client: ClientNumber,
    pub turn: TurnId,
    pub started: Time,
}

struct Request {
    author: Author,
    submitted: Time,
    is_write: bool,
    /// The first request that was submitted after it had succeeded.
    acknowledged: Option<RequestId>,
    has_landed: bool,
    is_durable: bool,
}

#[derive(Default)]
pub struct Ledger {
    requests: Vec<Request>,
    /// What has landed last on each block.
    newest: [Option<RequestId>; BLOCKS],
    /// The writes that are only in the cache, and when they landed.
    cached: Vec<(RequestId, Time)>,
    lost_cache: Option<Time>,
}

impl Ledger {
    pub fn submit(&mut self, author: Author, is_write: bool) -> RequestId {
        let (acknowledged, has_landed, is_durable) = Default::default();
        let submitted = now();
        self.requests.push(Request {
            author,
            submitted,
            is_write,
            acknowledged,
            has_landed,
            is_durable,
        });
        self.requests.len() - 1
    }

    pub fn acknowledge(&mut self, id: RequestId) {
        self.requests[id].acknowledged = Some(self.requests.len());
        let Request { author, submitted, is_write, has_landed, .. } = self.requests[id];
        rights::with(|rights| rights.note_service(author.turn, submitted));
        if is_write {
            return assert!(has_landed, "write {id} is acknowledged before it has landed");
        }
        let own =
            self.requests.iter().enumerate().filter(|(_, old)| old.author.turn == author.turn);
        for (write, old) in own.filter(|(_, old)| old.is_write && old.ended_before(id)) {
            assert!(old.is_durable, "flush {id} succeeds, and write {write} is lost or unsynced");
        }
        let has_survived =
            self.lost_cache.is_some_and(|lost| (author.started..submitted).contains(&lost));
        census::record_if(has_survived, CacheEvent::FlushedAfterLossOfCache);
    }

    fn land(&mut self, block: usize, id: RequestId) {
        let write = &self.requests[id];
        if let Some(newest) = self.newest[block].replace(id) {
            let (ours, theirs) = (write.author, self.requests[newest].author);
            let is_predecessors = ours.client == theirs.client && ours.started < theirs.started;
            let is_older = is_predecessors || write.ended_before(newest);
            assert!(!is_older, "write {id} lands over the newer write {newest}");
        }
        rights::with(|rights| rights.note_landing(write.author.turn));
        self.requests[id].has_landed = true;
        self.cached.push((id, now()));
    }
}

impl Request {
    fn ended_before(&self, other: RequestId) -> bool {
        self.acknowledged.is_some_and(|next| next <= other)
    }
}

pub fn encode(id: RequestId) -> Vec<u8> {
    id.to_le_bytes().repeat(BLOCK_BYTES / size_of::<RequestId>())
}

/// The volume's data, which the ledger keeps.
pub struct LedgerContents;

impl Contents for LedgerContents {
    fn blocks(&self) -> usize {
        BLOCKS
    }

    fn read(&self, _: usize) -> Vec<u8> {
        unreachable!("these writers do not read")
    }

    fn write(&self, block: usize, bytes: &[u8], _: Time) {
        let id = RequestId::from_le_bytes(*bytes.first_chunk().unwrap());
        assert!(bytes == encode(id), "block {block} is torn");
        with(|ledger| ledger.land(block, id));
    }

    fn sync(&self, began: Time) {
        with(|ledger| {
            for (id, _) in ledger.cached.extract_if(.., |(_, landed)| *landed <= began) {
                ledger.requests[id].is_durable = true;
            }
        });
    }

    fn lose_cache(&self) {
        with(|ledger| {
            ledger.lost_cache = Some(now());
            for (id, _) in ledger.cached.drain(..) {
                let is_acknowledged = ledger.requests[id].acknowledged.is_some();
                census::record_if(is_acknowledged, CacheEvent::AcknowledgedWriteLost);
            }
        });
    }
}
