//! Reads and stores the clients that were evicted from a file volume.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Context;
use zcstore_protocol::control::{ClientId, VolumeId};

use super::record_store::RecordStore;
use super::storage::Storage;
use crate::Evictions;

pub struct EvictionStore {
    store: RecordStore,
    /// Locked while it is being written.
    evictions: Mutex<Evictions>,
}

impl EvictionStore {
    pub fn open(storage: &Storage, id: VolumeId, folder: Option<&Path>) -> Self {
        let (store, read) = RecordStore::open(storage, "evicted", id, folder);
        let parse = |bytes: Vec<u8>| {
            Evictions::parse(&bytes).context("it is damaged, or of a later release")
        };
        let evictions = read.map_err(Into::into).and_then(|it| it.map(parse).transpose());
        let evictions = evictions.inspect_err(|why| {
            log::warn!(
                "{}: cannot read its evictions from {store}: {why}. A client that did not learn of \
                 its eviction can return",
                storage.name
            );
        });
        Self { store, evictions: Mutex::new(evictions.unwrap_or_default().unwrap_or_default()) }
    }

    pub fn evictions(&self) -> MutexGuard<'_, Evictions> {
        self.evictions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, storage: &Storage, client: ClientId) -> anyhow::Result<()> {
        let mut evictions = self.evictions();
        evictions.add(client);
        self.store
            .write(storage, &evictions.to_string())
            .with_context(|| format!("cannot store the eviction in {}", self.store))
    }
}
