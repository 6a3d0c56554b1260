//! A direct client's queue. The thread that submits a request also drives the fabric, so the request
//! crosses no thread.
//!
//! That thread may stop polling at any time, so a worker minds the queue. The worker opens and
//! closes it, changes its regions, and polls it for as long as the client does not. The two share
//! the queue behind a lock, which the client takes once for a batch and the worker hardly ever.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::time::{Duration, Instant};

use zcstore_os::{Event, OwnedEvent, Waker};
use zcstore_protocol::{Reply, Request};
use zcstore_transport::{Armed, Endpoint, Error, MovableQueue, Requester, Result};
use zcstore_worker::{Park, Polled};

use super::forward::HopError;
use super::inbox::Inbox;
use super::task::{Order, QueueSettings, RelayTask, Report};

/// How often the worker looks whether the client still polls. A client that sleeps with requests in
/// flight wakes more often than this, so the worker does not take the replies that would wake it.
const LONGEST_LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// The target must never find a queue silent for its timeout.
const LOOKS_PER_TIMEOUT: u32 = 16;

type DirectTask = RelayTask<Inbox, MovableQueue>;

pub struct SharedQueue {
    state: Mutex<State>,
    /// Signals the worker that there are reports.
    waker: Waker,
}

#[derive(Default)]
struct State {
    /// From when the worker has built it until the worker has closed it.
    task: Option<DirectTask>,
    /// After the close: the replies that the client has yet to take.
    leftovers: Vec<Reply>,
    /// What the task has said on the client's thread.
    reports: Vec<Report>,
    /// The client has polled since the worker last looked.
    was_polled: bool,
}

impl SharedQueue {
    pub fn new() -> std::io::Result<Arc<Self>> {
        Ok(Arc::new(Self { state: Mutex::default(), waker: Waker::new()? }))
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The client's turn, if there is a task.
    #[inline]
    fn drive<T>(
        &self,
        turn: impl FnOnce(&mut DirectTask, &mut dyn FnMut(Report)) -> T,
    ) -> Option<T> {
        let State { task, reports, was_polled, .. } = &mut *self.lock();
        *was_polled = true;
        Some(turn(task.as_mut()?, &mut |report| {
            reports.push(report);
            self.waker.wake();
        }))
    }
}

#[inline]
fn inbox(task: &mut DirectTask) -> &mut Inbox {
    task.forwarder.initiator.end_mut()
}

/// The client's end. Like a channel's, it fails only by being closed, and the relay says why.
pub struct DirectEnd {
    queue: Arc<SharedQueue>,
    /// The fabric's, which the worker may close at any time.
    event: Option<OwnedEvent>,
    last_poll: Instant,
}

impl DirectEnd {
    pub fn new(queue: Arc<SharedQueue>) -> Self {
        Self { queue, event: None, last_poll: Instant::now() }
    }

    fn take_leftovers(&self, replies: &mut [Reply]) -> Result<usize> {
        let leftovers = &mut self.queue.lock().leftovers;
        if leftovers.is_empty() {
            return Err(Error::Closed);
        }
        let count = leftovers.len().min(replies.len());
        replies[..count].copy_from_slice(leftovers.drain(..count).as_slice());
        Ok(count)
    }
}

impl Requester<Request> for DirectEnd {
    #[inline]
    fn submit(&mut self, requests: &[Request]) -> Result<usize> {
        let taken = self.queue.drive(|task, mut report| {
            let taken = inbox(task).requests.fill(requests.iter().copied());
            task.forward(self.last_poll, &mut report);
            taken
        });
        // The next poll finds the queue closed, once it has had the last replies.
        Ok(taken.unwrap_or(0))
    }

    fn probe(&mut self) -> Result<bool> {
        Ok(self.submit(&[Request::probe()])? == 1)
    }

    #[inline]
    fn receive(&mut self, replies: &mut [Reply]) -> Result<usize> {
        self.last_poll = Instant::now();
        let count = self.queue.drive(|task, report| {
            task.poll(self.last_poll, report);
            inbox(task).replies.pop_into(replies)
        });
        count.map_or_else(|| self.take_leftovers(replies), Ok)
    }
}

impl Endpoint for DirectEnd {
    fn poll_open(&mut self) -> Poll<Result<()>> {
        let event = |task: &mut DirectTask, _: &mut dyn FnMut(Report)| {
            task.is_forwarding().then(|| task.events().next().map(OwnedEvent::new).transpose())
        };
        let Some(event) = self.queue.drive(event).ok_or(Error::Closed)? else {
            return Poll::Pending;
        };
        self.event = event?;
        Poll::Ready(Ok(()))
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn arm(&mut self) -> Result<Armed> {
        let armed = self.queue.drive(|task, report| {
            let park = task.park(report);
            if let Some((ours, fabric)) = self.event.as_mut().zip(task.events().next()) {
                ours.follow(fabric);
            }
            match park {
                _ if !inbox(task).replies.is_empty() => Armed::Busy,
                Park::NotNow => Armed::Busy,
                Park::OnEvent(_) => Armed::Yes,
                Park::OnTimer | Park::OnEventOrTimer | Park::UntilOrder => Armed::NoEvent,
            }
        });
        Ok(armed.unwrap_or(Armed::Busy))
    }

    fn event(&self) -> Option<Event<'_>> {
        self.event.as_ref().map(OwnedEvent::event)
    }

    fn poll_close(&mut self) -> Poll<()> {
        self.queue.drive(|task, report| {
            if !std::mem::replace(&mut inbox(task).is_dropped, true) && task.is_forwarding() {
                task.poll(Instant::now(), report);
            }
        });
        Poll::Ready(())
    }
}

impl Drop for DirectEnd {
    fn drop(&mut self) {
        let _ = self.poll_close();
    }
}

/// The worker's end. Dropping it takes the fabric's queue away from the client.
pub struct Minder {
    queue: Arc<SharedQueue>,
    look_interval: Duration,
    next_look: Instant,
    /// The client has not polled for a whole interval.
    is_standing_in: bool,
}

impl Minder {
    pub fn new(
        queue: Arc<SharedQueue>,
        fabric: Box<MovableQueue>,
        settings: QueueSettings,
        now: Instant,
    ) -> std::result::Result<Self, HopError> {
        let look_interval = LONGEST_LOOK_INTERVAL.min(settings.io_timeout / LOOKS_PER_TIMEOUT);
        let inbox = Box::new(Inbox::new(settings.depth));
        queue.lock().task = Some(RelayTask::new(inbox, fabric, settings, now)?);
        Ok(Self { queue, look_interval, next_look: now, is_standing_in: false })
    }

    pub fn handle_order(&mut self, order: Order) {
        if let Some(task) = &mut self.queue.lock().task {
            task.handle_order(order);
        }
    }

    pub fn poll(&mut self, now: Instant, mut report: impl FnMut(Report)) -> Polled {
        let State { task, reports, was_polled, .. } = &mut *self.queue.lock();
        reports.drain(..).for_each(&mut report);
        let Some(task) = task else { return Polled::Closed };
        if now >= self.next_look {
            self.is_standing_in = !std::mem::take(was_polled);
            self.next_look = now + self.look_interval;
        }
        self.is_standing_in &= !*was_polled;
        if self.is_standing_in || !task.is_forwarding() {
            return task.poll(now, report);
        }
        if let Err(error) = task.change_region(&mut report) {
            task.fail(error, &mut report);
        }
        Polled::Idle
    }

    /// It never waits for the fabric's event, which would wake this thread for every reply.
    pub fn park(&mut self) -> Park {
        let is_waiting = |task: &DirectTask| match task.is_forwarding() {
            true => self.is_standing_in && task.forwarder.in_flight() > 0,
            false => !task.is_resting(),
        };
        match self.queue.lock().task.as_ref().is_some_and(is_waiting) {
            true => Park::OnEventOrTimer,
            false => Park::OnEvent(Some(self.next_look)),
        }
    }

    pub fn event(&self) -> Event<'_> {
        self.queue.waker.event()
    }
}

impl Drop for Minder {
    fn drop(&mut self) {
        let mut state = self.queue.lock();
        if let Some(mut task) = state.task.take() {
            state.leftovers = inbox(&mut task).replies.to_vec();
        }
    }
}
