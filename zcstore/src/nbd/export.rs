//! The export's one thread: it takes turns at its clients and its queue, and sleeps when idle.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use zcstore_client::{Connection, Geometry};
use zcstore_os::{Pacer, Poller, Waker};
use zcstore_worker::Stop;

use super::backend::Backend;
use super::client::{Client, log_parting};
use super::door::Door;
use super::engine::Engine;
use super::job::ClientId;
use super::pool::Pool;
use super::wire::Errno;

/// Any other token is a client's.
const DOOR: u64 = u64::MAX;
const WAKE: u64 = u64::MAX - 1;

/// How long a shutdown waits for requests under way, and then for its flush.
const DRAIN_TIME: Duration = Duration::from_millis(700);

/// When to try the door again after it failed, which is logged each time.
const ACCEPT_RETRY: Duration = Duration::from_secs(1);

pub struct Export {
    poller: Poller,
    door: Door,
    /// When to look for new clients.
    next_accept: Option<Instant>,
    clients: BTreeMap<ClientId, Client>,
    next_id: ClientId,
    /// How long a client may sit on buffers that another waits for.
    io_timeout: Duration,
    geometry: Geometry,
    engine: Engine,
    backend: Backend,
    stop: Stop,
}

impl Export {
    pub fn new(
        connection: Connection,
        reconnect_timeout: Duration,
        io_timeout: Duration,
        door: Door,
        waker: Waker,
        stop: Stop,
    ) -> anyhow::Result<Self> {
        let poller = Poller::new()?;
        for (event, token) in [(door.event(), DOOR), (waker.event(), WAKE), (stop.event(), WAKE)] {
            poller.watch(event, token)?;
        }
        let (geometry, engine) = (connection.geometry(), Engine::new(Pool::lend(&connection)?));
        let backend = Backend::new(connection, reconnect_timeout, &poller, waker, WAKE)?;
        let (next_accept, clients, next_id) = (None, BTreeMap::new(), ClientId(0));
        Ok(Self {
            poller,
            door,
            next_accept,
            clients,
            next_id,
            io_timeout,
            geometry,
            engine,
            backend,
            stop,
        })
    }

    /// Serves until stopped.
    pub fn run(mut self) -> anyhow::Result<()> {
        let (mut pacer, mut last_work, mut exit_by) = (Pacer::default(), Instant::now(), None);
        loop {
            let now = Instant::now();
            if self.stop.is_requested() {
                let is_drained =
                    self.clients.values().all(Client::is_idle) && self.engine.is_idle();
                if is_drained || now >= *exit_by.get_or_insert(now + DRAIN_TIME) {
                    return self.backend.close(&self.engine, DRAIN_TIME);
                }
            }
            if self.turn(now)? {
                last_work = now;
                pacer.worked();
            } else if now < last_work + self.engine.linger(now) {
                pacer.idle();
            } else {
                let deadline = [
                    self.backend.arm(),
                    self.next_accept,
                    self.next_eviction().map(|it| it.0),
                    exit_by,
                ]
                .into_iter()
                .flatten()
                .min();
                self.poller.event().wait(deadline.map(|it| it.saturating_duration_since(now)));
            }
        }
    }

    /// Returns whether anything moved.
    fn turn(&mut self, now: Instant) -> anyhow::Result<bool> {
        self.mind_events(now);
        let outage = match self.stop.is_requested() {
            true => Some(Errno::Shutdown),
            false => self.backend.is_failing().then_some(Errno::Io),
        };
        let mut moved = self.each_client(now, |client, engine| client.receive(engine, outage));
        moved |= self.backend.poll(&mut self.engine, &self.poller, now)?;
        let mut finished = std::mem::take(&mut self.engine.finished);
        for job in finished.drain(..) {
            moved = true;
            match self.clients.get_mut(&self.engine.job(job).client) {
                Some(client) => client.answer(job),
                None => self.engine.release(job),
            }
        }
        self.engine.finished = finished;
        moved |= self.each_client(now, Client::send);
        if let Some((_, id)) = self.next_eviction().filter(|&(due, _)| now >= due)
            && let Some(client) = self.clients.remove(&id)
        {
            log::warn!("a client was dropped: it has stalled, with buffers that others wait for");
            client.abandon(&mut self.engine);
            moved = true;
        }
        Ok(moved)
    }

    /// While buffers are short: when the client that has stalled longest must go, and which it is.
    fn next_eviction(&self) -> Option<(Instant, ClientId)> {
        let due =
            |(&id, client): (_, &Client)| Some((client.stalled_since()? + self.io_timeout, id));
        self.engine.is_short().then(|| self.clients.iter().filter_map(due).min())?
    }

    fn mind_events(&mut self, now: Instant) {
        self.poller.collect(false, |token| match self.clients.get_mut(&ClientId(token)) {
            Some(client) => client.on_event(),
            None if token == DOOR => self.next_accept = Some(now),
            None => {}
        });
        if self.next_accept.take_if(|due| now >= *due).is_some()
            && let Err(error) = self.door.accept(self.clients.len())
        {
            log::warn!("{error}");
            self.next_accept = Some(now + ACCEPT_RETRY);
        }
        while let Some(socket) = self.door.next_admitted() {
            let id = self.next_id;
            self.next_id.0 += 1;
            let client = Client::new(id, socket, self.geometry);
            match client.and_then(|it| self.poller.watch(it.event(), id.0).map(|()| it)) {
                Ok(client) => drop(self.clients.insert(id, client)),
                Err(error) => log_parting(&error),
            }
        }
    }

    /// Has each client `act`, and drops those that fail or are done. Returns whether any moved.
    fn each_client(
        &mut self,
        now: Instant,
        act: impl Fn(&mut Client, &mut Engine) -> std::io::Result<bool>,
    ) -> bool {
        let mut moved = false;
        let gone = self.clients.extract_if(.., |_, client| {
            let acted = act(client, &mut self.engine).inspect_err(log_parting);
            if !matches!(acted, Ok(false)) {
                (moved, client.last_moved) = (true, now);
            }
            acted.is_err() || client.is_done()
        });
        for (_, client) in gone.collect::<Vec<_>>() {
            client.abandon(&mut self.engine);
        }
        moved
    }
}
