//! Every request, and every write that has landed. It checks each against what came before.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use zcstore_client::{Completion, Error};
use zcstore_protocol::Operation;

use crate::storage::Contents;
use crate::timeline::{Time, note};
use crate::volume::BLOCK_BYTES;

/// Few, so that requests often meet.
pub const BLOCKS: usize = 8;

thread_local! {
    pub static MODEL: RefCell<Model> = RefCell::default();
}

/// Names a connection, in the order of opening.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Serial(usize);

/// What a write puts in a block: its own user data and the block's number, over and over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp(u64);

impl Stamp {
    pub fn new(request: u64, block: usize) -> Self {
        Self(request * BLOCKS as u64 + block as u64)
    }

    fn of(bytes: &[u8]) -> Self {
        let stamp = Self(u64::from_le_bytes(*bytes.first_chunk().unwrap()));
        assert!(bytes == stamp.bytes(), "a block is torn");
        stamp
    }

    pub fn bytes(self) -> Vec<u8> {
        self.0.to_le_bytes().repeat(BLOCK_BYTES / size_of::<u64>())
    }

    fn request(self) -> u64 {
        self.0 / BLOCKS as u64
    }
}

#[derive(Clone)]
struct Accepted {
    connection: Serial,
    operation: Operation,
    blocks: Range<usize>,
    /// How many writes had landed on each block by then.
    landed_before: [usize; BLOCKS],
}

#[derive(Default)]
pub struct Model {
    last_request: u64,
    in_flight: BTreeMap<u64, Accepted>,
    /// Writes whose outcome is unknown. They may yet land.
    lost: BTreeMap<u64, Accepted>,
    history: [Vec<Stamp>; BLOCKS],
    last_opened: Serial,
    /// For each connection that has ended, the last that had been opened by then.
    ended: BTreeMap<Serial, Serial>,
    newest_writer: Serial,
}

impl Model {
    pub fn open(&mut self) -> Serial {
        self.last_opened.0 += 1;
        self.last_opened
    }

    /// The application has been told that the connection is over, or has let go of it.
    pub fn end(&mut self, connection: Serial) {
        self.ended.entry(connection).or_insert(self.last_opened);
    }

    /// The initiator has gone without collecting its completions.
    pub fn abandon(&mut self, connection: Serial) {
        self.lost.extend(self.in_flight.extract_if(.., |_, it| it.connection == connection));
        self.end(connection);
    }

    /// The user data for the next request.
    pub fn next_request(&self) -> u64 {
        self.last_request + 1
    }

    pub fn accept(&mut self, connection: Serial, operation: Operation, blocks: Range<usize>) {
        self.last_request += 1;
        let landed_before = self.history.each_ref().map(Vec::len);
        let accepted = Accepted { connection, operation, blocks, landed_before };
        self.in_flight.insert(self.last_request, accepted);
    }

    pub fn complete(&mut self, Completion { user_data: id, result, buffer, .. }: &Completion) {
        let request = self.in_flight.remove(id).expect("a request completed twice");
        let Accepted { connection, operation, ref blocks, .. } = request;
        note(format_args!("{connection:?}: {operation:?} {id} of {blocks:?}: {result:?}"));
        match (result, buffer, operation) {
            (Ok(()), Some(buffer), Operation::Read) => self.check_read(&request, buffer),
            (Ok(()), Some(_), Operation::Write) => {
                let has_landed =
                    |block: usize| self.history[block].contains(&Stamp::new(*id, block));
                assert!(blocks.clone().all(has_landed), "write {id} completed before it landed");
            }
            (Err(Error::Ended { .. }), None, Operation::Read) => self.end(connection),
            (Err(Error::OutcomeUnknown { .. }), None, Operation::Write) => {
                self.lost.insert(*id, request);
                self.end(connection);
            }
            _ => panic!("{operation:?} {id}: {result:?}, buffer given back: {}", buffer.is_some()),
        }
    }

    /// A read sees what a block held at some time while it was in flight.
    fn check_read(&self, read: &Accepted, buffer: &[u8]) {
        for (block, bytes) in read.blocks.clone().zip(buffer.chunks(BLOCK_BYTES)) {
            let (before, since) = self.history[block].split_at(read.landed_before[block]);
            let (got, old) = (Stamp::of(bytes), before.last().copied().unwrap_or_default());
            assert!(got == old || since.contains(&got), "block {block} read as {got:?}");
        }
    }

    /// The volume stores a block.
    fn land(&mut self, block: usize, bytes: &[u8]) {
        let stamp = Stamp::of(bytes);
        let id = stamp.request();
        let write = self.in_flight.get(&id).or(self.lost.get(&id));
        let &Accepted { connection, .. } = write.expect("data landed that no open write holds");
        assert_eq!(stamp, Stamp::new(id, block), "write {id} landed on the wrong block");
        assert!(!self.history[block].contains(&stamp), "write {id} landed twice");
        let newest = self.newest_writer;
        assert!(
            self.ended.get(&connection).is_none_or(|&last_opened| newest <= last_opened),
            "write {id} of {connection:?} was not fenced: it landed after a write of {newest:?}"
        );
        self.newest_writer = newest.max(connection);
        self.history[block].push(stamp);
    }

    fn stored(&self, block: usize) -> Stamp {
        self.history[block].last().copied().unwrap_or_default()
    }
}

/// The volume's data, which the model keeps.
pub struct ModelContents;

impl Contents for ModelContents {
    fn blocks(&self) -> usize {
        BLOCKS
    }

    fn read(&self, block: usize) -> Vec<u8> {
        MODEL.with_borrow(|model| model.stored(block)).bytes()
    }

    fn write(&self, block: usize, bytes: &[u8], _: Time) {
        MODEL.with_borrow_mut(|model| model.land(block, bytes));
    }
}
