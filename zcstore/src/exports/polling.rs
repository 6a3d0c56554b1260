//! The loop of every export's data path. When there is no work it spins, then yields, then sleeps.

use std::time::Instant;

use zcstore_os::{Linger, Pacer};

/// One thread's share of a device.
pub trait DataPath {
    /// Does all that can be done now, without waiting. Returns `None` once its work is over.
    ///
    /// An event signals only once. So look at whatever an event stands for, such as a request to
    /// stop, after collecting the events: [`Self::sleep`] may come next.
    fn turn(&mut self) -> anyhow::Result<Option<Turn>>;

    /// Returns once there may be something to do.
    fn sleep(&mut self);
}

/// What came of one turn.
pub struct Turn {
    pub has_worked: bool,
    /// How many requests the disk has completed, and how many it still has.
    pub completed: usize,
    pub in_flight: usize,
    /// Whether to go on polling for a while, if there was no work.
    pub may_linger: bool,
}

pub fn run(path: &mut impl DataPath) -> anyhow::Result<()> {
    let (mut pacer, mut linger, mut last_work) =
        (Pacer::default(), Linger::new(Linger::usual()), Instant::now());
    while let Some(Turn { has_worked, completed, in_flight, may_linger }) = path.turn()? {
        let now = Instant::now();
        linger.note(completed);
        if has_worked {
            last_work = now;
            pacer.worked();
            if completed == 0 && in_flight > 0 {
                pacer.expect_answer(now);
            }
        } else if may_linger && pacer.may_poll() && now < last_work + linger.time(now, in_flight) {
            pacer.idle();
        } else {
            path.sleep();
        }
    }
    Ok(())
}
