//! The rules for NVMe hosts, which have no epochs and never say that they resume.
//!
//! A host is one client. Each of its controllers is admitted twice: as a reader when it connects,
//! which fences nothing, and as the claim's holder when it gets its first I/O command. The record
//! lists the paths whose controllers have not shut down. While it lists any, the host may still have
//! the disk mounted, and so keeps its claim or stays refused.

use jiff::{SignedDuration, Timestamp};
use zcstore_protocol::control::{ClientId, Fault};
use zcstore_volume::{HostPath, PathId, StorageStep};

use super::events::{Applicant, Controller};
use super::refusals;
use super::rules::Standing;

/// How often a host may move its I/O here from a path that still answers.
const FREE_MOVES: u8 = 3;
/// How long it has to stop trying for the count to start again. Linux reconnects every 10 s.
const CALM: SignedDuration = SignedDuration::from_secs(60);

/// A controller that has gone.
#[derive(Clone, Copy)]
pub struct Departure {
    pub path: (ClientId, PathId),
    pub has_shut_down: bool,
}

/// Notices a host that spreads its I/O, whose paths would otherwise end each other for ever.
#[derive(Default)]
pub struct Contest {
    moves: u8,
    latest: Timestamp,
}

impl Contest {
    /// Counts an attempt to replace a controller that seems alive. Returns whether that one stays
    /// for as long as it really is.
    pub fn must_yield(&mut self, now: Timestamp) -> bool {
        let is_calm = now.duration_since(std::mem::replace(&mut self.latest, now)) > CALM;
        self.moves = if is_calm { 1 } else { self.moves.saturating_add(1) };
        self.moves > FREE_MOVES
    }
}

impl<K: Copy + Ord> Standing<K> {
    pub fn paths_of(&self, host: ClientId) -> impl Iterator<Item = &HostPath> {
        self.records.paths.iter().flatten().filter(move |path| path.host == host)
    }

    fn path(&self, (host, id): (ClientId, PathId)) -> Option<&HostPath> {
        self.paths_of(host).find(|path| path.id == id)
    }

    pub fn is_claimant(&self, client: ClientId) -> bool {
        self.claimant().is_some_and(|claimant| claimant.id == client)
    }

    /// Whether the host may have used the volume, and somebody else has had it since.
    fn is_displaced(&self, host: ClientId) -> bool {
        let present = self.admission().generation.0;
        let was_last = self.record().is_some_and(|record| record.former.0 == host);
        // One that has only lost a race for the claim has seen nothing of the volume.
        let is_fresh = |path: &HostPath| {
            path.generation.0 == present
                || (path.generation.0 == present.wrapping_sub(1) && !was_last)
        };
        !self.is_claimant(host) && !self.paths_of(host).all(is_fresh)
    }

    /// Fails if the host is refused until an operator lets it back.
    pub fn check_past(&self, host: ClientId, cache: Option<u32>) -> Result<(), Fault> {
        if self.records.evictions.as_ref().map_err(refusals::unavailable)?.contains(&host) {
            Err(refusals::host_evicted())
        } else if self.is_displaced(host) {
            Err(refusals::host_displaced())
        } else if self.paths_of(host).any(|path| path.cache.is_some() && path.cache != cache) {
            Err(refusals::host_lost_writes())
        } else {
            Ok(())
        }
    }

    pub fn check_host(&self, applicant: &Applicant, controller: &Controller) -> Result<(), Fault> {
        let host = applicant.client.id;
        if controller.volume != self.volume {
            return Err(refusals::other_volume());
        }
        self.check_past(host, controller.cache)?;
        if !controller.may_write {
            return Ok(());
        }
        let paths = self.records.paths.as_ref().map_err(refusals::unavailable)?;
        let rival = self.members.writers().next().filter(|(_, writer)| writer.client.id != host);
        self.check_free(applicant, rival.map(|(_, writer)| writer))?;
        match self.path((host, controller.path)) {
            None if applicant.is_writer() => Err(refusals::path_forgotten()),
            None if paths.len() >= HostPath::MAX => Err(refusals::too_many_paths()),
            _ => Ok(()),
        }
    }

    /// What has to be stored before a controller may connect.
    pub fn step_to_list(&self, host: ClientId, controller: &Controller) -> Option<StorageStep> {
        let Controller { path: id, cache, may_write, .. } = *controller;
        let listed = self.path((host, id));
        let generation = listed.map_or(self.admission().generation, |path| path.generation);
        let path = HostPath { host, id, generation, cache };
        (may_write && listed != Some(&path)).then_some(StorageStep::StorePath(path))
    }

    /// What is stored once a path has no controller any more.
    pub fn step_after(&self, Departure { path, has_shut_down }: Departure) -> Option<StorageStep> {
        let (listed, host) = (self.path(path)?, path.0);
        let is_intact = || self.check_past(host, listed.cache).is_ok();
        if self.has_controller_on(host, path.1) {
            None
        } else if has_shut_down || (!self.is_claimant(host) && is_intact()) {
            Some(StorageStep::RemovePath(host, path.1))
        } else {
            listed.cache.map(|_| StorageStep::StorePath(HostPath { cache: None, ..*listed }))
        }
    }

    /// Keeps earlier controllers on a lost one's path from taking that off the record.
    pub fn note_lost(&mut self, host: ClientId, lost: &Controller) {
        let earlier = self.controllers_of(host).filter_map(|(key, other)| {
            (other.path == lost.path && other.number < lost.number).then_some(key)
        });
        for key in Vec::from_iter(earlier) {
            if let Some(member) = self.members.get_mut(key) {
                member.has_lost_successor = true;
            }
        }
    }

    /// Whether the record is full, and has paths of this host, which is not connected.
    pub fn is_crowded_by(&self, host: ClientId) -> bool {
        self.records.paths.as_ref().is_ok_and(|paths| paths.len() >= HostPath::MAX)
            && self.paths_of(host).next().is_some()
            && !self.has_controller(host)
    }

    pub fn has_controller(&self, client: ClientId) -> bool {
        self.controllers_of(client).next().is_some()
    }

    pub fn has_controller_on(&self, host: ClientId, path: PathId) -> bool {
        self.controllers_of(host).any(|(_, controller)| controller.path == path)
    }

    pub fn controllers_of(&self, host: ClientId) -> impl Iterator<Item = (K, &Controller)> {
        let members = self.members.of_client(host);
        members.filter_map(|(key, member)| Some((key, member.applicant.controller.as_ref()?)))
    }

    /// Whether the host has no other controller, here or at another target.
    pub fn is_only_controller(&self, host: ClientId, controller: &Controller) -> bool {
        self.paths_of(host).all(|path| path.id == controller.path)
            && self.controllers_of(host).all(|(_, other)| other.number == controller.number)
    }

    /// Whether the host is writing through another port of this target.
    pub fn is_active_on_other_path(&self, host: ClientId, controller: &Controller) -> bool {
        self.members.writers().any(|(_, writer)| {
            writer.client.id == host
                && writer.controller.is_some_and(|other| other.path != controller.path)
        })
    }
}
