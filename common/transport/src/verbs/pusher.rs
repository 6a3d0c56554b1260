//! The relay's side of one queue's landing memory: asking for it, using it and returning it.

use std::time::Instant;

use zcstore_protocol::{Checked, Depth, Reply, Request};
use zcstore_verbs::Remote;

use super::messenger::Messenger;
use super::notice::{LandingNotice, out_of_turn};
use super::write_trials::WriteTrials;
use crate::push::{BUFFER_BYTES, LandingAllocator};
use crate::{Error, Result, WriteMode};

/// Under `auto`, longer writes are always pulled: a round trip is little beside their copy.
const WORTH_TRYING: u32 = 64 << 10;

/// The fewest writes that a queue asks room for, if it is that deep.
const FEWEST_WRITES: usize = 16;

/// The most that a queue asks for, unless one write is longer.
const USUAL_GRANT: u32 = 1 << 20;

/// Writes that are pulled after a denial, before asking again.
const PULLS_AFTER_DENIAL: u32 = 4096;

/// How one request goes.
pub enum PayloadRoute {
    Alone,
    /// Behind its payload, which goes to this offset and address.
    Pushed(u32, Remote),
    /// Not until there is room.
    Later,
}

enum State {
    Without { pulls_left: u32 },
    Asked(u32),
    Holding(Held),
}

struct Held {
    remote: Remote,
    bytes: u32,
    allocator: LandingAllocator,
    is_used: bool,
    is_leaving: bool,
}

pub struct Pusher {
    mode: WriteMode,
    depth: Depth,
    /// The most that the target would ever grant.
    budget: u32,
    state: State,
    trials: WriteTrials,
}

impl Pusher {
    pub fn new(mode: WriteMode, depth: Depth, budget: u32) -> Self {
        let (state, trials) = (State::Without { pulls_left: 0 }, WriteTrials::new(depth));
        Self { mode, depth, budget, state, trials }
    }

    #[inline]
    pub fn route(
        &mut self,
        request: &Checked,
        target: &mut Messenger<Request, Reply>,
    ) -> Result<PayloadRoute> {
        if !self.mode.favours(request, WORTH_TRYING.min(self.budget)) {
            return Ok(PayloadRoute::Alone);
        } else if self.insists() {
            return self.try_push(request, target);
        }
        self.trials.begin(request.tag, Instant::now);
        if !self.trials.wants_push() {
            return Ok(PayloadRoute::Alone);
        }
        if !matches!(self.state, State::Holding(Held { is_leaving: false, .. })) {
            self.trials.restart_sample();
        }
        self.try_push(request, target)
    }

    #[inline]
    fn try_push(
        &mut self,
        request: &Checked,
        target: &mut Messenger<Request, Reply>,
    ) -> Result<PayloadRoute> {
        let (insists, length) = (self.insists(), request.length.next_multiple_of(BUFFER_BYTES));
        if length > self.budget {
            let budget = self.budget;
            return Err(Error::Peer(format!(
                "has {budget} bytes for pushed writes, too few for one of {length}; raise its --landing-memory"
            )));
        }
        let writes = if insists { self.depth.get() } else { self.trials.in_flight() };
        let bytes = grant_bytes(length, writes, self.depth).min(self.budget);
        match &mut self.state {
            // A grant is always used once, so that a queue whose every grant is recalled moves on.
            State::Holding(held) if !held.is_leaving || !held.is_used => {
                held.is_used = true;
                if let Some(offset) = held.allocator.take(request) {
                    return Ok(PayloadRoute::Pushed(offset, held.remote.at(offset.into())));
                }
                held.is_leaving |= length > held.bytes || bytes / 2 >= held.bytes;
            }
            State::Without { pulls_left: 0 } => {
                target.notify(LandingNotice::Want { bytes, insists })?;
                self.state = State::Asked(bytes);
            }
            State::Without { pulls_left } => *pulls_left -= 1,
            State::Holding(_) | State::Asked(_) => {}
        }
        Ok(if insists { PayloadRoute::Later } else { PayloadRoute::Alone })
    }

    /// A reply gives its write's buffers back.
    #[inline]
    pub fn note_replies(&mut self, replies: &[Reply]) {
        self.trials.note_replies(replies, Instant::now);
        if let State::Holding(held) = &mut self.state {
            held.allocator.note_replies(replies);
        }
    }

    pub fn handle_notice(&mut self, notice: LandingNotice) -> Result<()> {
        match (notice, &mut self.state) {
            (LandingNotice::Grant { bytes, remote }, &mut State::Asked(asked))
                if bytes == asked =>
            {
                let allocator = LandingAllocator::new(bytes, self.depth);
                self.state = State::Holding(Held {
                    remote,
                    bytes,
                    allocator,
                    is_used: false,
                    is_leaving: false,
                });
            }
            (LandingNotice::Deny, State::Asked(_)) if self.mode == WriteMode::Auto => {
                self.state = State::Without { pulls_left: PULLS_AFTER_DENIAL };
            }
            (LandingNotice::Recall, State::Holding(held)) => held.is_leaving = true,
            // It crossed our return.
            (LandingNotice::Recall, _) => {}
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    /// Whether a write waits for landing memory, rather than being pulled.
    pub fn insists(&self) -> bool {
        self.mode == WriteMode::Push
    }

    pub fn has_return_due(&self) -> bool {
        matches!(&self.state, State::Holding(held) if held.is_leaving && held.allocator.is_empty())
    }

    #[inline]
    pub fn flush(&mut self, target: &mut Messenger<Request, Reply>) -> Result<()> {
        if self.has_return_due() {
            self.state = State::Without { pulls_left: 0 };
            target.notify(LandingNotice::Return)?;
        }
        Ok(())
    }
}

/// What a queue would like to have for this many writes of `length`, with room to grow.
fn grant_bytes(length: u32, writes: usize, depth: Depth) -> u32 {
    let writes = (2 * writes).max(FEWEST_WRITES).min(depth.get());
    length.saturating_mul(writes as u32).min(USUAL_GRANT).max(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_asks_for_what_it_uses_up_to_the_usual_grant() {
        let kib = |length: u32, writes, depth| {
            grant_bytes(length << 10, writes, Depth::new(depth).unwrap()) >> 10
        };
        assert_eq!([kib(4, 1, 1), kib(4, 1, 256), kib(4, 20, 256)], [4, 64, 160]);
        assert_eq!([kib(4, 32, 32), kib(128, 32, 32), kib(2048, 32, 32)], [128, 1024, 2048]);
    }
}
