//! One queue's landing memory at the target, from the relay's request to its revocation.
//!
//! Each grant is fresh memory behind a window that only this queue pair can write. So it holds
//! nobody's old data, and what is pinned is what is in use. Pinning and unpinning can block, and
//! have threads of their own.

use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::Instant;

use zcstore_os::{Memory, spawn_thread};
use zcstore_protocol::limits::MAX_TRANSFER;
use zcstore_protocol::{Depth, Reply, Request};
use zcstore_verbs::{Domain, Window};

use super::budget::{Allowance, Budget};
use super::landing_activity::{LandingActivity, Step, TURN};
use super::messenger::Messenger;
use super::notice::{LandingNotice, out_of_turn};
use crate::{Error, Result};

/// The window goes first, so that access is revoked before anybody else has the allowance.
struct PinnedWindow {
    window: Window,
    _allowance: Allowance,
}

enum State {
    None,
    /// In line for an allowance.
    Waiting(Allowance, Instant),
    Pinning(JoinHandle<io::Result<PinnedWindow>>, LandingRequest),
    Granted(PinnedWindow, LandingActivity),
    Revoking(JoinHandle<()>),
}

#[derive(Clone, Copy)]
struct LandingRequest {
    bytes: u32,
    insists: bool,
}

pub struct Landing {
    domain: Arc<Domain>,
    budget: Arc<Budget>,
    depth: Depth,
    state: State,
    /// It is taken up once the last grant's allowance has gone back.
    wanted: Option<LandingRequest>,
}

impl Landing {
    pub fn new(domain: Arc<Domain>, budget: Arc<Budget>, depth: Depth) -> Self {
        Self { domain, budget, depth, state: State::None, wanted: None }
    }

    #[inline]
    pub fn memory(&self) -> Option<&Memory> {
        if let State::Granted(grant, _) = &self.state { Some(grant.window.memory()) } else { None }
    }

    #[inline]
    pub fn activity(&mut self) -> Option<&mut LandingActivity> {
        if let State::Granted(_, activity) = &mut self.state { Some(activity) } else { None }
    }

    /// Whether it has to be polled although nothing arrives.
    pub fn is_active(&self) -> bool {
        self.wanted.is_some() || !matches!(self.state, State::None)
    }

    #[inline]
    pub fn progress(&mut self, relay: &mut Messenger<Reply, Request>) -> Result<()> {
        while let Some(notice) = relay.next_notice() {
            self.handle_notice(notice)?;
        }
        if self.is_active() { self.advance(relay, Instant::now()) } else { Ok(()) }
    }

    fn handle_notice(&mut self, notice: LandingNotice) -> Result<()> {
        match (notice, &self.state) {
            (LandingNotice::Want { bytes, insists }, State::None | State::Revoking(_))
                if self.wanted.is_none() && bytes <= self.budget.bytes.min(MAX_TRANSFER) =>
            {
                self.wanted = Some(LandingRequest { bytes, insists });
            }
            (LandingNotice::Return, State::Granted(..)) => self.revoke(),
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    fn advance(&mut self, relay: &mut Messenger<Reply, Request>, now: Instant) -> Result<()> {
        if let State::Granted(_, activity) = &mut self.state {
            return match activity.review(now, self.budget.pressure()) {
                Step::Wait => Ok(()),
                Step::Recall => relay.notify(LandingNotice::Recall),
                Step::Revoke => Err(Error::peer("did not return landing memory that was recalled")),
            };
        }
        self.state = match std::mem::replace(&mut self.state, State::None) {
            State::None => {
                self.wanted.take().map_or(State::None, |LandingRequest { bytes, insists }| {
                    State::Waiting(self.budget.apply(bytes, insists), now)
                })
            }
            State::Waiting(mut allowance, since) => {
                if allowance.is_granted() {
                    self.pin(allowance)?
                } else if allowance.insists || now < since + TURN {
                    State::Waiting(allowance, since)
                } else {
                    return relay.notify(LandingNotice::Deny);
                }
            }
            State::Pinning(thread, wanted) if thread.is_finished() && relay.work.room() > 0 => {
                match thread.join().map_err(|_| Error::local("could not pin landing memory"))? {
                    Ok(grant) => {
                        relay.work.bind(&grant.window)?;
                        let remote = grant.window.remote();
                        relay.notify(LandingNotice::Grant { bytes: wanted.bytes, remote })?;
                        State::Granted(grant, LandingActivity::new(self.depth, now))
                    }
                    Err(error) if wanted.insists => return Err(Error::Local(error)),
                    Err(_) => return relay.notify(LandingNotice::Deny),
                }
            }
            State::Revoking(thread) if thread.is_finished() => State::None,
            unchanged => unchanged,
        };
        Ok(())
    }

    fn pin(&self, allowance: Allowance) -> Result<State> {
        let domain = self.domain.clone();
        let wanted = LandingRequest { bytes: allowance.bytes, insists: allowance.insists };
        let pin = move || {
            let window = Window::new(&domain, Memory::private(allowance.bytes as usize)?)?;
            Ok(PinnedWindow { window, _allowance: allowance })
        };
        Ok(State::Pinning(spawn_thread("landing", pin)?, wanted))
    }

    /// Starts giving up whatever it holds or waits for.
    pub fn revoke(&mut self) {
        self.wanted = None;
        self.state = match std::mem::replace(&mut self.state, State::None) {
            State::None | State::Waiting(..) => State::None,
            State::Revoking(thread) => State::Revoking(thread),
            State::Pinning(thread, _) => release(|| drop(thread.join())),
            State::Granted(grant, _) => release(|| drop(grant)),
        };
    }

    /// Ready once no window is bound to the queue pair, which cannot be destroyed before that.
    pub fn poll_close(&mut self) -> Poll<()> {
        self.revoke();
        match &self.state {
            State::Revoking(thread) if !thread.is_finished() => Poll::Pending,
            _ => Poll::Ready(()),
        }
    }
}

/// If no thread can be had, `let_go` is dropped here, and what it holds with it.
fn release(let_go: impl FnOnce() + Send + 'static) -> State {
    spawn_thread("landing", let_go).map_or(State::None, State::Revoking)
}
