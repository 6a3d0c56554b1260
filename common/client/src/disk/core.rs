//! What a disk's queues and its connector share. A queue whose connection is up takes no lock here.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use zcstore_os::{Clock, Waker};
use zcstore_protocol::Capacity;
use zcstore_protocol::control::{Cause, Fault, Role};
use zcstore_protocol::limits::MAX_REGIONS;

use super::lent_file::{Borrowed, LentFile};
use super::options::DiskOptions;
use super::outages::{DiskOutages, OutageLog};
use super::session::{Negotiated, Session};
use super::state::State;
use crate::request::{PoolId, PoolSize};
use crate::sync::lock;
use crate::{Buffer, Error, Geometry};

pub struct Core {
    /// Tells it from the other disks of this process.
    pub id: usize,
    pub options: DiskOptions,
    pub clock: Arc<dyn Clock>,
    pub state: State,
    /// Signals the queues when the phase changes.
    pub queue_waker: Waker,
    /// Signals the connector when it has a command, or a queue has seen the connection end.
    pub connector_waker: Waker,
    table: Mutex<Table>,
}

#[derive(Clone)]
pub enum Phase {
    /// Requests are held. The error is what was last in the way, if anything was.
    Connecting(Option<Error>),
    /// Requests go to this connection, or are held if it has just ended.
    Connected(Arc<Session>),
    /// Requests are held, and the connection is only for news of the volume.
    StandingBy(Negotiated, Capacity),
    /// Requests fail, and the connector goes on trying.
    Unavailable(Error),
    /// Requests fail for good.
    Ended(Error),
}

struct Table {
    phase: Phase,
    /// `None` until the first connection.
    geometry: Option<Geometry>,
    /// What every connection is lent. Only the connector changes it.
    pools: BTreeMap<PoolId, PoolSize>,
    /// What the connector lends to every connection.
    files: Vec<Weak<Borrowed>>,
    outages: OutageLog,
}

impl Core {
    pub fn new(options: &DiskOptions, clock: Arc<dyn Clock>, state: State) -> Result<Self, Error> {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
        options.check()?;
        let table = Table {
            phase: Phase::Connecting(None),
            geometry: None,
            pools: BTreeMap::new(),
            files: Vec::new(),
            outages: OutageLog::default(),
        };
        Ok(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            options: options.clone(),
            clock,
            state,
            queue_waker: Waker::new().map_err(Error::resources)?,
            connector_waker: Waker::new().map_err(Error::resources)?,
            table: Mutex::new(table),
        })
    }

    pub fn phase(&self) -> Phase {
        let phase = lock(&self.table).phase.clone();
        if let Phase::Connected(session) = &phase
            && let Err(error) = session.health.status()
        {
            return if self.options.reconnects() {
                Phase::Connecting(Some(error))
            } else {
                Phase::Ended(error)
            };
        }
        phase
    }

    pub fn outages(&self) -> DiskOutages {
        lock(&self.table).outages.until(self.clock.now())
    }

    /// The error of requests that have been held for too long.
    pub fn unavailable(&self, obstacle: &Error) -> Error {
        let (waited, obstacle) = (self.options.reconnect_timeout, Box::new(obstacle.clone()));
        Error::Unavailable { waited, obstacle }
    }

    pub fn closed(&self) -> Error {
        let what =
            if self.options.reconnects() { "closed the disk" } else { "closed the connection" };
        Error::ended(&Fault::new(Role::Initiator, Cause::Closed, what))
    }

    pub fn set_phase(&self, phase: Phase) {
        let mut table = lock(&self.table);
        self.update_geometry(&mut table);
        let before = std::mem::replace(&mut table.phase, phase);
        match (&before, &table.phase) {
            (_, Phase::Connected(_) | Phase::StandingBy(..)) => {
                table.outages.note_connection(self.clock.now())
            }
            // It changes its connection for a hand-over.
            (_, Phase::Connecting(None)) => {}
            (Phase::Connected(_) | Phase::StandingBy(..), _) => {
                table.outages.note_loss(self.clock.now())
            }
            _ => {}
        }
        self.update_geometry(&mut table);
        drop(table);
        self.queue_waker.wake();
    }

    /// The volume as it is now, or as it was when the connection was lost.
    pub fn geometry(&self) -> Option<Geometry> {
        let mut table = lock(&self.table);
        self.update_geometry(&mut table);
        table.geometry
    }

    fn update_geometry(&self, table: &mut Table) {
        if let Phase::Connected(session) = &table.phase {
            let geometry = session.geometry();
            self.state.note_capacity(geometry.capacity);
            table.geometry = Some(geometry);
        } else if let Phase::StandingBy(negotiated, capacity) = &table.phase {
            table.geometry = Some(negotiated.geometry_at(capacity));
        }
    }

    pub fn pools(&self) -> BTreeMap<PoolId, PoolSize> {
        lock(&self.table).pools.clone()
    }

    pub fn files(&self) -> Vec<Arc<Borrowed>> {
        let files = &mut lock(&self.table).files;
        files.retain(|file| file.strong_count() > 0);
        files.iter().filter_map(Weak::upgrade).collect()
    }

    pub fn add_file(&self, fd: BorrowedFd<'_>, offset: u64, bytes: u64) -> Result<LentFile, Error> {
        let file = LentFile::new(fd, offset, bytes, self.id, self.connector_waker.clone())?;
        if self.files().len() + self.pools().len() >= MAX_REGIONS - 1 {
            return Err(Error::Invalid(format!(
                "a disk has at most {} lent files and sets of buffers",
                MAX_REGIONS - 1
            )));
        }
        lock(&self.table).files.push(Arc::downgrade(&file.0));
        Ok(file)
    }

    pub fn owns(&self, buffer: &Buffer) -> bool {
        lock(&self.table).pools.contains_key(&buffer.place.pool)
    }

    pub fn add_pool(&self, pool: PoolId, size: PoolSize) {
        lock(&self.table).pools.insert(pool, size);
    }

    /// Removes a pool if the caller, who holds `held` of its buffers, has them all.
    pub fn remove_pool(&self, pool: PoolId, held: usize) -> Result<(), Error> {
        if self.pools().get(&pool).is_none_or(|size| size.count != held) {
            return Err(Error::invalid("give all the buffers of one call of lend, and no others"));
        }
        self.forget_pool(pool);
        Ok(())
    }

    pub fn forget_pool(&self, pool: PoolId) {
        lock(&self.table).pools.remove(&pool);
    }

    /// A peer has found that some memory has vanished. Asking it again would only end the next
    /// connection too.
    pub fn note_memory_fault(&self) {
        let files = self.files();
        // A huge page that could not be allocated leaves no trace of where it was.
        let is_known = files.iter().any(|lent| lent.file.is_truncated());
        for lent in files.iter().filter(|lent| !is_known || lent.file.is_truncated()) {
            lent.failure.get_or_init(|| Error::MemoryFault);
        }
    }
}
