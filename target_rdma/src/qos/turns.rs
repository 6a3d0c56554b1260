//! Rounds among those who are waiting, without a list of them.
//!
//! A round ends when all who are waiting have had their turn. Each keeps its own [`TurnState`], so
//! nothing here costs more with more members, and those who are not waiting cost nothing.

#[derive(Debug, Default)]
pub struct Turns {
    pub round: u64,
    waiting: u32,
    /// Those of them who have had their turn.
    done: u32,
}

#[derive(Debug, Default)]
pub struct TurnState {
    is_waiting: bool,
    done_in: Option<u64>,
}

impl Turns {
    pub fn is_empty(&self) -> bool {
        self.waiting == 0
    }

    /// Returns whether that was a change.
    pub fn set_waiting(&mut self, turn: &mut TurnState, is_waiting: bool) -> bool {
        let is_change = std::mem::replace(&mut turn.is_waiting, is_waiting) != is_waiting;
        if is_change {
            let step = if is_waiting { 1 } else { -1 };
            self.waiting = self.waiting.wrapping_add_signed(step);
            self.done = self.done.wrapping_add_signed(if self.has_turn(turn) { 0 } else { step });
        }
        is_change
    }

    pub fn has_turn(&self, turn: &TurnState) -> bool {
        turn.done_in != Some(self.round)
    }

    /// Ends the turn of one who is waiting.
    pub fn finish(&mut self, turn: &mut TurnState) {
        self.done += u32::from(self.has_turn(turn));
        turn.done_in = Some(self.round);
    }

    /// Starts the next round if this one is over, and returns whether it was.
    pub fn advance(&mut self) -> bool {
        let is_over = self.done == self.waiting;
        if is_over {
            (self.round, self.done) = (self.round + 1, 0);
        }
        is_over
    }
}
