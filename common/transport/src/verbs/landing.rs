//! One queue's landing memory at the target, from the relay's wish to its revocation.
//!
//! Each grant is fresh memory behind a window that only this queue pair can write. So it holds
//! nobody's old data, and what is pinned is what is in use. Pinning and unpinning can block, and
//! have threads of their own.

use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use zcstore_os::{Doing, Memory};
use zcstore_protocol::{Reply, Request};
use zcstore_verbs::{Domain, Window};

use super::budget::{Allowance, Budget, Pressure};
use super::messenger::Messenger;
use super::notice::{Notice, out_of_turn};
use crate::{Error, Result};

/// A grant is recalled when it has been idle for this long, or for the shorter time if others wait.
const IDLE: Duration = Duration::from_secs(1);
const IDLE_UNDER_PRESSURE: Duration = Duration::from_millis(10);

/// How long a busy queue keeps a grant that another cannot do without, and how long one that can
/// do without waits for it.
const TURN: Duration = Duration::from_millis(100);

/// A relay that neither uses nor returns a recalled grant for this long loses it, and its queue.
const LAST_CALL: Duration = Duration::from_secs(60);

/// The window goes first, so that access is revoked before anybody else has the allowance.
struct Grant {
    window: Window,
    _allowance: Allowance,
}

enum State {
    None,
    Pinning(JoinHandle<io::Result<Grant>>, bool),
    Granted { grant: Grant, since: Instant, is_recalled: bool },
    Revoking(JoinHandle<()>),
}

pub struct Landing {
    domain: Arc<Domain>,
    budget: Arc<Budget>,
    state: State,
    wish: Option<(Allowance, Instant)>,
    is_used: bool,
    last_used: Instant,
}

impl Landing {
    pub fn new(domain: Arc<Domain>, budget: Arc<Budget>) -> Self {
        Self {
            domain,
            budget,
            state: State::None,
            wish: None,
            is_used: false,
            last_used: Instant::now(),
        }
    }

    /// The memory, for a write that was pushed into it.
    #[inline]
    pub fn memory(&mut self) -> Option<&Memory> {
        self.is_used = true;
        if let State::Granted { grant, .. } = &self.state {
            Some(grant.window.memory())
        } else {
            None
        }
    }

    /// Whether it has to be polled although nothing arrives.
    pub fn is_active(&self) -> bool {
        self.wish.is_some() || !matches!(self.state, State::None)
    }

    #[inline]
    pub fn progress(&mut self, relay: &mut Messenger<Reply, Request>) -> Result<()> {
        while let Some(notice) = relay.next_notice() {
            self.heed(notice)?;
        }
        if self.is_active() { self.advance(relay, Instant::now()) } else { Ok(()) }
    }

    fn heed(&mut self, notice: Notice) -> Result<()> {
        match (notice, &self.state) {
            (Notice::Want { bytes, insists }, State::None | State::Revoking(_))
                if self.wish.is_none() && bytes <= self.budget.bytes =>
            {
                self.wish = Some((self.budget.apply(bytes, insists), Instant::now()));
            }
            (Notice::Return, State::Granted { .. }) => self.revoke(),
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    fn advance(&mut self, relay: &mut Messenger<Reply, Request>, now: Instant) -> Result<()> {
        match &mut self.state {
            State::None => self.apply(relay, now)?,
            State::Revoking(thread) if thread.is_finished() => self.state = State::None,
            State::Pinning(thread, _) if thread.is_finished() => self.announce(relay, now)?,
            State::Revoking(_) | State::Pinning(..) => {}
            State::Granted { since, is_recalled, .. } => {
                if std::mem::take(&mut self.is_used) {
                    self.last_used = now;
                }
                let (idle, pressure) = (now - self.last_used, self.budget.pressure());
                let is_due = idle
                    >= if pressure == Pressure::None { IDLE } else { IDLE_UNDER_PRESSURE }
                    || (pressure == Pressure::Needed && now >= *since + TURN);
                if is_due && !std::mem::replace(is_recalled, true) {
                    relay.notify(Notice::Recall)?;
                }
                if idle >= LAST_CALL && pressure == Pressure::Needed {
                    self.revoke();
                    return Err(Error::peer("did not return landing memory that others need"));
                }
            }
        }
        Ok(())
    }

    fn apply(&mut self, relay: &mut Messenger<Reply, Request>, now: Instant) -> Result<()> {
        if let Some((allowance, _)) = self.wish.take_if(|(it, _)| it.is_granted()) {
            let (domain, insists) = (self.domain.clone(), allowance.insists);
            let pin = move || {
                let window = Window::new(&domain, Memory::private(allowance.bytes as usize)?)?;
                Ok(Grant { window, _allowance: allowance })
            };
            self.state = State::Pinning(named().spawn(pin).doing("start a thread")?, insists);
        } else if self.wish.take_if(|(it, since)| !it.insists && now >= *since + TURN).is_some() {
            relay.notify(Notice::Deny)?;
        }
        Ok(())
    }

    fn announce(&mut self, relay: &mut Messenger<Reply, Request>, now: Instant) -> Result<()> {
        if relay.work.room() == 0 {
            return Ok(());
        }
        let State::Pinning(thread, insists) = std::mem::replace(&mut self.state, State::None)
        else {
            return Ok(());
        };
        match thread.join().map_err(|_| Error::local("could not pin landing memory"))? {
            Ok(grant) => {
                relay.work.bind(&grant.window)?;
                let (bytes, remote) = (grant.window.memory().bytes() as u32, grant.window.remote());
                (self.state, self.last_used) =
                    (State::Granted { grant, since: now, is_recalled: false }, now);
                relay.notify(Notice::Grant { bytes, remote })
            }
            Err(error) if insists => Err(Error::Local(error)),
            Err(_) => relay.notify(Notice::Deny),
        }
    }

    fn revoke(&mut self) {
        let held = std::mem::replace(&mut self.state, State::None);
        // If no thread can be had, the closure is dropped here, and the grant with it.
        self.state = named().spawn(|| drop(held)).map_or(State::None, State::Revoking);
    }

    /// Ready once no window is bound to the queue pair, which cannot be destroyed before that.
    pub fn poll_close(&mut self) -> Poll<()> {
        self.wish = None;
        match &self.state {
            State::None => return Poll::Ready(()),
            State::Revoking(thread) if thread.is_finished() => return Poll::Ready(()),
            State::Pinning(thread, _) if !thread.is_finished() => {}
            State::Revoking(_) => {}
            State::Pinning(..) | State::Granted { .. } => self.revoke(),
        }
        Poll::Pending
    }
}

fn named() -> thread::Builder {
    thread::Builder::new().name("landing".into())
}
