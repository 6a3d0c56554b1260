//! Requests through the client library, each of which is accounted for.

use std::collections::HashMap;

use zcstore_client::{Buffer, Completion, Connection, Error, Peer, Queue, Request};
use zcstore_harness::{PATIENCE, complete};

pub const DEPTH: usize = 64;
pub const BLOCK: usize = 4096;

/// What every write stores.
const FILLING: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Read,
    Write,
}

pub const MIXED: &[Kind] = &[Kind::Read, Kind::Write];

/// A queue whose requests go round the volume's first `DEPTH` blocks.
pub struct Traffic {
    queue: Queue,
    free: Vec<Buffer>,
    /// By user data.
    outstanding: HashMap<u64, Kind>,
    submitted: u64,
}

impl Traffic {
    pub fn new(connection: &Connection) -> Self {
        // One buffer is spare, to try a request with when the others are lost.
        let free = connection.lend(DEPTH + 1, BLOCK).unwrap();
        let queue = connection.open_queue(DEPTH).unwrap();
        Self { queue, free, outstanding: HashMap::new(), submitted: 0 }
    }

    /// One that has run for a while, and has half its depth in flight.
    pub fn under_way(connection: &Connection) -> Self {
        let mut traffic = Self::new(connection);
        let mut completions = Vec::new();
        while traffic.submitted < 2 * DEPTH as u64 {
            traffic.queue.wait(&mut completions, PATIENCE);
            completions.drain(..).for_each(|it| traffic.settle(it).1.unwrap());
            traffic.fill(DEPTH / 2, MIXED);
        }
        traffic
    }

    /// Sends requests of these kinds in turn, until `depth` are outstanding.
    pub fn fill(&mut self, depth: usize, kinds: &[Kind]) {
        self.try_fill(depth, kinds).unwrap();
    }

    fn try_fill(&mut self, depth: usize, kinds: &[Kind]) -> Result<(), Error> {
        for &kind in kinds.iter().cycle().take(depth - self.outstanding.len()) {
            let offset = self.submitted % DEPTH as u64 * BLOCK as u64;
            let mut buffer = self.free.pop().unwrap();
            buffer.fill(FILLING);
            let request = match kind {
                Kind::Read => Request::read(offset, buffer),
                Kind::Write => Request::write(offset, buffer),
            };
            self.queue
                .submit(request.user_data(self.submitted))
                .map_err(|rejected| rejected.error)?;
            self.outstanding.insert(self.submitted, kind);
            self.submitted += 1;
        }
        self.queue.send();
        Ok(())
    }

    /// Asserts that a full queue of requests succeeds.
    pub fn runs_at_full_depth(&mut self) {
        self.fill(DEPTH, MIXED);
        complete(&mut self.queue).into_iter().for_each(|it| self.settle(it).1.unwrap());
        assert_eq!(self.outstanding, HashMap::new());
    }

    /// Fills the queue after `lost` has been struck, and asserts that every request completes, and
    /// that the connection is over. Only those sent before the disruption may succeed.
    pub fn fails_naming(&mut self, lost: Peer, kinds: &[Kind]) {
        let first_doomed = self.submitted;
        // The connection's thread may have seen a killed peer go already.
        if let Err(error) = self.try_fill(DEPTH, kinds) {
            assert!(matches!(error, Error::Ended { peer, .. } if peer == lost), "{error}");
        }
        for completion in complete(&mut self.queue) {
            let was_sent_before = completion.user_data < first_doomed;
            match self.settle(completion) {
                (_, Ok(())) if was_sent_before => {}
                (Kind::Read, Err(Error::Ended { peer, .. })) if peer == lost => {}
                (Kind::Write, Err(Error::OutcomeUnknown { peer, .. })) if peer == lost => {}
                other => panic!("{other:?} after the loss of the {lost}"),
            }
        }
        assert_eq!(self.outstanding, HashMap::new());
        let error = self.queue.submit(Request::write(0, self.free.pop().unwrap())).unwrap_err();
        assert!(matches!(error.error, Error::Ended { peer, .. } if peer == lost), "{error}");
    }

    /// Asserts that no late reply turns into a second completion.
    pub fn stays_quiet(&mut self) {
        assert_eq!(self.queue.poll(&mut Vec::new()), 0);
    }

    fn settle(&mut self, completion: Completion) -> (Kind, Result<(), Error>) {
        let Completion { user_data, result, buffer, .. } = completion;
        let kind = self.outstanding.remove(&user_data).expect("a request completed twice");
        assert_eq!(buffer.is_some(), result.is_ok(), "a buffer returns unless its peer was lost");
        self.free.extend(buffer);
        (kind, result)
    }
}
