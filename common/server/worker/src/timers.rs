//! The deadlines of a worker's parked tasks.
//!
//! Only a task that waits for something has one, so the list stays as short as the load, and once
//! there is room for every task, nothing here allocates.

use std::time::{Duration, Instant};

/// Expiring walks the list, so a long one is walked less often, and its timers fire this much later
/// for each entry.
const SLACK_PER_TIMER: Duration = Duration::from_nanos(100);

#[derive(Debug, Default)]
pub struct Timers {
    running: Vec<(Instant, usize)>,
    /// For each task, where it is in `running`.
    positions: Vec<Option<usize>>,
    /// When to look again. It may be for a timer that was cancelled.
    earliest: Option<Instant>,
}

impl Timers {
    pub fn make_room_for(&mut self, task: usize) {
        self.positions.resize(self.positions.len().max(task + 1), None);
        self.running.reserve(self.positions.len());
    }

    pub fn set(&mut self, task: usize, deadline: Instant) {
        self.cancel(task);
        self.positions[task] = Some(self.running.len());
        self.running.push((deadline, task));
        self.earliest = Some(self.earliest.map_or(deadline, |earliest| earliest.min(deadline)));
    }

    pub fn cancel(&mut self, task: usize) {
        let Some(position) = self.positions[task].take() else { return };
        self.running.swap_remove(position);
        if let Some(&(_, moved)) = self.running.get(position) {
            self.positions[moved] = Some(position);
        }
    }

    pub fn earliest(&self) -> Option<Instant> {
        self.earliest.filter(|_| !self.running.is_empty())
    }

    /// Cancels the timers that are due and passes on their tasks.
    pub fn expire(&mut self, now: Instant, mut each: impl FnMut(usize)) {
        if self.earliest.is_none_or(|earliest| now < earliest) {
            return;
        }
        for position in (0..self.running.len()).rev() {
            let (deadline, task) = self.running[position];
            if deadline <= now {
                self.cancel(task);
                each(task);
            }
        }
        let soonest = now + SLACK_PER_TIMER * self.running.len() as u32;
        self.earliest = self.running.iter().map(|&(deadline, _)| deadline.max(soonest)).min();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_timer_fires_once_unless_it_was_cancelled_or_moved() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut timers = Timers::default();
        for task in 0..4 {
            timers.make_room_for(task);
            timers.set(task, at(task as u64 + 1));
        }
        timers.cancel(0);
        timers.set(1, at(9));

        let mut fired = Vec::new();
        timers.expire(at(4), |task| fired.push(task));
        timers.expire(at(8), |task| fired.push(task));
        fired.sort_unstable();
        assert_eq!((fired, timers.earliest()), (vec![2, 3], Some(at(9))));
    }
}
