//! The export's one thread: it takes turns at its clients and its queue, and sleeps when idle.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use zcstore_client::{Cause, DiskStatus};
use zcstore_os::{Poller, Waker};
use zcstore_worker::Stop;

use super::client::{Client, Intake, log_departure};
use super::header::Errno;
use super::listener::Listener;
use super::request::ClientNumber;
use super::worker::Worker;
use crate::exports::disk::ExportedDisk;
use crate::exports::polling::{DataPath, Turn};
use crate::exports::users::Users;

/// Any other token is a client's.
const LISTENER: u64 = u64::MAX;
const WAKE: u64 = u64::MAX - 1;

/// How long a shutdown waits for requests under way.
const DRAIN_TIME: Duration = Duration::from_millis(700);

/// When to try the listener again after it failed, which is logged each time.
const ACCEPT_RETRY: Duration = Duration::from_secs(1);

pub struct Export<'a> {
    poller: Poller,
    listener: Listener,
    /// When to look for new clients.
    next_accept: Option<Instant>,
    clients: BTreeMap<ClientNumber, Client>,
    next_id: ClientNumber,
    /// How long a client may sit on buffers that another waits for.
    io_timeout: Duration,
    worker: Worker,
    disk: &'a ExportedDisk,
    users: &'a mut Users,
    has_reported_end: bool,
    stop: Stop,
    /// When it stops waiting for requests under way, once it has been asked to stop.
    exit_by: Option<Instant>,
}

impl DataPath for Export<'_> {
    fn turn(&mut self) -> anyhow::Result<Option<Turn>> {
        let now = Instant::now();
        let mut has_worked = self.handle_events(now);
        if self.exit_by.is_none() && self.stop.is_requested() {
            self.begin_to_stop(now);
        }
        has_worked |= self.worker.poll_buffers();
        has_worked |= self.receive(now);
        let completed = self.worker.poll();
        has_worked |= self.answer(now) || completed > 0;
        if self.exit_by.is_some_and(|due| now >= due || self.is_drained()) {
            return Ok(None);
        }
        let (in_flight, may_linger) = (self.worker.in_flight(), !self.worker.is_copying);
        Ok(Some(Turn { has_worked, completed, in_flight, may_linger }))
    }

    fn sleep(&mut self) {
        self.worker.arm();
        self.report_end();
        let stalled = self.next_stalled().map(|(due, _)| due);
        let deadline = [self.next_accept, stalled, self.exit_by].into_iter().flatten().min();
        self.poller.event().wait(deadline.map(|due| due.saturating_duration_since(Instant::now())));
    }
}

impl<'a> Export<'a> {
    pub fn new(
        disk: &'a ExportedDisk,
        users: &'a mut Users,
        io_timeout: Duration,
        listener: Listener,
        waker: Waker,
        stop: Stop,
    ) -> anyhow::Result<Self> {
        let poller = Poller::new()?;
        let mut worker = Worker::new(disk, disk.is_only_writer(), &waker)?;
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
            users,
            has_reported_end: false,
            stop,
            exit_by: None,
        })
    }

    fn begin_to_stop(&mut self, now: Instant) {
        self.each_client(now, |client, _| client.check_hang_up());
        for (id, _) in self.clients.iter().filter(|(_, client)| client.is_leaving()) {
            self.users.leave(id.0);
        }
        self.exit_by = Some(now + DRAIN_TIME);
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
                    let path = self.disk.state_path().display();
                    log::error!(
                        "to let this export back in, stop it and remove its state file, {path}"
                    );
                }
                _ => log::error!("disconnect the clients, then restart the export"),
            }
        }
    }

    /// Has the clients take turns, in the order of their arrival. Returns whether anything moved.
    fn receive(&mut self, now: Instant) -> bool {
        let is_stopping = self.exit_by.is_some();
        let mut follows_departed = false;
        self.each_client(now, |client, worker| {
            let intake = match (follows_departed, client.has_left_requests()) {
                (true, _) => Intake::Wait,
                (false, false) if is_stopping => Intake::Refuse(Errno::Shutdown),
                (false, _) => Intake::Serve,
            };
            let received = client.receive(worker, intake);
            follows_departed |= client.has_left_requests();
            received
        })
    }

    /// Returns whether anything moved.
    fn answer(&mut self, now: Instant) -> bool {
        let mut finished = std::mem::take(&mut self.worker.finished);
        let mut moved = !finished.is_empty();
        for request in finished.drain(..) {
            match self.clients.get_mut(&self.worker.request(request).client) {
                Some(client) => client.answer(request),
                None => self.worker.release(request),
            }
        }
        self.worker.finished = finished;
        moved |= self.each_client(now, Client::send);
        if let Some((_, id)) = self.next_stalled().filter(|&(due, _)| now >= due)
            && let Some(client) = self.clients.remove(&id)
        {
            log::warn!("a client was dropped: it has stalled, with buffers that others wait for");
            client.abandon(&mut self.worker);
            self.users.cut_off(id.0);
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
            && let Err(error) = self.listener.accept(
                self.clients.len(),
                self.disk.geometry(),
                self.disk.smallest_write(),
            )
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
                self.users.arrive(id.0, &socket);
                Client::new(
                    id,
                    socket,
                    self.disk.geometry(),
                    self.disk.smallest_write(),
                    extensions,
                )
            });
            match client.and_then(|client| self.poller.watch(client.event(), id.0).map(|()| client))
            {
                Ok(client) => drop(self.clients.insert(id, client)),
                Err(error) => {
                    log_departure(&error);
                    self.users.cut_off(id.0);
                }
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
        for (id, client) in gone.collect::<Vec<_>>() {
            client.abandon(&mut self.worker);
            // One that is told of the shutdown may leave only to try again.
            if self.exit_by.is_none() {
                self.users.leave(id.0);
            }
        }
        moved
    }
}
