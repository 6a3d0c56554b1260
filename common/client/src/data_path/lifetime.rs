//! Opening and closing a data path.

use std::future::poll_fn;
use std::task::Poll;

use zcstore_protocol::control::channel::Answer;
use zcstore_protocol::limits::{MAX_REGION_BYTES, MAX_REGIONS};
use zcstore_protocol::{Bounds, Depth, SlotTable, Tag};
use zcstore_transport::{Endpoint, Probe, Upstream};

use super::DataPath;
use crate::control::Control;
use crate::polling::{Stopwatch, block_on};
use crate::{Connection, Error};

/// Ends the connection if a queue is given up half open, since the relay would wait for it.
struct HalfOpen<'a>(Option<&'a Control>);

impl Drop for HalfOpen<'_> {
    fn drop(&mut self) {
        if let Some(control) = self.0 {
            control.give_up("dropped a queue that was being opened");
        }
    }
}

impl<T> DataPath<T> {
    /// Ready once a probe has been through both hops.
    pub async fn open(connection: &Connection, depth: Depth) -> Result<Self, Error> {
        let Connection { control, negotiated, capacity, options, .. } = connection;
        let (id, build) = control.when_free(|channel| channel.plan_queue(depth)).await?;
        // A buffer is itself the proof that its region is lent, and that it lies inside.
        let region_bytes = std::iter::repeat_n(MAX_REGION_BYTES, MAX_REGIONS).collect();
        let mut half_open = HalfOpen(Some(control));
        let mut end = build().or_else(|error| control.with_channel(|_| Err(error.into())))?;

        let address = control.drive(|| end.poll_address()).await?;
        let slot = control.with_channel(|channel| channel.open_queue(id, depth, address))?;
        let peer = match control.answer(slot).await {
            Ok(Answer::QueueOpened { address }) => address,
            Ok(_) => unreachable!("the channel has checked that the answer fits the call"),
            Err(error) => {
                half_open.0 = None;
                close_end(control, &mut *end).await;
                return Err(error);
            }
        };
        control.drive(|| Poll::Ready(end.connect(&peer))).await?;
        control.drive(|| end.poll_open()).await?;
        let mut probe = Probe::default();
        control.drive(|| probe.poll(&mut *end)).await?;
        half_open.0 = None;

        let now = control.clock.now();
        let tag = |slot| Tag { slot: slot as u16, generation: 0 };
        Ok(Self {
            relay: Upstream::new(end, depth, options.io_timeout, now),
            slots: SlotTable::new(depth),
            free_tags: (0..depth.get()).rev().map(tag).collect(),
            bounds: Bounds {
                geometry: negotiated.geometry,
                capacity: capacity.clone(),
                region_bytes,
            },
            next_check: now,
            id: Some(id),
            is_stopped: false,
            control: control.clone(),
        })
    }

    /// Ready once this end touches no memory any more. Dropping it then does not wait.
    pub async fn stop(&mut self) {
        self.fail_if_busy();
        if !self.is_stopped {
            close_end(&self.control, self.relay.end_mut()).await;
            self.is_stopped = true;
        }
    }

    /// Ready once target and relay have closed their ends too.
    pub async fn close(mut self) -> Result<(), Error> {
        self.stop().await;
        self.control.status()?;
        let Some(id) = self.id.take() else { return Ok(()) };
        self.control.call(|channel| channel.close_queue(id)).await.map(drop)
    }

    /// Requests that nobody waits for must not land at some unknown later time.
    fn fail_if_busy(&self) {
        if self.in_flight() > 0 {
            self.control.give_up("dropped a queue with requests in flight");
        }
    }
}

async fn close_end(control: &Control, end: &mut dyn Endpoint) {
    let mut stopwatch = Stopwatch::default();
    poll_fn(|_| {
        if end.poll_close().is_ready() || stopwatch.waited(control.clock.now()) >= control.timeout {
            return Poll::Ready(());
        }
        control.check();
        Poll::Pending
    })
    .await;
}

impl<T> Drop for DataPath<T> {
    fn drop(&mut self) {
        if self.control.may_wait {
            block_on(&*self.control.clock.clone(), self.stop());
        } else {
            self.fail_if_busy();
            let _ = self.relay.end_mut().poll_close();
        }
        if let Some(id) = self.id.filter(|_| self.control.fault().is_none()) {
            // If this fails, the connection has ended, and the queue with it.
            let _ = self.control.with_channel(|channel| channel.close_queue_later(id));
        }
    }
}
