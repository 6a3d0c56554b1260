//! When a grant of landing memory is recalled, and when its relay has kept it for too long.

use std::time::{Duration, Instant};

use zcstore_protocol::{Depth, Reply, Request};

use super::budget::Pressure;

/// A grant is recalled when it has been idle for this long, or for the shorter time if others wait.
const IDLE: Duration = Duration::from_secs(1);
const IDLE_UNDER_PRESSURE: Duration = Duration::from_millis(10);

/// How long a busy queue keeps a grant that another cannot do without.
pub const TURN: Duration = Duration::from_millis(100);

/// How long a relay may keep a recalled grant that another needs. The time that its writes spend
/// at the target does not count.
const RETURN_TIMEOUT: Duration = Duration::from_secs(60);

/// What the target has to do about a grant.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Wait,
    Recall,
    Revoke,
}

/// The use that is made of one grant.
pub struct LandingActivity {
    since: Instant,
    last_look: Instant,
    idle: Duration,
    /// By slot: whether it is a pushed write that the target has not answered.
    is_pushed: Box<[bool]>,
    unanswered: usize,
    is_used: bool,
    grace: Option<Grace>,
}

/// What a relay has left after a recall.
struct Grace {
    time: Duration,
    writes: usize,
}

impl LandingActivity {
    pub fn new(depth: Depth, now: Instant) -> Self {
        Self {
            since: now,
            last_look: now,
            idle: Duration::ZERO,
            is_pushed: vec![false; depth.get()].into(),
            unanswered: 0,
            is_used: false,
            grace: None,
        }
    }

    #[inline]
    pub fn note_requests(&mut self, requests: &[Request]) {
        for write in requests.iter().filter(|it| it.landing > 0) {
            self.is_used = true;
            if let Some(grace) = &mut self.grace {
                grace.writes = grace.writes.saturating_sub(1);
            }
            if let Some(is_pushed @ false) = self.is_pushed.get_mut(usize::from(write.tag.slot)) {
                *is_pushed = true;
                self.unanswered += 1;
            }
        }
    }

    #[inline]
    pub fn note_replies(&mut self, replies: &[Reply]) {
        for reply in replies {
            if let Some(is_pushed @ true) = self.is_pushed.get_mut(usize::from(reply.tag.slot)) {
                *is_pushed = false;
                self.unanswered -= 1;
            }
        }
    }

    pub fn review(&mut self, now: Instant, pressure: Pressure) -> Step {
        let elapsed = now - std::mem::replace(&mut self.last_look, now);
        let relay_time = if self.unanswered == 0 { elapsed } else { Duration::ZERO };
        let is_used = std::mem::take(&mut self.is_used) || self.unanswered > 0;
        self.idle = if is_used { Duration::ZERO } else { self.idle + elapsed };

        if let Some(Grace { time, writes }) = &mut self.grace {
            *time = time.saturating_sub(relay_time);
            let is_over = *writes == 0 || (time.is_zero() && pressure == Pressure::Needed);
            return if is_over { Step::Revoke } else { Step::Wait };
        }
        let is_due = match pressure {
            Pressure::None => self.idle >= IDLE,
            Pressure::Wanted => self.idle >= IDLE_UNDER_PRESSURE,
            Pressure::Needed => self.idle >= IDLE_UNDER_PRESSURE || now >= self.since + TURN,
        };
        // A whole depth of writes can cross the recall.
        self.grace =
            is_due.then(|| Grace { time: RETURN_TIMEOUT, writes: 2 * self.is_pushed.len() + 2 });
        if is_due { Step::Recall } else { Step::Wait }
    }
}

#[cfg(test)]
mod tests {
    use zcstore_protocol::{Status, Tag};

    use super::*;

    const TAG: Tag = Tag { slot: 0, generation: 0 };

    /// Reviews a grant after each of `count` writes, which are `gap` apart and which the target
    /// holds for `held`. Returns after which of them it was recalled, and seized.
    fn fate(pressure: Pressure, count: u32, gap: Duration, held: Duration) -> [Option<u32>; 2] {
        let mut now = Instant::now();
        let (mut activity, mut steps) =
            (LandingActivity::new(Depth::new(4).unwrap(), now), Vec::new());
        for write in 0..count {
            activity.note_requests(&[Request { tag: TAG, landing: 1, ..Request::probe() }]);
            now += held;
            steps.push((write, activity.review(now, pressure)));
            activity.note_replies(&[Reply::new(TAG, Status::OK)]);
            now += gap;
            steps.push((write, activity.review(now, pressure)));
        }
        [Step::Recall, Step::Revoke].map(|step| Some(steps.iter().find(|it| it.1 == step)?.0))
    }

    #[test]
    fn a_busy_grant_is_recalled_only_for_a_queue_that_needs_it() {
        let (ms, none) = (Duration::from_millis, Duration::ZERO);
        assert_eq!(fate(Pressure::None, 500, ms(900), none), [None, None]);
        assert_eq!(fate(Pressure::None, 1, ms(1000), none), [Some(0), None]);
        assert_eq!(fate(Pressure::Wanted, 500, ms(9), none), [None, None]);
        assert_eq!(fate(Pressure::Wanted, 1, ms(10), none), [Some(0), None]);
        assert_eq!(fate(Pressure::Needed, 25, ms(5), none), [Some(19), None]);
    }

    #[test]
    fn a_recalled_grant_is_seized_for_the_relays_delay_but_not_for_the_targets() {
        let (seconds, none) = (Duration::from_secs, Duration::ZERO);
        assert_eq!(fate(Pressure::Needed, 5, seconds(30), none), [Some(0), Some(2)]);
        assert_eq!(fate(Pressure::Needed, 5, none, seconds(300)), [Some(0), None]);
        assert_eq!(fate(Pressure::Needed, 20, none, seconds(300)), [Some(0), Some(10)]);
    }
}
