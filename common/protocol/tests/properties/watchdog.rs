use std::time::{Duration, Instant};

use proptest::prelude::*;
use zcstore_protocol::{Verdict, Watchdog};

const TIMEOUT: Duration = Duration::from_millis(1200);

proptest! {
    #![proptest_config(crate::seeded())]

    /// The peer does nothing but answer probes, and we are stopped for a while before each.
    #[test]
    fn a_peer_that_answers_is_kept_until_it_falls_silent(
        rounds in prop::collection::vec((0..10_000u64, 0..800u64), 0..20),
    ) {
        let mut now = Instant::now();
        let mut watchdog = Watchdog::new(TIMEOUT, now);
        for (stopped_ms, answer_ms) in rounds {
            now = watchdog.deadline() + Duration::from_millis(stopped_ms);
            prop_assert_eq!(watchdog.judge(now), Verdict::Probe);
            now += Duration::from_millis(answer_ms);
            prop_assert_eq!(watchdog.judge(now), Verdict::Wait);
            watchdog.probe_answered(now);
        }
        prop_assert_eq!(watchdog.judge(watchdog.deadline()), Verdict::Probe);
        prop_assert_eq!(watchdog.judge(watchdog.deadline()), Verdict::Silent);
        prop_assert!(watchdog.deadline() < now + TIMEOUT);
    }
}

#[test]
fn a_second_probe_waits_for_the_answer_to_the_first() {
    let mut watchdog = Watchdog::new(TIMEOUT, Instant::now());
    let probed = watchdog.deadline();
    assert_eq!(watchdog.judge(probed), Verdict::Probe);
    watchdog.heard(probed);
    assert_eq!(watchdog.judge(watchdog.deadline()), Verdict::Wait);
    assert_eq!(watchdog.judge(watchdog.deadline()), Verdict::Silent);
}
