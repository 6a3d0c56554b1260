//! The part of a volume that outlives a target: its data, its records and its cache.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use zcstore_protocol::control::{Cause, VolumeId};
use zcstore_volume::{Problem, Records, StorageStep, StoredClaim};

use crate::census::{self, events};
use crate::cluster::Cluster;
use crate::faults::{self, Fault, Process};
use crate::timeline::{Time, at, ms, note, one_in, up_to};

events! {
    enum StoreEvent {
        StoreFailedWithoutEffect,
        StoreFailedWithEffect,
    }
}

/// A volume's data. A scenario's model keeps it, and so sees every block that lands.
pub trait Contents: Send + Sync {
    fn blocks(&self) -> usize;

    fn read(&self, block: usize) -> Vec<u8>;

    /// The volume was given the job at `submitted`.
    fn write(&self, block: usize, bytes: &[u8], submitted: Time);

    /// All that had landed by `began` is durable.
    fn sync(&self, _began: Time) {}

    /// All that is not durable is gone.
    fn lose_cache(&self) {}
}

/// Clones are handles on the same storage.
#[derive(Clone)]
pub struct Storage {
    pub index: usize,
    pub contents: Arc<dyn Contents>,
    records: Arc<Mutex<Records>>,
    lost_caches: Arc<AtomicU8>,
    /// If it is a multi-target volume, and not a file.
    pub cluster: Option<Arc<Mutex<Cluster>>>,
}

impl Storage {
    /// Schedules what the script does to it.
    pub fn new(index: usize, contents: impl Contents + 'static, is_multi_target: bool) -> Self {
        let (contents, records, lost_caches) = (Arc::new(contents), Arc::default(), Arc::default());
        let cluster = is_multi_target.then(|| Cluster::start(index));
        let storage = Self { index, contents, records, lost_caches, cluster };
        for incident in faults::script() {
            if let Fault::PowerCut(Process::Target(_)) | Fault::FailSync = incident.fault {
                let storage = storage.clone();
                at(incident.from, move || {
                    note(format_args!("volume {index} loses its cache"));
                    storage.lost_caches.fetch_add(1, Relaxed);
                    storage.contents.lose_cache();
                });
            }
        }
        storage
    }

    pub fn id(&self) -> VolumeId {
        VolumeId([self.index as u8; 16])
    }

    /// The name of its cache. It changes when that is lost.
    pub fn cache(&self) -> [u8; 16] {
        [self.lost_caches.load(Relaxed); 16]
    }

    pub fn records(&self) -> Records {
        self.records.lock().unwrap().clone()
    }

    /// When something that starts now finishes.
    pub fn draw_finish(&self) -> Time {
        let delay = up_to(if one_in(20) { ms(150) } else { ms(5) });
        faults::release(Fault::Stall(self.index)) + delay
    }

    /// Changes the records.
    pub fn store(&self, step: &StorageStep) -> Result<(), Problem> {
        self.attempt(|| {
            note(format_args!("volume {}: {}", self.index, describe(step)));
            let mut records = self.records.lock().unwrap();
            match step {
                StorageStep::StoreClaim(claim) => {
                    records.claim = StoredClaim::parse(claim.to_string().as_bytes(), self.id())
                }
                StorageStep::StoreEviction(_)
                | StorageStep::StorePath(_)
                | StorageStep::RemovePath(..)
                | StorageStep::Readmit(_) => records.apply(step),
                _ => panic!("a file is asked to {step:?}"),
            }
        })
    }

    /// Makes a change to the records. If it fails, it may still have taken effect.
    pub fn attempt(&self, change: impl FnOnce()) -> Result<(), Problem> {
        if !faults::is_on(Fault::FailStores) || (self.cluster.is_some() && fastrand::bool()) {
            change();
            return Ok(());
        }
        if fastrand::bool() {
            change();
            census::record(StoreEvent::StoreFailedWithEffect);
        } else {
            census::record(StoreEvent::StoreFailedWithoutEffect);
        }
        note(format_args!("volume {}: a store fails", self.index));
        let cause = if self.cluster.is_some() { Cause::System } else { Cause::NoSpace };
        Err(Problem { cause, why: "a record cannot be stored".into() })
    }
}

fn describe(step: &StorageStep) -> String {
    match step {
        StorageStep::StoreClaim(claim) => claim.to_string().trim_end().into(),
        step => format!("{step:?}"),
    }
}
