//! Draws the faults for a run with two targets.

use std::time::Duration;

use super::{VOLUMES, script};
use crate::faults::{self, Fault, Incident};
use crate::sequences::{TARGETS, lose_target, trouble_one_target};
use crate::timeline::{between, ms, one_in, up_to};
use crate::{CONTROL_TIMEOUT, FAULT_PERIOD};

/// No other fault lasts this long. The volumes must be written through the other target meanwhile.
pub const LONG_OUTAGE: Duration = ms(2500);

pub fn draw() {
    let mut script = script::draw_mixture();
    for _ in 0..fastrand::usize(1..=4) {
        let from = between(ms(100)..FAULT_PERIOD);
        script.extend(trouble_one_target(from));
        if one_in(6) {
            let take_over = Fault::TakeOver(fastrand::usize(..VOLUMES));
            script.push(Incident::new(take_over, from + up_to(CONTROL_TIMEOUT), Duration::ZERO));
        }
    }
    let calm = script.iter().map(Incident::over).max().unwrap() + ms(200);
    script.extend(lose_target(fastrand::usize(..TARGETS), calm, LONG_OUTAGE));
    faults::set_script(script);
}
