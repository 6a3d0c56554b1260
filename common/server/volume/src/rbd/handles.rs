//! An image's open handles, which all its queues share.
//!
//! Every read goes through a handle that never takes the lock. The holder of the lock answers some
//! reads from its object map without asking an OSD, so after a take-over that it has not noticed yet,
//! it would return zeros for blocks that its successor has written.

use std::io;
use std::mem::ManuallyDrop;
use std::sync::atomic::{
    AtomicBool, AtomicU64,
    Ordering::{AcqRel, Acquire, Relaxed, Release},
};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use zcstore_os::{Waker, spawn_thread};
use zcstore_protocol::{Operation, Status, Ticket};
use zcstore_rbd::{AsyncImage, Client, Error, Image};

use super::guard::Guard;
use super::users::Presence;
use crate::error_log::ErrorLog;

/// How long requests may make no progress before the monitors are asked whether they are there.
const STALL: Duration = Duration::from_secs(1);

/// Where one queue's finished requests go. It has room for all of them.
pub struct Inbox(pub SyncSender<(Ticket, Status)>, pub Waker);

/// Which request librbd has completed, and for which queue.
pub struct ReturnAddress(pub Ticket, pub Operation, pub Arc<Inbox>);

impl Inbox {
    /// A queue that has gone needs no answer.
    pub fn put(&self, ticket: Ticket, status: Status) {
        let _ = self.0.try_send((ticket, status));
    }
}

/// What the handles tell their volume, on any thread.
pub enum Notice {
    /// That includes its lock.
    HeaderChanged,
    /// They can do nothing more.
    Lost(Error),
    /// They were lost while these addresses were on the list, and their last request has ended.
    Closed(Vec<String>),
}

pub struct Handles {
    /// Until it is dropped.
    images: Option<Images>,
    /// Those of their login.
    pub addresses: Vec<String>,
    /// Signals when a request of either handle has completed.
    pub event: Waker,
    pub started: AtomicU64,
    pub completed: AtomicU64,
    /// Whether their login may be on the list of holders.
    pub is_listed: AtomicBool,
    /// Whether the writer has taken the lock, and has not released it.
    pub took_lock: AtomicBool,
    is_lost: AtomicBool,
    /// Takes the reads that have succeeded, and answers them once they have been confirmed.
    pub unconfirmed: Sender<ReturnAddress>,
    name: String,
    errors: ErrorLog,
    notify: Arc<dyn Fn(Notice) + Send + Sync>,
}

struct Images {
    reader: AsyncImage<ReturnAddress>,
    /// Opened for the first writer.
    writer: OnceLock<AsyncImage<ReturnAddress>>,
    guard: Guard,
    _presence: Option<Presence>,
}

impl Handles {
    pub fn open(
        client: &Arc<Client>,
        user: Option<&str>,
        notify: impl Fn(Notice) + Clone + Send + Sync + 'static,
    ) -> Result<Arc<Self>, Error> {
        let short = |error| Error::Failed("be used by this target".into(), error);
        let (on_update, event) = (notify.clone(), Waker::new().map_err(short)?);
        let on_update = move || on_update(Notice::HeaderChanged);
        let reader = Image::open_for_reading(client)?.watch(on_update.clone())?;
        let (guard, (unconfirmed, reads)) = (Guard::new(&reader, on_update)?, mpsc::channel());
        let _presence = user.map(|user| Presence::announce(client, user)).transpose()?.flatten();
        let reader = AsyncImage::new(reader, event.clone())?;
        let (started, completed, is_listed, took_lock, is_lost, errors) = Default::default();
        let handles = Arc::new(Self {
            addresses: client.addresses()?,
            images: Some(Images { reader, writer: OnceLock::new(), guard, _presence }),
            event,
            started,
            completed,
            is_listed,
            took_lock,
            is_lost,
            unconfirmed,
            name: client.name().to_string(),
            errors,
            notify: Arc::new(notify),
        });
        let watched = Arc::downgrade(&handles);
        spawn_thread("rbd-watchdog", move || watch_progress(&watched)).map_err(short)?;
        let confirmed = Arc::downgrade(&handles);
        spawn_thread("rbd-confirm", move || confirm_reads(&confirmed, &reads)).map_err(short)?;
        Ok(handles)
    }

    fn images(&self) -> &Images {
        self.images.as_ref().expect("they are taken only at the end")
    }

    /// For everything but requests and the lock itself.
    pub fn image(&self) -> &Image {
        self.reader().image()
    }

    pub fn reader(&self) -> &AsyncImage<ReturnAddress> {
        &self.images().reader
    }

    pub fn writer(&self) -> Option<&AsyncImage<ReturnAddress>> {
        self.images().writer.get()
    }

    pub fn guard(&self) -> &Guard {
        &self.images().guard
    }

    /// Whether the reads that have ended by now were right. If not, the handles are lost. This waits.
    pub fn confirm(&self) -> bool {
        self.guard().confirm(self.image()).map_err(|error| self.lose(error)).is_ok()
    }

    pub fn open_writer(&self) -> Result<&Image, Error> {
        let Images { reader, writer, .. } = self.images();
        if let Some(writer) = writer.get() {
            return Ok(writer.image());
        }
        let image =
            Image::open(reader.image().client())?.checked_against(&reader.image().identity()?)?;
        let image = AsyncImage::new(image, self.event.clone())?;
        image.image().check_settings()?;
        Ok(writer.get_or_init(|| image).image())
    }

    /// Closes them on this thread, unless another still has them.
    pub fn close(self: Arc<Self>) {
        drop(Arc::into_inner(self).as_mut().and_then(|handles| handles.images.take()));
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Acquire)
    }

    pub fn mark_lost(&self) {
        self.is_lost.store(true, Release);
    }

    pub fn lose(&self, error: Error) {
        if !self.is_lost.swap(true, AcqRel) {
            (self.notify)(Notice::Lost(error));
        }
    }

    /// A request has failed.
    pub fn note_error(&self, operation: Operation, error: &io::Error) {
        match Error::loss(error) {
            Some(loss) => self.lose(loss),
            None if self.is_lost() => {}
            None => self.errors.note(&self.name, operation, error),
        }
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        let Some(images) = self.images.take() else { return };
        let is_left_listed = self.is_lost() && self.is_listed.load(Relaxed);
        let (addresses, notify) = (std::mem::take(&mut self.addresses), self.notify.clone());
        close_elsewhere(move || {
            drop(images);
            if is_left_listed {
                notify(Notice::Closed(addresses));
            }
        });
    }
}

/// Closing waits for a cluster that may never answer, and the caller may be one that must not wait.
/// So if no thread can be had, whatever `close` holds is leaked.
pub fn close_elsewhere(close: impl FnOnce() + Send + 'static) {
    let close = ManuallyDrop::new(close);
    let _ = spawn_thread("rbd-close", move || ManuallyDrop::into_inner(close)());
}

/// One confirmation serves all the reads that were waiting when it began.
fn confirm_reads(handles: &Weak<Handles>, unconfirmed: &Receiver<ReturnAddress>) {
    let mut reads = Vec::new();
    while let Ok(first) = unconfirmed.recv() {
        reads.extend(std::iter::once(first).chain(unconfirmed.try_iter()));
        let Some(handles) = handles.upgrade() else { return };
        let status = if handles.confirm() { Status::OK } else { Status::IO_ERROR };
        handles.completed.fetch_add(reads.len() as u64, Relaxed);
        drop(handles);
        for ReturnAddress(ticket, _, inbox) in reads.drain(..) {
            inbox.put(ticket, status);
            inbox.1.wake();
        }
    }
}

/// Gives the volume up if this target is cut off from its cluster, so that clients try another. A
/// cluster that is only slow would be as slow there, so its monitors have to be silent too.
fn watch_progress(handles: &Weak<Handles>) {
    let mut before = (0, 0);
    loop {
        std::thread::sleep(STALL);
        let Some(handles) = handles.upgrade().filter(|handles| !handles.is_lost()) else { return };
        let now = (handles.started.load(Relaxed), handles.completed.load(Relaxed));
        let (started, completed) = std::mem::replace(&mut before, now);
        let is_stalled = || started > completed && handles.completed.load(Relaxed) == completed;
        if is_stalled()
            && let Err(error) = handles.image().client().ping()
            && is_stalled()
        {
            handles.lose(error);
        }
    }
}
