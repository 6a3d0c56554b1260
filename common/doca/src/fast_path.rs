//! The Comch fast path: a producer and a consumer, on a worker's own engine.

use std::io;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Instant;

use zcstore_doca_sys as sys;

use crate::context::{Context, Engine, STOP_TIME, on_task};
use crate::memory::{LOCAL, PCI};
use crate::{Connection, MessageBuffers, MessageQueue, Slots};

/// One end of a channel's queue. Its address is its consumer's id.
pub struct FastPath {
    /// Both are dropped under the connection's lock.
    producer: ManuallyDrop<Context<sys::doca_comch_producer>>,
    consumer: ManuallyDrop<Context<sys::doca_comch_consumer>>,
    slots: MessageBuffers,
    peer: Option<u32>,
    connection: Arc<Connection>,
}

fn gone() -> io::Error {
    io::ErrorKind::ConnectionReset.into()
}

impl FastPath {
    /// Creates and starts both.
    pub fn new(connection: Arc<Connection>, shape: Slots) -> io::Result<Self> {
        let (engine, slots) =
            (Engine::new()?, MessageBuffers::new(connection.device(), shape, LOCAL | PCI)?);
        let needs = || (slots.buffers.clone(), connection.clone());
        let (producer, consumer) = connection.with(|up| {
            let (raw, _) = up.ok_or_else(gone)?;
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
                io::Result::Ok((ManuallyDrop::new(producer), ManuallyDrop::new(consumer)))
            }
        })?;
        Ok(Self { producer, consumer, slots, peer: None, connection })
    }

    /// A consumer starts only while its own engine and both control engines are polled. Once it
    /// runs, returns whether the peer's has been announced.
    fn poll_started(&mut self) -> Poll<io::Result<bool>> {
        self.connection.with(|up| {
            let (_, announced) = up.ok_or_else(gone)?;
            self.consumer.engine().progress();
            ready!(self.consumer.poll_running()?);
            ready!(self.producer.poll_running()?);
            Poll::Ready(Ok(self.peer.is_some_and(|peer| announced.contains(&peer))))
        })
    }
}

impl MessageQueue for FastPath {
    fn poll_address(&mut self) -> Poll<io::Result<Vec<u8>>> {
        ready!(self.poll_started()?);
        let mut id = 0u32;
        // SAFETY: the consumer is running.
        unsafe { call!(doca_comch_consumer_get_id(self.consumer.object(), &mut id))? };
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
        let buffer = self.slots.buffers.destination(slot, 0, self.slots.shape.bytes)?;
        // SAFETY: the consumer holds the buffer.
        unsafe {
            let make =
                |it, out| call!(doca_comch_consumer_task_post_recv_alloc_init(it, buffer, out));
            self.consumer.queue(slot, make, sys::doca_comch_consumer_task_post_recv_as_task)
        }
    }

    fn send(&mut self, slot: usize, bytes: usize) -> io::Result<()> {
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
            self.producer.queue(slot, make, sys::doca_comch_producer_task_send_as_task)
        }
    }

    /// Each send rings the device, since the next may be told "again" and leave it waiting.
    fn flush(&mut self) -> io::Result<()> {
        self.consumer.flush(false)?;
        self.producer.flush(true)
    }

    fn progress(&mut self) {
        self.consumer.engine().progress();
    }

    fn reap(&mut self) -> io::Result<Option<usize>> {
        match self.consumer.reap().or_else(|| self.producer.reap()) {
            // Over PCI, a task fails because the other end has gone.
            Some((_, Err(_))) => Err(gone()),
            finished => Ok(finished.map(|(slot, _)| slot)),
        }
    }

    fn poll_close(&mut self) -> Poll<()> {
        self.connection.with(|_| {
            let (producer, consumer) = (self.producer.poll_stop(), self.consumer.poll_stop());
            if producer.is_ready() { consumer } else { Poll::Pending }
        })
    }
}

impl Drop for FastPath {
    fn drop(&mut self) {
        let start = Instant::now();
        while self.poll_close().is_pending() && start.elapsed() < STOP_TIME {
            std::thread::yield_now();
        }
        // SAFETY: neither is used again. Our own `Arc` keeps the connection alive past its lock.
        self.connection.with(|_| unsafe {
            ManuallyDrop::drop(&mut self.producer);
            ManuallyDrop::drop(&mut self.consumer);
        });
    }
}
