//! An application that connects, works, idles and leaves, over and over, until the storm ends.

use crate::STORM;
use crate::control::Port;
use crate::faults::Process;
use crate::session::{Session, Spare};
use crate::timeline::{Time, ms, now, one_in, up_to};

pub struct Initiator {
    process: Process,
    session: Option<Session>,
    /// It submits nothing before then.
    rests_until: Time,
    /// Nor after this.
    leaves: Time,
    /// From connections that have ended. They are checked at the end of the run.
    pub spares: Vec<Spare>,
}

impl Initiator {
    pub fn new(index: usize) -> Self {
        Self {
            process: Process::Initiator(index),
            session: None,
            rests_until: Time::ZERO,
            leaves: Time::ZERO,
            spares: Vec::new(),
        }
    }

    pub fn is_connected(&self) -> bool {
        self.session.is_some()
    }

    pub fn step(&mut self, channel: &Port) {
        let Some(session) = &mut self.session else { return self.connect(channel) };
        if self.process.was_killed_since(session.opened) {
            return self.disconnect();
        }
        if self.process.is_frozen() {
            return;
        }
        session.poll();
        if !session.has_failed && now() < self.leaves {
            if one_in(300) {
                self.rests_until = now() + up_to(ms(400));
            } else if now() >= self.rests_until {
                session.submit();
            }
        } else if session.is_idle() || (now() < STORM && !session.has_failed && one_in(30)) {
            if !one_in(4) {
                session.close();
            }
            self.disconnect();
        }
    }

    fn connect(&mut self, port: &Port) {
        if now() >= STORM || self.process.is_frozen() || !self.process.may_start() {
            return;
        }
        if let Some(channel) = port.open_channel(self.process) {
            self.session = Some(Session::open(self.process, channel));
            self.leaves = now() + up_to(if one_in(3) { STORM } else { ms(150) });
        }
    }

    fn disconnect(&mut self) {
        self.spares.extend(self.session.take().into_iter().flat_map(Session::end));
    }
}
