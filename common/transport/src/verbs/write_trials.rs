//! Finds out whether one queue's writes are faster pushed or pulled, by timing both as it runs.
//!
//! The queue uses the faster way. Now and then it tries the other for one sample, and compares that
//! with the samples on either side, so that a drift in the load cancels out. The more that such a
//! trial loses, the longer it is until the next.
//!
//! A sample's cost is the time with any write in flight, divided by the writes that ended. That is
//! the latency on a shallow queue, and the inverse of the throughput on a deep one. A short pause
//! counts too: it is the initiator's turnaround, which one way may overlap with more than the other.

use std::ops::Range;
use std::time::{Duration, Instant};

use zcstore_protocol::{Depth, Reply, Tag};

/// The fewest writes in a sample. On a deep queue, it has twice those in flight.
const SAMPLE_WRITES: usize = 4;

/// A new queue's first writes are slow whichever way they go, so the first trial waits.
const COLD_SAMPLES: u32 = 2;

/// Trials that the verdict is averaged over.
const MEMORY: u32 = 8;

/// The most that one trial counts for, so that a stall does not decide.
const MOST_EVIDENCE: f64 = 0.4;

/// The part of the queue's time that trials may waste.
const WASTE: f64 = 0.01;

/// How much faster pushing must be, since it costs the target a copy.
const PUSH_MARGIN: f64 = 0.01;

/// What the present sample is for.
#[derive(Clone, Copy, Debug)]
enum Phase {
    /// The faster way, for this many more samples before a trial.
    Usual { samples_left: u32 },
    /// The other way, after a sample of this cost.
    Trial { before: f64 },
    /// The faster way again.
    Check { before: f64, trial: f64 },
}

#[derive(Debug, Default)]
struct Sample {
    /// Writes that have yet to end before it begins, since they overlap with the other way's.
    to_skip: usize,
    busy: Duration,
    writes: usize,
    most_in_flight: usize,
}

#[derive(Debug)]
pub struct WriteTrials {
    /// The mean logarithm of pulling's cost to pushing's, and how many trials are in it.
    push_gain: f64,
    trials: u32,
    phase: Phase,
    sample: Sample,
    /// By slot.
    is_timed: Box<[bool]>,
    in_flight: usize,
    /// Up to when the busy time has been counted.
    counted_until: Option<Instant>,
    /// The latest time with writes in flight throughout. It ends only when none are.
    busy_period: Option<Range<Instant>>,
}

impl WriteTrials {
    pub fn new(depth: Depth) -> Self {
        Self {
            push_gain: 0.0,
            trials: 0,
            phase: Phase::Usual { samples_left: COLD_SAMPLES },
            sample: Sample::default(),
            is_timed: vec![false; depth.get()].into(),
            in_flight: 0,
            counted_until: None,
            busy_period: None,
        }
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Whether the next write should be pushed.
    #[inline]
    pub fn wants_push(&self) -> bool {
        (self.push_gain > PUSH_MARGIN) != matches!(self.phase, Phase::Trial { .. })
    }

    /// A write that could go either way is about to be posted.
    #[inline]
    pub fn begin(&mut self, write: Tag, now: impl FnOnce() -> Instant) {
        let Some(is_timed) = self.is_timed.get_mut(usize::from(write.slot)) else { return };
        *is_timed = true;
        self.in_flight += 1;
        self.sample.most_in_flight = self.sample.most_in_flight.max(self.in_flight);
        if self.counted_until.is_none() {
            let now = now();
            if let Some(Range { start, end }) = self.busy_period.replace(now..now) {
                self.sample.busy += (now - end).min(end - start);
            }
            self.counted_until = Some(now);
        }
    }

    /// Begins the sample again, once the writes that are now in flight have ended.
    pub fn restart_sample(&mut self) {
        self.sample = Sample { to_skip: self.in_flight, ..Sample::default() };
    }

    #[inline]
    pub fn note_replies(&mut self, replies: &[Reply], now: impl FnOnce() -> Instant) {
        let Some(since) = self.counted_until else { return };
        let is_ours = |reply: &&Reply| {
            self.is_timed.get_mut(usize::from(reply.tag.slot)).is_some_and(std::mem::take)
        };
        let ended = replies.iter().filter(is_ours).count();
        if ended == 0 {
            return;
        }
        let (now, sample) = (now(), &mut self.sample);
        self.in_flight -= ended;
        self.counted_until = (self.in_flight > 0).then_some(now);
        if let Some(period) = &mut self.busy_period {
            period.end = now;
        }
        if sample.to_skip > 0 {
            sample.to_skip = sample.to_skip.saturating_sub(ended);
            return;
        }
        sample.busy += now - since;
        sample.writes += ended;
        if sample.writes >= SAMPLE_WRITES.max(2 * sample.most_in_flight) {
            self.end_sample();
        }
    }

    fn end_sample(&mut self) {
        let Sample { busy, writes, .. } = std::mem::take(&mut self.sample);
        let cost = (busy.as_nanos().max(1) as f64 / writes as f64).ln();
        let was_pushing = self.wants_push();
        self.phase = match self.phase {
            Phase::Usual { samples_left: 0 } => Phase::Trial { before: cost },
            Phase::Usual { samples_left } => Phase::Usual { samples_left: samples_left - 1 },
            Phase::Trial { before } => Phase::Check { before, trial: cost },
            Phase::Check { before, trial } => {
                let loss = (trial - (before + cost) / 2.0).clamp(-MOST_EVIDENCE, MOST_EVIDENCE);
                self.weigh(if was_pushing { loss } else { -loss })
            }
        };
        if self.wants_push() != was_pushing {
            self.restart_sample();
        }
    }

    /// Takes in one trial's result, and plans the next trial.
    fn weigh(&mut self, push_gain: f64) -> Phase {
        self.trials = MEMORY.min(self.trials + 1);
        self.push_gain += (push_gain - self.push_gain) / f64::from(self.trials);
        log::trace!("pushing gains {push_gain:.2} in a trial, {:.2} on average", self.push_gain);
        // While there are few results, they may be noise, and the next comes sooner.
        let certainty = f64::from(self.trials) / f64::from(MEMORY);
        // With the writes that are skipped around it, a trial lasts for about two samples.
        let loss = 2.0 * self.push_gain.abs();
        Phase::Usual { samples_left: (certainty * loss / WASTE) as u32 }
    }
}

#[cfg(test)]
mod tests {
    use zcstore_protocol::Status;

    use super::*;

    /// A queue that is kept full, on a path that serves one write at a time.
    struct Path {
        trials: WriteTrials,
        depth: u16,
        now: Instant,
        rng: fastrand::Rng,
    }

    impl Path {
        fn new(depth: u16, seed: u64) -> Self {
            let trials = WriteTrials::new(Depth::new(depth.into()).unwrap());
            Self { trials, depth, now: Instant::now(), rng: fastrand::Rng::with_seed(seed) }
        }

        /// The time that `rounds` of writes take, to what the better way alone would have taken.
        /// Each round varies by a third, and one in fifty stalls.
        fn run(&mut self, rounds: usize, pulled_us: f64, pushed_us: f64) -> f64 {
            let mut total = 0.0;
            for _ in 0..rounds {
                let us = if self.trials.wants_push() { pushed_us } else { pulled_us };
                let tags = (0..self.depth).map(|slot| Tag { slot, generation: 0 });
                tags.clone().for_each(|tag| self.trials.begin(tag, || self.now));
                let noise =
                    if self.rng.u8(..50) == 0 { 20.0 } else { 0.67 + self.rng.f64() * 0.66 };
                self.now += Duration::from_secs_f64(us * noise * f64::from(self.depth) / 1e6);
                let replies: Vec<_> = tags.map(|tag| Reply::new(tag, Status::OK)).collect();
                self.trials.note_replies(&replies, || self.now);
                total += us;
            }
            total / rounds as f64 / pulled_us.min(pushed_us)
        }
    }

    #[test]
    fn on_a_noisy_path_it_stays_within_five_percent_of_the_better_way() {
        for (seed, depth) in (0..20).zip([1, 32].into_iter().cycle()) {
            for (pulled, pushed) in [(10.0, 13.0), (13.0, 10.0), (10.0, 11.0), (20.0, 10.0)] {
                let time = Path::new(depth, seed).run(5000, pulled, pushed);
                assert!(time < 1.05, "{time} at depth {depth}, {pulled} against {pushed}");
            }
        }
    }

    #[test]
    fn it_follows_a_path_that_changes() {
        let mut path = Path::new(1, 0);
        for (pulled, pushed) in [(10.0, 15.0), (15.0, 10.0), (10.0, 15.0)] {
            path.run(2000, pulled, pushed);
            assert!(path.run(2000, pulled, pushed) < 1.05);
        }
    }

    #[test]
    fn a_turnaround_that_only_one_way_suffers_counts_against_it() {
        let mut path = Path::new(32, 0);
        for _ in 0..1000 {
            path.now += Duration::from_micros(32 * 6) * path.trials.wants_push().into();
            path.run(1, 12.0, 10.0);
        }
        assert!(path.trials.push_gain < 0.0);
    }

    #[test]
    fn long_pauses_between_writes_do_not_hide_the_faster_way() {
        let mut path = Path::new(1, 0);
        for _ in 0..1000 {
            path.now += Duration::from_secs(path.rng.u64(1..100));
            path.run(1, 15.0, 10.0);
        }
        assert!(path.trials.push_gain > 0.2);
    }
}
