//! An application that connects, works, idles and leaves, over and over, while faults begin.

use super::session::Session;
use crate::FAULT_PERIOD;
use crate::control::Port;
use crate::faults::Process;
use crate::idle_buffer::IdleBuffer;
use crate::timeline::{Time, ms, now, one_in, up_to};
use crate::world::Actor;

pub struct Initiator {
    process: Process,
    session: Option<Session>,
    /// It submits nothing before then.
    rests_until: Time,
    /// Nor after this.
    leaves: Time,
    /// From connections that have ended. They are checked at the end of the run.
    pub idle_buffers: Vec<IdleBuffer>,
}

impl Initiator {
    pub fn new(index: usize) -> Self {
        Self {
            process: Process::Initiator(index),
            session: None,
            rests_until: Time::ZERO,
            leaves: Time::ZERO,
            idle_buffers: Vec::new(),
        }
    }

    pub fn is_connected(&self) -> bool {
        self.session.is_some()
    }

    fn connect(&mut self) {
        if now() >= FAULT_PERIOD || self.process.is_frozen() || !self.process.may_start() {
            return;
        }
        if let Some(channel) = Port::Channel(0).open_channel(self.process) {
            self.session = Some(Session::open(self.process, channel));
            self.leaves = now() + up_to(if one_in(3) { FAULT_PERIOD } else { ms(150) });
        }
    }

    fn disconnect(&mut self) {
        self.idle_buffers.extend(self.session.take().into_iter().flat_map(Session::end));
    }
}

impl Actor for Initiator {
    fn step(&mut self) {
        let Some(session) = &mut self.session else { return self.connect() };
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
        } else if session.is_idle() || (now() < FAULT_PERIOD && !session.has_failed && one_in(30)) {
            if !one_in(4) {
                session.close();
            }
            self.disconnect();
        }
    }
}
