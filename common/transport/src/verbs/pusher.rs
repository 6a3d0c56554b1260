//! The relay's side of one queue's landing memory: asking for it, using it and returning it.

use zcstore_protocol::{Checked, Depth, Reply, Request};
use zcstore_verbs::Remote;

use super::messenger::Messenger;
use super::notice::{LandingNotice, out_of_turn};
use crate::push::{BUFFER_BYTES, LandingAllocator};
use crate::{Error, Result, WriteMode};

/// The longest write for which a round trip costs more than a copy at the target.
const WORTH_PUSHING: u32 = 16 << 10;

/// Under `auto`, the writes that a queue has room for. More than these hide each other's round
/// trips, so the rest are pulled: that spares the target a copy, and both ends post transfers.
const PUSHED_AT_ONCE: usize = 12;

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
}

impl Pusher {
    pub fn new(mode: WriteMode, depth: Depth, budget: u32) -> Self {
        Self { mode, depth, budget, state: State::Without { pulls_left: 0 } }
    }

    #[inline]
    pub fn route(
        &mut self,
        request: &Checked,
        target: &mut Messenger<Request, Reply>,
    ) -> Result<PayloadRoute> {
        if !self.mode.favours(request, WORTH_PUSHING.min(self.budget)) {
            return Ok(PayloadRoute::Alone);
        }
        let (insists, length) =
            (self.mode == WriteMode::Push, request.length.next_multiple_of(BUFFER_BYTES));
        if length > self.budget {
            let budget = self.budget;
            return Err(Error::Peer(format!(
                "has {budget} bytes for pushed writes, too few for one of {length}; raise its --landing-memory"
            )));
        }
        let bytes = grant_bytes(length, self.depth, insists).min(self.budget);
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

/// What a queue would like to have for writes of `length`.
fn grant_bytes(length: u32, depth: Depth, insists: bool) -> u32 {
    let writes = if insists { depth.get() } else { depth.get().min(PUSHED_AT_ONCE) };
    length.saturating_mul(writes as u32).min(USUAL_GRANT).max(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_queue_that_insists_asks_for_its_whole_depth() {
        let kib = |length: u32, depth, insists| {
            grant_bytes(length << 10, Depth::new(depth).unwrap(), insists) >> 10
        };
        assert_eq!([kib(4, 1, false), kib(4, 32, false), kib(4, 32, true)], [4, 48, 128]);
        assert_eq!([kib(128, 32, true), kib(2048, 32, true)], [1024, 2048]);
    }
}
