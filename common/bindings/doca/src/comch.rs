//! The Comch control path: a server on the DPU, a client on the host.
//!
//! Its engine has to be polled by whoever waits on it: a control thread for messages, and a worker
//! while its consumer starts or stops. So it is behind a lock, which no request ever takes.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ffi::CString;
use std::io;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Poll, ready};

use zcstore_doca_sys as sys;

use crate::context::{Context, Engine, Mailbox, NO_DATA, on_task};
use crate::fast_path::SharedContexts;
use crate::{Device, Representor};

/// Control messages on their way out at once.
const SENDS: usize = 32;

/// Messages that may wait in either direction. An honest peer never has more than a few.
const MAX_WAITING: usize = 16;

/// Polls of the engine in one visit.
const PUMPS: usize = 64;

pub type Raw = *mut sys::doca_comch_connection;

enum Event {
    Up(Raw),
    Down(Raw),
    Message(Raw, Vec<u8>),
    Consumer(Raw, u32, bool),
}

/// The two sides differ only in the names of their calls.
enum Side {
    Client(Context<sys::doca_comch_client, Event>),
    Server(Context<sys::doca_comch_server, Event>),
}

macro_rules! either {
    ($side:expr, $context:ident => $body:expr) => {
        match $side {
            Side::Client($context) => $body,
            Side::Server($context) => $body,
        }
    };
}

#[derive(Default)]
struct Peer {
    /// `None` once it is down, when the SDK may reuse the address.
    raw: Option<Raw>,
    inbox: VecDeque<Vec<u8>>,
    outbox: VecDeque<Vec<u8>>,
    consumers: HashSet<u32>,
    fast_paths: Vec<Weak<SharedContexts>>,
    has_lost_message: bool,
    /// Its [`Connection`] is gone, and so is it once its messages have left.
    dropped: bool,
}

pub struct Comch {
    /// First, so that it stops before the bytes of its sends are freed.
    side: Side,
    /// By task number: whose message, and its bytes, which the SDK reads late.
    sending: [Option<(u64, Vec<u8>)>; SENDS],
    peers: HashMap<u64, Peer>,
    arrivals: VecDeque<u64>,
    next_id: u64,
}

// SAFETY: the engine and its context, with every `Rc` of them, are inside, and move together.
unsafe impl Send for Comch {}

/// # Safety
///
/// `connection` belongs to a context of this side, made by this module.
unsafe fn post<const IS_SERVER: bool>(connection: Raw, event: Event) {
    let mut data = NO_DATA;
    // SAFETY: the caller's promise. Such a context's user data is its mailbox.
    unsafe {
        let context = match IS_SERVER {
            true => {
                sys::doca_comch_server_as_ctx(sys::doca_comch_server_get_server_ctx(connection))
            }
            false => {
                sys::doca_comch_client_as_ctx(sys::doca_comch_client_get_client_ctx(connection))
            }
        };
        sys::doca_ctx_get_user_data(context, &mut data);
        (*data.ptr.cast::<Mailbox<Event>>()).events.borrow_mut().push_back(event);
    }
}

unsafe extern "C" fn on_message<const IS_SERVER: bool>(
    _: *mut sys::doca_comch_event_msg_recv,
    bytes: *mut u8,
    length: u32,
    connection: Raw,
) {
    // SAFETY: the SDK passes one of this side's connections, and bytes that last for the call.
    unsafe {
        let message = std::slice::from_raw_parts(bytes, length as usize).into();
        post::<IS_SERVER>(connection, Event::Message(connection, message));
    }
}

unsafe extern "C" fn on_consumer<const IS_SERVER: bool, const IS_NEW: bool>(
    _: *mut sys::doca_comch_event_consumer,
    connection: Raw,
    id: u32,
) {
    // SAFETY: the SDK passes one of this side's connections.
    unsafe { post::<IS_SERVER>(connection, Event::Consumer(connection, id, IS_NEW)) };
}

unsafe extern "C" fn on_status<const IS_UP: bool>(
    _: *mut sys::doca_comch_event_connection_status_changed,
    connection: Raw,
    succeeded: u8,
) {
    if succeeded != 0 || !IS_UP {
        // SAFETY: the SDK passes one of a server's connections.
        unsafe {
            post::<true>(connection, if IS_UP { Event::Up } else { Event::Down }(connection))
        };
    }
}

impl Comch {
    fn start(mut side: Side) -> io::Result<Arc<Mutex<Self>>> {
        either!(&mut side, context => context.start())?;
        let (sending, peers) = ([const { None }; SENDS], HashMap::new());
        Ok(Arc::new(Mutex::new(Self {
            side,
            sending,
            peers,
            arrivals: VecDeque::new(),
            next_id: 0,
        })))
    }

    fn add_peer(&mut self, raw: Raw) {
        self.peers.insert(self.next_id, Peer { raw: Some(raw), ..Peer::default() });
        self.arrivals.push_back(self.next_id);
        self.next_id += 1;
    }

    /// Takes in what has happened, and sends what is waiting.
    pub fn exchange(&mut self) {
        for _ in 0..PUMPS {
            let happened = either!(&self.side, context => context.engine().progress());
            while let Some(event) = either!(&self.side, context => context.next_event()) {
                self.note(event);
            }
            // A message that could not be sent has lost its peer, which is reported by itself.
            while let Some((task, _)) = either!(&mut self.side, context => context.reap()) {
                self.sending[task] = None;
            }
            if let Poll::Ready(Err(_)) = either!(&self.side, context => context.poll_running()) {
                return self.peers.values_mut().for_each(|peer| peer.raw = None);
            }
            self.send_waiting();
            if !happened && self.sending.iter().all(Option::is_none) {
                break;
            }
        }
        self.disconnect_dropped();
    }

    fn note(&mut self, event: Event) {
        let (Event::Up(raw) | Event::Down(raw) | Event::Message(raw, _) | Event::Consumer(raw, ..)) =
            event;
        // A client hears of its one connection only by using it.
        if matches!(event, Event::Up(_))
            || (matches!(self.side, Side::Client(_)) && self.next_id == 0)
        {
            self.add_peer(raw);
        }
        let Some(peer) = self.peers.values_mut().find(|peer| peer.raw == Some(raw)) else { return };
        match event {
            Event::Up(_) => {}
            // Before the engine is polled again, which is when the SDK can reuse the connection.
            Event::Down(_) => {
                peer.raw = None;
                peer.fast_paths.drain(..).filter_map(|it| it.upgrade()).for_each(|it| it.abort());
            }
            // What is left out breaks the protocol, which ends that connection.
            Event::Message(..) if peer.inbox.len() >= MAX_WAITING => {}
            Event::Message(_, message) => peer.inbox.push_back(message),
            Event::Consumer(_, id, true) => drop(peer.consumers.insert(id)),
            Event::Consumer(_, id, false) => drop(peer.consumers.remove(&id)),
        }
    }

    fn send_waiting(&mut self) {
        for (&id, peer) in &mut self.peers {
            // One at a time, so that a peer that takes none cannot use up the tasks.
            if let Some(raw) = peer.raw
                && self.sending.iter().flatten().all(|it| it.0 != id)
                && let Some(task) = self.sending.iter().position(Option::is_none)
                && let Some(message) = peer.outbox.pop_front()
            {
                let (bytes, length) = (message.as_ptr().cast(), message.len() as u32);
                let as_task = sys::doca_comch_task_send_as_task;
                // SAFETY: the connection is up, and the bytes stay in `sending` until it is reaped.
                let queued = unsafe {
                    match &mut self.side {
                        Side::Client(it) => it.queue(
                            task,
                            |it, out| {
                                call!(doca_comch_client_task_send_alloc_init(
                                    it, raw, bytes, length, out
                                ))
                            },
                            as_task,
                        ),
                        Side::Server(it) => it.queue(
                            task,
                            |it, out| {
                                call!(doca_comch_server_task_send_alloc_init(
                                    it, raw, bytes, length, out
                                ))
                            },
                            as_task,
                        ),
                    }
                };
                // A task is not left queued, since its connection could go down meanwhile.
                let sent = queued.and_then(|()| either!(&mut self.side, it => it.flush(true)));
                match (sent, either!(&mut self.side, it => it.withdraw())) {
                    (Ok(()), false) => self.sending[task] = Some((id, message)),
                    (Ok(()), true) => peer.outbox.push_front(message),
                    // Its peer would wait for it in vain.
                    (Err(error), _) => {
                        log::warn!("a control message is lost, which ends its connection: {error}");
                        peer.has_lost_message = true;
                        peer.outbox.clear();
                    }
                }
            }
        }
    }

    fn disconnect_dropped(&mut self) {
        let Self { side: Side::Server(server), sending, peers, .. } = self else { return };
        peers.retain(|id, peer| {
            let Some(raw) = peer.raw.filter(|_| peer.dropped) else { return !peer.dropped };
            let has_messages =
                !peer.outbox.is_empty() || sending.iter().flatten().any(|it| it.0 == *id);
            // SAFETY: the connection is up. It is in use for as long as the peer has a consumer.
            let disconnect = || unsafe { sys::doca_comch_server_disconnect(server.object(), raw) };
            has_messages || matches!(disconnect(), sys::DOCA_ERROR_IN_USE | sys::DOCA_ERROR_AGAIN)
        });
    }
}

fn lock(comch: &Mutex<Comch>) -> MutexGuard<'_, Comch> {
    comch.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A Comch server.
pub struct Server {
    comch: Arc<Mutex<Comch>>,
    device: Arc<Device>,
}

impl Server {
    /// Serves `name` to the host function behind `representor`.
    pub fn start(representor: Representor, name: &str) -> io::Result<Self> {
        let (name, device) = (CString::new(name)?, representor.device.clone());
        // SAFETY: the context holds the representor and its device, is configured while idle, and
        // gets the callbacks of its own side.
        let context = unsafe {
            let (on, to) = (device.handle.as_ptr(), representor.handle.as_ptr());
            let server = create!(
                doca_comch_server_create(on, to, name.as_ptr()),
                doca_comch_server_destroy
            )?;
            let context = Context::new(
                server,
                sys::doca_comch_server_as_ctx,
                &Engine::new()?,
                SENDS,
                representor,
            )?;
            let (it, done) = (context.object(), Some(on_task::<_, Event> as _));
            call!(doca_comch_server_set_max_msg_size(
                it,
                device.info().capabilities().control_bytes as u32
            ))?;
            call!(doca_comch_server_task_send_set_conf(it, done, done, SENDS as u32))?;
            call!(doca_comch_server_event_msg_recv_register(it, Some(on_message::<true>)))?;
            call!(doca_comch_server_event_consumer_register(
                it,
                Some(on_consumer::<true, true>),
                Some(on_consumer::<true, false>)
            ))?;
            call!(doca_comch_server_event_connection_status_changed_register(
                it,
                Some(on_status::<true>),
                Some(on_status::<false>)
            ))?;
            context
        };
        Ok(Self { comch: Comch::start(Side::Server(context))?, device })
    }

    /// Whether it has stopped by itself, and will take no more clients.
    pub fn has_failed(&self) -> bool {
        matches!(either!(&lock(&self.comch).side, it => it.poll_running()), Poll::Ready(Err(_)))
    }

    /// The next client that has connected.
    pub fn accept(&self) -> Option<Arc<Connection>> {
        let mut comch = lock(&self.comch);
        comch.exchange();
        let id = comch.arrivals.pop_front()?;
        Some(Arc::new(Connection { comch: self.comch.clone(), id, device: self.device.clone() }))
    }
}

/// One end of a Comch connection.
pub struct Connection {
    comch: Arc<Mutex<Comch>>,
    id: u64,
    device: Arc<Device>,
}

impl Connection {
    /// Starts a client. It can be used once [`Self::poll_connected`] says so.
    pub fn start(device: &Arc<Device>, name: &str) -> io::Result<Arc<Self>> {
        let name = CString::new(name)?;
        // SAFETY: the context holds its device, is configured while idle, and gets the callbacks
        // of its own side.
        let context = unsafe {
            let client = create!(
                doca_comch_client_create(device.handle.as_ptr(), name.as_ptr()),
                doca_comch_client_destroy
            )?;
            let context = Context::new(
                client,
                sys::doca_comch_client_as_ctx,
                &Engine::new()?,
                SENDS,
                device.clone(),
            )?;
            let (it, done) = (context.object(), Some(on_task::<_, Event> as _));
            call!(doca_comch_client_set_max_msg_size(
                it,
                device.info().capabilities().control_bytes as u32
            ))?;
            call!(doca_comch_client_task_send_set_conf(it, done, done, SENDS as u32))?;
            call!(doca_comch_client_event_msg_recv_register(it, Some(on_message::<false>)))?;
            call!(doca_comch_client_event_consumer_register(
                it,
                Some(on_consumer::<false, true>),
                Some(on_consumer::<false, false>)
            ))?;
            context
        };
        Ok(Arc::new(Self {
            comch: Comch::start(Side::Client(context))?,
            id: 0,
            device: device.clone(),
        }))
    }

    /// Ready once the server has accepted a client.
    pub fn poll_connected(&self) -> Poll<io::Result<()>> {
        let mut comch = lock(&self.comch);
        comch.exchange();
        if let (Side::Client(client), 0) = (&comch.side, comch.next_id) {
            ready!(client.poll_running()?);
            let mut raw = null_mut();
            // SAFETY: the client is running.
            unsafe { call!(doca_comch_client_get_connection(client.object(), &mut raw))? };
            comch.add_peer(raw);
        }
        Poll::Ready(Ok(()))
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// Sends a control message.
    pub fn send(&self, message: &[u8]) -> io::Result<()> {
        let (bytes, most) = (message.len(), self.device.info().capabilities().control_bytes);
        if bytes > most {
            return Err(io::Error::other(format!(
                "has a control message of {bytes} bytes, and its device carries {most}"
            )));
        }
        let mut comch = lock(&self.comch);
        match comch.peers.get_mut(&self.id) {
            Some(Peer { raw: Some(_), has_lost_message: false, outbox, .. })
                if outbox.len() < MAX_WAITING =>
            {
                outbox.push_back(message.into());
            }
            _ => return Err(io::ErrorKind::ConnectionReset.into()),
        }
        comch.exchange();
        Ok(())
    }

    /// The next control message. Those that came before the peer left are still given.
    pub fn receive(&self) -> io::Result<Option<Vec<u8>>> {
        let mut comch = lock(&self.comch);
        comch.exchange();
        match comch
            .peers
            .get_mut(&self.id)
            .map(|peer| (peer.inbox.pop_front(), peer.raw.filter(|_| !peer.has_lost_message)))
        {
            None | Some((None, None)) => Err(io::ErrorKind::ConnectionReset.into()),
            Some((message, _)) => Ok(message),
        }
    }

    /// Has `make` create a producer and a consumer, if the connection is up and has room for them.
    pub(crate) fn add_fast_path(
        &self,
        make: impl FnOnce(Raw) -> io::Result<SharedContexts>,
    ) -> io::Result<Arc<SharedContexts>> {
        let mut comch = lock(&self.comch);
        comch.exchange();
        let Some(Peer { raw: Some(raw), fast_paths, .. }) = comch.peers.get_mut(&self.id) else {
            return Err(io::ErrorKind::ConnectionReset.into());
        };
        fast_paths.retain(|it| it.strong_count() > 0);
        let most = self.device.info().capabilities().fast_paths;
        if fast_paths.len() >= most {
            let why =
                format!("has a Comch device that allows a connection {most} queues; use fewer");
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, why));
        }
        let contexts = Arc::new(make(*raw)?);
        fast_paths.push(Arc::downgrade(&contexts));
        Ok(contexts)
    }

    /// Polls the control engine and then runs `act`, with nobody else inside the SDK on this
    /// connection. It gets the connection, if that is up, and the peer's consumers.
    pub(crate) fn with<T>(&self, act: impl FnOnce(Option<(Raw, &HashSet<u32>)>) -> T) -> T {
        let mut comch = lock(&self.comch);
        comch.exchange();
        act(comch.peers.get(&self.id).and_then(|peer| Some((peer.raw?, &peer.consumers))))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut comch = lock(&self.comch);
        comch.peers.entry(self.id).and_modify(|peer| peer.dropped = true);
        comch.exchange();
    }
}
