//! An image's open handles, which all its queues share.
//!
//! Every read goes through a handle that never takes the lock. The holder of the lock answers some
//! reads from its object map without asking an OSD, so after a take-over that it has not noticed yet,
//! it would return zeros for blocks that its successor has written.

use std::io;
use std::sync::atomic::{
    AtomicBool, AtomicU64,
    Ordering::{AcqRel, Acquire, Relaxed, Release},
};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use zcstore_os::{Waker, spawn_thread};
use zcstore_protocol::Operation;
use zcstore_rbd::{AsyncImage, Client, Error, Image};

use super::queue::Origin;
use super::status::{Status, drop_elsewhere, problem_of};
use crate::Problem;

/// How long requests may make no progress before the monitors are asked whether they are there.
const STALL: Duration = Duration::from_secs(1);

pub struct Handles {
    /// Until it is dropped.
    images: Option<Images>,
    /// Signals when a request of either handle has completed.
    pub event: Waker,
    pub started: AtomicU64,
    pub completed: AtomicU64,
    /// Whether the writer has taken the lock, and has not released it.
    pub took_lock: AtomicBool,
    is_lost: AtomicBool,
    status: Weak<Status>,
}

struct Images {
    client: Arc<Client>,
    reader: AsyncImage<Origin>,
    /// Opened for the first writer.
    writer: OnceLock<AsyncImage<Origin>>,
}

impl Handles {
    pub fn open(
        client: &Arc<Client>,
        status: &Arc<Status>,
        on_update: impl Fn() + Send + Sync + 'static,
    ) -> Result<Arc<Self>, Error> {
        let short = |error| Error::Failed("be used by this target".into(), error);
        let (reader, event) =
            (Image::open(client)?.watch(on_update)?, Waker::new().map_err(short)?);
        reader.check_settings()?;
        let images = Images {
            client: client.clone(),
            reader: AsyncImage::new(reader, event.clone())?,
            writer: OnceLock::new(),
        };
        let (started, completed, took_lock, is_lost) = Default::default();
        let handles = Arc::new(Self {
            images: Some(images),
            event,
            started,
            completed,
            took_lock,
            is_lost,
            status: Arc::downgrade(status),
        });
        let watched = Arc::downgrade(&handles);
        spawn_thread("rbd-watchdog", move || watch_progress(&watched)).map_err(short)?;
        Ok(handles)
    }

    fn images(&self) -> &Images {
        self.images.as_ref().expect("they are taken only at the end")
    }

    pub fn reader(&self) -> &AsyncImage<Origin> {
        &self.images().reader
    }

    pub fn writer(&self) -> Option<&AsyncImage<Origin>> {
        self.images().writer.get()
    }

    pub fn open_writer(&self) -> Result<&Image, Error> {
        let Images { client, reader, writer } = self.images();
        if let Some(writer) = writer.get() {
            return Ok(writer.image());
        }
        let image = Image::open(client)?.checked_against(&reader.image().identity()?)?;
        let image = AsyncImage::new(image, self.event.clone())?;
        image.image().check_settings()?;
        Ok(writer.get_or_init(|| image).image())
    }

    /// Closes them on this thread, unless another still has them.
    pub fn close(self: Arc<Self>) {
        drop(Arc::into_inner(self).and_then(|mut it| it.images.take()));
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Acquire)
    }

    pub fn mark_lost(&self) {
        self.is_lost.store(true, Release);
    }

    /// These handles can do nothing more.
    pub fn lose(&self, problem: Problem) {
        if !self.is_lost.swap(true, AcqRel)
            && let Some(status) = self.status.upgrade()
        {
            status.lose(problem);
        }
    }

    /// A request has failed.
    pub fn note_error(&self, operation: Operation, error: &io::Error) {
        if Error::is_loss(error) {
            self.lose(problem_of(&Error::Blocklisted));
        } else if let Some(status) = self.status.upgrade() {
            status.errors.note(&status.name, operation, error);
        }
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        self.images.take().into_iter().for_each(drop_elsewhere);
    }
}

/// Gives the volume up if this target is cut off from its cluster, so that clients try another. A
/// cluster that is only slow would be as slow there, so its monitors have to be silent too.
fn watch_progress(handles: &Weak<Handles>) {
    let mut before = (0, 0);
    loop {
        std::thread::sleep(STALL);
        let Some(handles) = handles.upgrade().filter(|it| !it.is_lost()) else { return };
        let now = (handles.started.load(Relaxed), handles.completed.load(Relaxed));
        let (started, completed) = std::mem::replace(&mut before, now);
        let is_stalled = || started > completed && handles.completed.load(Relaxed) == completed;
        if is_stalled()
            && let Err(error) = handles.images().client.ping()
            && is_stalled()
        {
            handles.lose(problem_of(&error));
        }
    }
}
