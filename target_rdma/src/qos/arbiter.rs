//! Shares one device among best-effort tenants: deficit round robin, behind a window.
//!
//! Each round gives a tenant credit by its weight, and the next starts as soon as no waiting tenant
//! has any left. So the device is never idle for a tenant's sake, and what one does not use the
//! others get. A tenant's queues, on whatever threads, take turns at its credit in the same way.

use std::collections::BTreeMap;

use super::model::Nanos;
use super::turns::{TurnState, Turns};

/// How much the waiting tenants may have saved up together. A tenant whose own thread is off the
/// CPU for a few time slices loses nothing, and one that returns takes the device no longer.
const MAX_SAVINGS: Nanos = 20_000_000;

/// How many waiting tenants one open window is meant for, and how far it widens for more.
const TENANTS_PER_WINDOW: u64 = 8;
const MOST_WINDOWS: u64 = 4;

/// Names a tenant on one device.
#[derive(Clone, Copy, Debug)]
pub struct LaneId(usize);

#[derive(Debug, Default)]
struct Lane {
    /// Its credit for a round.
    quantum: Nanos,
    credit: i64,
    credited_in: u64,
    turn: TurnState,
    queues: Turns,
}

#[derive(Debug, Default)]
pub struct Arbiter {
    lanes: Vec<Lane>,
    rounds: Turns,
    waiting_quanta: Nanos,
    largest_quantum: Nanos,
    /// The cost of what has been granted and has not finished.
    in_flight: Nanos,
    open_window: Nanos,
    /// The narrower windows that reserved tenants need, each with its number of open queues.
    guards: BTreeMap<Nanos, usize>,
}

/// One request.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub cost: Nanos,
    /// What it takes of the window.
    pub occupancy: Nanos,
}

impl Arbiter {
    pub fn new(open_window: Nanos) -> Self {
        Self { open_window, ..Self::default() }
    }

    pub fn add_lane(&mut self, quantum: Nanos) -> LaneId {
        self.largest_quantum = self.largest_quantum.max(quantum);
        self.lanes.push(Lane { quantum, ..Lane::default() });
        LaneId(self.lanes.len() - 1)
    }

    /// A reserved tenant has opened a queue.
    pub fn guard(&mut self, window: Nanos) {
        *self.guards.entry(window).or_default() += 1;
    }

    pub fn unguard(&mut self, window: Nanos) {
        self.guards.entry(window).and_modify(|queues| *queues -= 1);
        self.guards.retain(|_, queues| *queues > 0);
    }

    pub fn is_guarded(&self) -> bool {
        !self.guards.is_empty()
    }

    /// Spread over many queues, one window leaves a disk short of work. But the wider the window, the
    /// deeper a tenant's queue must be to get its share. So waiting tenants count by their weight
    /// against the heaviest.
    fn window(&self) -> Nanos {
        if let Some((&guarded, _)) = self.guards.first_key_value() {
            return guarded;
        }
        let waiting = self.waiting_quanta / self.largest_quantum;
        self.open_window * (waiting / TENANTS_PER_WINDOW).clamp(1, MOST_WINDOWS)
    }

    /// Grants the first of a queue's `demands`, and returns how many. The queue then counts as
    /// waiting, and has to ask again or to [`leave`](Self::leave).
    pub fn ask(
        &mut self,
        id: LaneId,
        queue: &mut TurnState,
        demands: impl Iterator<Item = Demand>,
    ) -> usize {
        let window = self.window();
        let lane = &mut self.lanes[id.0];
        lane.queues.set_waiting(queue, true);
        if self.rounds.set_waiting(&mut lane.turn, true) {
            self.waiting_quanta += lane.quantum;
        }
        let most_rounds = 1 + MAX_SAVINGS / self.waiting_quanta;
        while !lane.add_credit(self.rounds.round, most_rounds) {
            self.rounds.finish(&mut lane.turn);
            if !self.rounds.advance() {
                return 0;
            }
        }
        lane.queues.advance();
        if !lane.queues.has_turn(queue) {
            return 0;
        }
        let mut granted = 0;
        for Demand { cost, occupancy } in demands {
            if lane.credit <= 0 || self.in_flight >= window {
                break;
            }
            lane.credit -= cost as i64;
            self.in_flight += occupancy;
            granted += 1;
        }
        if granted > 0 {
            lane.queues.finish(queue);
        }
        granted
    }

    /// The queue has nothing more to ask for, or could not use it now.
    pub fn leave(&mut self, id: LaneId, queue: &mut TurnState) {
        let lane = &mut self.lanes[id.0];
        lane.queues.set_waiting(queue, false);
        if lane.queues.is_empty() && self.rounds.set_waiting(&mut lane.turn, false) {
            self.waiting_quanta -= lane.quantum;
        }
    }

    /// Work that was granted by another arbiter has entered the window.
    pub fn occupy(&mut self, occupancy: Nanos) {
        self.in_flight += occupancy;
    }

    /// Work has left the window.
    pub fn release(&mut self, occupancy: Nanos) {
        self.in_flight -= occupancy;
    }

    /// Charges a tenant for something other than a request.
    pub fn charge(&mut self, id: LaneId, cost: Nanos) {
        self.lanes[id.0].credit -= cost as i64;
    }
}

impl Lane {
    /// Takes the credit of the rounds since it last asked. Returns whether it has any now.
    fn add_credit(&mut self, round: u64, most_rounds: u64) -> bool {
        let rounds = round - std::mem::replace(&mut self.credited_in, round);
        let earned = self.credit.saturating_add_unsigned(rounds.saturating_mul(self.quantum));
        self.credit = earned.min((most_rounds * self.quantum) as i64);
        self.credit > 0
    }
}
