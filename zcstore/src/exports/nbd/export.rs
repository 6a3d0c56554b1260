//! The export's one thread: it takes turns at its clients and its queue, and sleeps when idle.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::bail;
use zcstore_client::{Access, Cause, Disk, DiskStatus, Options};
use zcstore_os::{Pacer, Poller, Waker};
use zcstore_worker::Stop;

use super::client::{Client, Intake, log_departure};
use super::job::ClientNumber;
use super::listener::Listener;
use super::request::Errno;
use super::worker::Worker;

/// Any other token is a client's.
const LISTENER: u64 = u64::MAX;
const WAKE: u64 = u64::MAX - 1;

/// How long a shutdown waits for requests under way, and then for its flush.
const DRAIN_TIME: Duration = Duration::from_millis(700);

/// When to try the listener again after it failed, which is logged each time.
const ACCEPT_RETRY: Duration = Duration::from_secs(1);

pub struct Export {
    poller: Poller,
    listener: Listener,
    /// When to look for new clients.
    next_accept: Option<Instant>,
    clients: BTreeMap<ClientNumber, Client>,
    next_id: ClientNumber,
    /// How long a client may sit on buffers that another waits for.
    io_timeout: Duration,
    worker: Worker,
    disk: Disk,
    has_reported_end: bool,
    stop: Stop,
}

impl Export {
    pub fn new(
        disk: Disk,
        &Options { access, io_timeout, .. }: &Options,
        listener: Listener,
        waker: Waker,
        stop: Stop,
    ) -> anyhow::Result<Self> {
        let poller = Poller::new()?;
        let mut worker =
            Worker::new(&disk, access == Access::Exclusive && !disk.geometry().read_only)?;
        poller.watch(listener.event(), LISTENER)?;
        for event in [waker.event(), stop.event()] {
            poller.watch(event, WAKE)?;
        }
        worker.watch(&poller, WAKE)?;
        let (next_accept, clients, next_id) = (None, BTreeMap::new(), ClientNumber(0));
        Ok(Self {
            poller,
            listener,
            next_accept,
            clients,
            next_id,
            io_timeout,
            worker,
            disk,
            has_reported_end: false,
            stop,
        })
    }

    /// Serves until stopped.
    pub fn run(mut self) -> anyhow::Result<()> {
        let (mut pacer, mut last_work, mut exit_by) = (Pacer::default(), Instant::now(), None);
        loop {
            let now = Instant::now();
            if exit_by.is_none() && self.stop.is_requested() {
                exit_by = Some(now + DRAIN_TIME);
                self.each_client(now, |client, _| client.check_hang_up());
            }
            if exit_by.is_some_and(|due| now >= due || self.is_drained()) {
                return self.close();
            }
            if self.turn(now, exit_by.is_some()) {
                last_work = now;
                pacer.worked();
            } else if pacer.may_poll() && now < last_work + self.worker.linger(now) {
                pacer.idle();
            } else if exit_by.is_none() && self.stop.is_requested() {
                // The turn may have taken the stop's event, which signals only once.
                continue;
            } else {
                self.worker.arm();
                self.report_end();
                let stalled = self.next_stalled().map(|it| it.0);
                let deadline = [self.next_accept, stalled, exit_by].into_iter().flatten().min();
                self.poller.event().wait(deadline.map(|it| it.saturating_duration_since(now)));
            }
        }
    }

    fn is_drained(&self) -> bool {
        self.clients.values().all(Client::is_idle) && self.worker.is_idle()
    }

    fn report_end(&mut self) {
        if !self.has_reported_end
            && let DiskStatus::Ended(error) = self.disk.status()
        {
            self.has_reported_end = true;
            match error.cause() {
                Cause::Evicted => {
                    log::error!("to let this export back in, stop it and remove its state file")
                }
                _ => log::error!("disconnect the clients, then restart the export"),
            }
        }
    }

    /// Flushes what clients have left unflushed, if that can be done at once.
    fn close(mut self) -> anyhow::Result<()> {
        match self.disk.status() {
            DiskStatus::Ended(error) => bail!("the volume was given up: {error}"),
            _ if self.disk.is_flushed() => {}
            DiskStatus::Connected if self.worker.is_idle() => self.worker.flush(DRAIN_TIME)?,
            _ => bail!("the volume does not answer, and some changes have not been flushed"),
        }
        drop(self.worker);
        if let Err(error) = self.disk.close() {
            log::warn!("{error}");
        }
        Ok(())
    }

    /// Returns whether anything moved.
    fn turn(&mut self, now: Instant, is_stopping: bool) -> bool {
        let mut moved = self.handle_events(now);
        // Clients take turns in the order of their arrival.
        let mut follows_departed = false;
        moved |= self.each_client(now, |client, worker| {
            let intake = match (follows_departed, client.has_left_requests()) {
                (true, _) => Intake::Wait,
                (false, false) if is_stopping => Intake::Refuse(Errno::Shutdown),
                (false, _) => Intake::Serve,
            };
            let received = client.receive(worker, intake);
            follows_departed |= client.has_left_requests();
            received
        });
        moved |= self.worker.poll(&self.disk);
        let mut finished = std::mem::take(&mut self.worker.finished);
        for job in finished.drain(..) {
            moved = true;
            match self.clients.get_mut(&self.worker.job(job).client) {
                Some(client) => client.answer(job),
                None => self.worker.release(job),
            }
        }
        self.worker.finished = finished;
        moved |= self.each_client(now, Client::send);
        if let Some((_, id)) = self.next_stalled().filter(|&(due, _)| now >= due)
            && let Some(client) = self.clients.remove(&id)
        {
            log::warn!("a client was dropped: it has stalled, with buffers that others wait for");
            client.abandon(&mut self.worker);
            moved = true;
        }
        moved
    }

    /// While buffers are short: when the client that has stalled longest must go, and which it is.
    fn next_stalled(&self) -> Option<(Instant, ClientNumber)> {
        let due =
            |(&id, client): (_, &Client)| Some((client.stalled_since()? + self.io_timeout, id));
        self.worker.is_short().then(|| self.clients.iter().filter_map(due).min())?
    }

    /// Returns whether anything moved.
    fn handle_events(&mut self, now: Instant) -> bool {
        self.poller.collect(false, |token| match self.clients.get_mut(&ClientNumber(token)) {
            Some(client) => client.on_event(),
            None if token == LISTENER => self.next_accept = Some(now),
            None => {}
        });
        if self.next_accept.take_if(|due| now >= *due).is_some()
            && let Err(error) = self.listener.accept(self.clients.len(), self.disk.geometry())
        {
            log::warn!("{error}");
            self.next_accept = Some(now + ACCEPT_RETRY);
        }
        let mut moved = false;
        while let Some(socket) = self.listener.next_admitted() {
            // This client may succeed one whose departure has not been noticed yet.
            moved |= self.each_client(now, |client, _| client.check_hang_up());
            let id = self.next_id;
            self.next_id.0 += 1;
            let client = socket.and_then(|(socket, extensions)| {
                Client::new(id, socket, self.disk.geometry(), extensions)
            });
            match client.and_then(|it| self.poller.watch(it.event(), id.0).map(|()| it)) {
                Ok(client) => drop(self.clients.insert(id, client)),
                Err(error) => log_departure(&error),
            }
        }
        moved
    }

    /// Has each client `act`, and drops those that fail or are done. Returns whether any moved.
    fn each_client(
        &mut self,
        now: Instant,
        mut act: impl FnMut(&mut Client, &mut Worker) -> std::io::Result<bool>,
    ) -> bool {
        let mut moved = false;
        let gone = self.clients.extract_if(.., |_, client| {
            let acted = act(client, &mut self.worker).inspect_err(log_departure);
            if !matches!(acted, Ok(false)) {
                (moved, client.last_moved) = (true, now);
            }
            acted.is_err() || client.is_done()
        });
        for (_, client) in gone.collect::<Vec<_>>() {
            client.abandon(&mut self.worker);
        }
        moved
    }
}
