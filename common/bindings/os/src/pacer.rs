//! How a polling thread waits: spin briefly, then yield. Sleeping is its owner's next step.

use std::time::{Duration, Instant};

use crate::Linger;

/// Empty polls between two yields, on a core that nobody else wants.
const SPINS: u32 = 32;

/// A yield that takes longer than this ran another thread.
const SWITCHED: Duration = Duration::from_nanos(1200);

/// An answer that comes within this time is quicker than handing the core over and getting it back.
const QUICK_ANSWER: Duration = Duration::from_micros(4);
/// An answer that is not may be waiting for this very core, so the next ones get no such time.
const ANSWERS_AFTER_A_LATE_ONE: u32 = 32;

/// How often a busy thread makes way, and how long a yield takes if it ran one that never does.
const YIELD_INTERVAL: Duration = Duration::from_micros(20);
const HOGGED: Duration = Duration::from_millis(1);

/// What a poll must have completed, and how long it must have taken, to be worth a thread switch.
const SMALL_BATCH: usize = 8;
const LONG_POLL: Duration = Duration::from_micros(10);

/// Beside this many completions a yield costs nothing, even if no other thread wants the core.
const LARGE_BATCH: usize = 256;

/// A yield to a thread that keeps its whole time slice costs as much as this many wake-ups.
const WAKE_UPS_IN_A_SLICE: u32 = 256;

/// Paces a polling loop.
#[derive(Debug, Default)]
pub struct Pacer {
    spun: u32,
    /// The thread that we wait for may be the one that wants this core, and spinning delays it.
    core_is_shared: bool,
    next_yield: Option<Instant>,
    /// Polls with work until this thread may wait by yielding again.
    until_polling: u32,
    /// Until then it spins even on a shared core, for an answer from another.
    answer_due: Option<Instant>,
    /// Answers that it does not spin for, since the last one was late.
    unawaited_answers: u32,
}

impl Pacer {
    /// How long to sleep between polls of something that has no event and has been idle for `idle`.
    pub fn back_off(idle: Duration) -> Duration {
        (idle / 8).clamp(Duration::from_micros(20), Duration::from_millis(5))
    }

    /// The last poll found work.
    #[inline]
    pub fn worked(&mut self) {
        (self.spun, self.answer_due) = (0, None);
        self.until_polling = self.until_polling.saturating_sub(1);
    }

    /// The last poll has only sent requests, so their sender has no use for the core yet.
    #[inline]
    pub fn expect_answer(&mut self, now: Instant) {
        match self.unawaited_answers.checked_sub(1) {
            Some(fewer) => self.unawaited_answers = fewer,
            None => self.answer_due = self.core_is_shared.then(|| now + QUICK_ANSWER),
        }
    }

    /// Whether to wait by polling at all. Beside a thread that never yields, such as a virtual CPU,
    /// a poller gets the core back only when that thread's slice ends, but a sleeper as it is woken.
    #[inline]
    pub fn may_poll(&self) -> bool {
        self.until_polling == 0
    }

    /// Yields now and then although there is work, so that a peer on this core need not wait for a
    /// time slice to end. A neighbour that keeps its whole slice is offered far fewer.
    pub fn yield_now_and_then(&mut self, now: Instant) {
        if self.next_yield.is_none_or(|due| now >= due) {
            let before = Instant::now();
            std::thread::yield_now();
            let away = before.elapsed();
            self.next_yield = Some(
                before
                    + away
                    + if away > HOGGED { away.min(4 * HOGGED) * 2 } else { YIELD_INTERVAL },
            );
        }
    }

    /// Yields after a batch of completions, if their requester may be waiting for this core. It can
    /// then send more while the rest are served. Otherwise all its requests would travel as one
    /// batch, and each program would stand idle while another had that batch.
    #[inline]
    pub fn hand_over(&mut self, completed: usize, poll_start: Instant) {
        let is_worth_a_switch = || completed >= SMALL_BATCH && poll_start.elapsed() >= LONG_POLL;
        if completed >= LARGE_BATCH || (self.core_is_shared && is_worth_a_switch()) {
            self.yield_now();
        }
    }

    /// The last poll found none.
    #[inline]
    pub fn idle(&mut self) {
        if self.answer_due.take_if(|due| Instant::now() >= *due).is_some() {
            self.unawaited_answers = ANSWERS_AFTER_A_LATE_ONE;
        }
        if self.answer_due.is_some() || (!self.core_is_shared && self.spun < SPINS) {
            self.spun += 1;
            std::hint::spin_loop();
            return;
        }
        self.yield_now();
    }

    fn yield_now(&mut self) {
        self.spun = 0;
        let before = Instant::now();
        std::thread::yield_now();
        self.note_yield(before.elapsed());
    }

    fn note_yield(&mut self, away: Duration) {
        self.core_is_shared = away > SWITCHED;
        // On a slow core, a peer's ordinary turn is longer too.
        if away > HOGGED && away > Linger::usual() * 5 {
            self.until_polling = WAKE_UPS_IN_A_SLICE;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_loses_a_whole_slice_sleeps_for_a_while_and_then_polls_again() {
        let mut pacer = Pacer::default();
        pacer.note_yield(Duration::from_micros(50));
        assert!(pacer.may_poll());
        pacer.note_yield(Duration::from_millis(30));
        let sleeps = std::iter::from_fn(|| (!pacer.may_poll()).then(|| pacer.worked()));
        assert_eq!(sleeps.take(1000).count(), 256);
    }

    #[test]
    fn a_shared_core_is_kept_for_an_answer_unless_a_recent_one_was_late() {
        let (now, far) = (Instant::now(), Duration::from_secs(3600));
        let mut pacer = Pacer { core_is_shared: true, ..Pacer::default() };
        pacer.expect_answer(now + far);
        pacer.idle();
        assert_eq!(pacer.spun, 1);

        pacer.worked();
        pacer.expect_answer(now - QUICK_ANSWER);
        pacer.idle();
        assert_eq!(pacer.spun, 0);

        pacer.core_is_shared = true;
        for _ in 0..ANSWERS_AFTER_A_LATE_ONE {
            pacer.expect_answer(now + far);
            assert_eq!(pacer.answer_due, None);
        }
        pacer.expect_answer(now + far);
        assert!(pacer.answer_due.is_some());
    }
}
