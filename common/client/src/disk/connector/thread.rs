//! Steps a connector in real time: on the caller's thread until the disk is open, and then on a
//! thread of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use zcstore_os::{Poller, Waker, spawn_thread};

use super::{Connector, Step};
use crate::Error;
use crate::control::Serial;
use crate::disk::core::Phase;
use crate::polling::CHECK_INTERVAL;

/// How often a channel that has no event is polled while a call is under way.
const CALL_INTERVAL: Duration = Duration::from_millis(1);

/// How often a connection whose channel has an event is looked at anyway. A queue may have taken a
/// notice off the channel.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);

/// Dropping it ends the thread, and leaves a connection open.
pub struct ConnectorThread {
    should_stop: Arc<AtomicBool>,
    waker: Waker,
    thread: Option<JoinHandle<()>>,
}

impl ConnectorThread {
    /// Returns once the disk has its first connection.
    pub fn start(connector: Connector) -> Result<Self, Error> {
        let core = connector.core.clone();
        let (poller, waker) = (Poller::new().map_err(Error::resources)?, &core.connector_waker);
        poller.watch(waker.event(), 0).map_err(Error::resources)?;
        let mut runner = Runner { connector, poller, watched: Serial::NONE, has_event: false };
        runner.run_while(|it| it.opening_for(core.clock.now()).is_some());
        if let Phase::Ended(error) = core.phase() {
            return Err(error);
        }
        let should_stop = Arc::new(AtomicBool::new(false));
        let flag = should_stop.clone();
        let run = move || runner.run_while(|_| !flag.load(Ordering::Acquire));
        let thread = Some(spawn_thread("reconnect", run).map_err(Error::resources)?);
        Ok(Self { should_stop, waker: waker.clone(), thread })
    }
}

impl Drop for ConnectorThread {
    fn drop(&mut self) {
        self.should_stop.store(true, Ordering::Release);
        self.waker.wake();
        // A panic there has been printed already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Runner {
    connector: Connector,
    poller: Poller,
    /// The connection whose channel was last added to the poller, and whether that worked.
    watched: Serial,
    has_event: bool,
}

impl Runner {
    fn run_while(&mut self, goes_on: impl Fn(&Connector) -> bool) {
        loop {
            self.poller.collect(false, drop);
            self.connector.step();
            if !goes_on(&self.connector) {
                return;
            }
            self.watch_channel();
            self.poller.event().wait(self.sleep_time());
        }
    }

    fn watch_channel(&mut self) {
        if let Some(control) =
            self.connector.control.as_ref().filter(|it| it.serial != self.watched)
        {
            let watched = control.with_channel(|channel| {
                Ok(channel.event().is_some_and(|event| self.poller.watch(event, 0).is_ok()))
            });
            self.has_event = watched == Ok(true);
            // Taking the channel may have taken an answer off the channel.
            self.connector.core.connector_waker.wake();
            self.watched = control.serial;
        }
    }

    fn sleep_time(&self) -> Option<Duration> {
        let now = self.connector.core.clock.now();
        let longest = match (&self.connector.step, self.has_event) {
            (Step::Waiting(until), _) => until.saturating_duration_since(now),
            (Step::Connected(_, None), true) => IDLE_INTERVAL,
            (Step::Connected(_, None), false) => CHECK_INTERVAL,
            (Step::Opening(_) | Step::Releasing(..) | Step::Lending(_), true) => CHECK_INTERVAL,
            // Another thread may take the answer off the channel.
            (Step::Opening(_) | Step::Releasing(..) | Step::Lending(_), false)
            | (Step::Connected(_, Some(_)), _) => CALL_INTERVAL,
            (Step::Stopped, _) => return None,
        };
        let deadline = self.connector.deadline();
        Some(deadline.map_or(longest, |it| longest.min(it.saturating_duration_since(now))))
    }
}
