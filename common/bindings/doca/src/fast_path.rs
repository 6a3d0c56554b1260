//! The Comch fast path: a producer and a consumer, on a worker's own engine.

use std::io;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use zcstore_doca_sys as sys;

use crate::context::{Context, Engine, STOP_TIME, on_task};
use crate::memory::{LOCAL, PCI};
use crate::{Connection, MessageBuffers, MessageQueue, Slots};

/// How long the control path waits for the contexts of a connection that has gone down.
const ABORT_TIME: Duration = Duration::from_millis(100);

/// One end of a channel's queue. Its address is its consumer's id.
pub struct FastPath {
    contexts: Arc<SharedContexts>,
    slots: MessageBuffers,
    peer: Option<u32>,
    connection: Arc<Connection>,
}

struct Contexts {
    producer: Context<sys::doca_comch_producer>,
    consumer: Context<sys::doca_comch_consumer>,
}

// SAFETY: they are used only under their lock. Their engine is theirs alone, and the count of the buffers
// that they share with their `FastPath` changes only under the connection's lock, or after they are gone.
unsafe impl Send for Contexts {}

impl Contexts {
    fn poll_stop(&mut self) -> Poll<()> {
        let (producer, consumer) = (self.producer.poll_stop(), self.consumer.poll_stop());
        if producer.is_ready() { consumer } else { Poll::Pending }
    }
}

/// The SDK may give a connection that has gone down to its next client, so whoever learns of that destroys
/// its contexts at once. Until then, only their worker takes this lock.
pub struct SharedContexts(Mutex<Option<Contexts>>);

impl SharedContexts {
    fn lock(&self) -> MutexGuard<'_, Option<Contexts>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Call under the connection's lock. Contexts that do not stop soon are left to their worker.
    pub fn abort(&self) {
        let (mut contexts, start) = (self.lock(), Instant::now());
        while contexts.as_mut().is_some_and(|it| it.poll_stop().is_pending()) {
            if start.elapsed() > ABORT_TIME {
                return log::warn!("a queue is slow to stop after its Comch connection went down");
            }
            std::thread::yield_now();
        }
        *contexts = None;
    }
}

fn gone() -> io::Error {
    io::ErrorKind::ConnectionReset.into()
}

impl FastPath {
    /// Creates and starts both.
    pub fn new(connection: Arc<Connection>, shape: Slots) -> io::Result<Self> {
        let slots = MessageBuffers::new(connection.device(), shape, LOCAL | PCI)?;
        let needs = || (slots.buffers.clone(), connection.clone());
        let contexts = connection.add_fast_path(|raw| {
            let engine = Engine::new()?;
            // SAFETY: the connection is up. Both contexts hold it and the buffers, and are
            // configured while idle.
            unsafe {
                let object = create!(doca_comch_producer_create(raw), doca_comch_producer_destroy)?;
                let mut producer = Context::new(
                    object,
                    sys::doca_comch_producer_as_ctx,
                    &engine,
                    shape.count(),
                    needs(),
                )?;
                let done = Some(on_task::<_, ()> as _);
                call!(doca_comch_producer_task_send_set_conf(
                    producer.object(),
                    done,
                    done,
                    shape.sends as u32
                ))?;
                producer.start()?;

                let map = slots.buffers.map.lock().as_ptr();
                let object =
                    create!(doca_comch_consumer_create(raw, map), doca_comch_consumer_destroy)?;
                let mut consumer = Context::new(
                    object,
                    sys::doca_comch_consumer_as_ctx,
                    &engine,
                    shape.count(),
                    needs(),
                )?;
                let done = Some(on_task::<_, ()> as _);
                call!(doca_comch_consumer_task_post_recv_set_conf(
                    consumer.object(),
                    done,
                    done,
                    shape.receives as u32
                ))?;
                consumer.start()?;
                Ok(SharedContexts(Mutex::new(Some(Contexts { producer, consumer }))))
            }
        })?;
        Ok(Self { contexts, slots, peer: None, connection })
    }

    fn with<T>(&self, act: impl FnOnce(&mut Contexts) -> io::Result<T>) -> io::Result<T> {
        act(self.contexts.lock().as_mut().ok_or_else(gone)?)
    }

    /// A consumer starts only while its own engine and both control engines are polled. Once it
    /// runs, returns whether the peer's has been announced.
    fn poll_started(&mut self) -> Poll<io::Result<bool>> {
        self.connection.with(|up| {
            let (_, announced) = up.ok_or_else(gone)?;
            let mut contexts = self.contexts.lock();
            let Contexts { producer, consumer } = contexts.as_mut().ok_or_else(gone)?;
            consumer.engine().progress();
            ready!(consumer.poll_running()?);
            ready!(producer.poll_running()?);
            Poll::Ready(Ok(self.peer.is_some_and(|peer| announced.contains(&peer))))
        })
    }
}

impl MessageQueue for FastPath {
    fn poll_address(&mut self) -> Poll<io::Result<Vec<u8>>> {
        ready!(self.poll_started()?);
        let mut id = 0u32;
        // SAFETY: the consumer is running.
        self.with(|it| unsafe {
            call!(doca_comch_consumer_get_id(it.consumer.object(), &mut id))
        })?;
        Poll::Ready(Ok(id.to_le_bytes().into()))
    }

    fn connect(&mut self, peer: &[u8]) -> io::Result<()> {
        let malformed =
            |_| io::Error::new(io::ErrorKind::InvalidData, "sent a malformed consumer id");
        self.peer = Some(u32::from_le_bytes(peer.try_into().map_err(malformed)?));
        Ok(())
    }

    /// Only a consumer that this connection's peer has announced is ever sent to.
    fn poll_open(&mut self) -> Poll<io::Result<()>> {
        if ready!(self.poll_started()?) { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn slots(&self) -> &MessageBuffers {
        &self.slots
    }

    fn receive(&mut self, slot: usize) -> io::Result<()> {
        self.with(|Contexts { consumer, .. }| {
            let buffer = self.slots.buffers.destination(slot, 0, self.slots.shape.bytes)?;
            // SAFETY: the consumer holds the buffer.
            unsafe {
                let make =
                    |it, out| call!(doca_comch_consumer_task_post_recv_alloc_init(it, buffer, out));
                consumer.queue(slot, make, sys::doca_comch_consumer_task_post_recv_as_task)
            }
        })
    }

    fn send(&mut self, slot: usize, bytes: usize) -> io::Result<()> {
        self.with(|Contexts { producer, .. }| {
            let (buffer, peer) =
                (self.slots.buffers.source(slot, 0, bytes)?, self.peer.ok_or_else(gone)?);
            // SAFETY: the producer holds the buffer.
            unsafe {
                let make = |it, out| {
                    call!(doca_comch_producer_task_send_alloc_init(
                        it,
                        buffer,
                        null_mut(),
                        0,
                        peer,
                        out
                    ))
                };
                producer.queue(slot, make, sys::doca_comch_producer_task_send_as_task)
            }
        })
    }

    /// Each send rings the device, since the next may be told "again" and leave it waiting.
    fn flush(&mut self) -> io::Result<()> {
        self.with(|it| it.consumer.flush(false).and_then(|()| it.producer.flush(true)))
    }

    fn progress(&mut self) -> bool {
        self.contexts.lock().as_ref().is_some_and(|it| it.consumer.engine().progress())
    }

    fn reap(&mut self) -> io::Result<Option<usize>> {
        self.with(|it| match it.consumer.reap().or_else(|| it.producer.reap()) {
            // Over PCI, a task fails because the other end has gone.
            Some((_, Err(_))) => Err(gone()),
            finished => Ok(finished.map(|(slot, _)| slot)),
        })
    }

    fn poll_close(&mut self) -> Poll<()> {
        self.connection
            .with(|_| self.contexts.lock().as_mut().map_or(Poll::Ready(()), Contexts::poll_stop))
    }
}

impl Drop for FastPath {
    fn drop(&mut self) {
        let start = Instant::now();
        while self.poll_close().is_pending() && start.elapsed() < STOP_TIME {
            std::thread::yield_now();
        }
        // Our own `Arc` keeps the connection alive past its lock.
        self.connection.with(|_| *self.contexts.lock() = None);
    }
}
