//! Edits of the catalog, while the target runs.

use std::sync::mpsc;

use zcstore_control::{JobGroup, Sender};
use zcstore_protocol::control::link::Answer;
use zcstore_protocol::control::{Features, Notice};

use super::Target;
use super::state::{Change, Message};
use crate::claims::Claims;

/// No tenant's jobs wait behind the closing of a volume.
const CATALOG_JOBS: JobGroup = JobGroup(u64::MAX);

/// Changes a running target's catalog from another thread.
#[derive(Clone)]
pub struct CatalogEditor(Sender<Message>);

impl CatalogEditor {
    /// Waits until the target has made the change, or has said why it changes nothing.
    pub fn apply(&self, change: Change) -> Result<(), String> {
        let (reply, outcome) = mpsc::channel();
        self.0.send(Message::Change(change, reply));
        outcome.recv().unwrap_or_else(|_| Err("the target has stopped".into()))
    }
}

impl Target {
    /// A way to change its catalog.
    pub fn editor(&self) -> CatalogEditor {
        CatalogEditor(self.mailbox.sender())
    }

    pub(super) fn change_catalog(&mut self, change: Change) -> Result<(), String> {
        match change {
            Change::AddVolume(name, volume, read_only) => {
                self.catalog.add_volume(&name, volume, read_only)
            }
            Change::RemoveVolume(name) => self.remove_volume(&name),
            Change::SetTenant(name, key, grants) => self.catalog.set_tenant(&name, key, grants),
            Change::UpdateCapacity(name) => self.update_capacity(&name),
        }
    }

    fn remove_volume(&mut self, name: &str) -> Result<(), String> {
        if let Some(user) = self.connections.values().find(|it| &*it.access.volume_name == name) {
            return Err(format!("volume '{name}' is in use by {}", user.access.holder));
        }
        if self.claims.get(name).is_some_and(Claims::is_storing) {
            return Err(format!("volume '{name}' is still storing its last claim"));
        }
        self.background.discard(CATALOG_JOBS, self.catalog.remove_volume(name)?);
        self.claims.remove(name);
        Ok(())
    }

    fn update_capacity(&mut self, name: &str) -> Result<(), String> {
        let Some(bytes) = self.catalog.update_capacity(name)? else { return Ok(()) };
        let listeners = self.connections.iter().filter(|(_, it)| {
            &*it.access.volume_name == name
                && it.state.is_open()
                && it.features.contains(Features::NOTICES)
        });
        for key in listeners.map(|(&key, _)| key).collect::<Vec<_>>() {
            self.answer(key, Answer::Notice(Notice::Grown(bytes)));
        }
        Ok(())
    }
}
