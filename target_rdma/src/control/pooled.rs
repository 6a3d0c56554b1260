//! A pool's volumes, each of which is open only while somebody uses it.
//!
//! ```text
//! Closed → Opening → Open → Closing → Closed → Reserved → Closed
//! ```
//!
//! Connections and commands that want a volume wait in one line, so a command that destroys it never
//! overlaps with a user at this target.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};

use zcstore_control::JobGroup;
use zcstore_os::host;
use zcstore_protocol::control::link::Call;
use zcstore_protocol::control::{Cause, Fault, Name, Role};
use zcstore_volume::{PoolVolume, Problem};

use super::connection::ConnectionKey;
use super::relay_link::LinkId;
use super::volumes::VolumeState;
use super::{Message, Target};
use crate::catalog::{ServedPool, ServedVolume, VolumeKey};
use crate::qos::VolumeRates;
use crate::queue::Order;

/// So many may wait for one volume, and so many volumes may wait for one pool's storage.
const MAX_WAITING: usize = 1024;
/// A pool's volumes are opened and closed in this many groups of jobs.
const JOB_GROUPS: u8 = 16;

/// The key of what stands for its pool, and its name.
pub type PooledKey = (VolumeKey, Name);

/// A volume that is open, in both its roles.
#[derive(Clone)]
pub struct Opened {
    pub served: Arc<ServedVolume>,
    pub volume: Arc<dyn PoolVolume>,
}

/// A volume that is wanted. The target knows nothing of any other.
pub struct Pooled {
    pool: Arc<ServedPool>,
    phase: Phase,
    /// Each with the words that other targets are told of it.
    waiting: VecDeque<(Waiter, String)>,
}

enum Phase {
    Closed,
    Opening,
    /// So many commands keep it open.
    Open(Opened, Arc<str>, usize),
    Closing,
    /// A command keeps it closed.
    Reserved,
}

pub enum Waiter {
    /// This connection's `Open` is among the target's parked calls.
    Connection(ConnectionKey),
    /// An NVMe host's admin queue.
    Host(LinkId),
    Pin(mpsc::Sender<Result<Opened, Problem>>),
    Reserve(mpsc::Sender<Result<(), Problem>>),
}

pub enum News {
    Opened(Result<Opened, Problem>),
    Closed,
}

impl Pooled {
    fn opened(&self) -> Option<(&str, &Arc<ServedVolume>)> {
        if let Phase::Open(opened, name, _) = &self.phase {
            Some((name, &opened.served))
        } else {
            None
        }
    }
}

impl Target {
    /// The configured volumes, and those of pools that are open and have a name.
    pub(super) fn open_volumes(&self) -> impl Iterator<Item = (&str, &Arc<ServedVolume>)> {
        let pooled = self.pooled.iter().filter(|((_, name), _)| !name.is_draft());
        self.catalog.named_volumes().chain(pooled.filter_map(|(_, pooled)| pooled.opened()))
    }

    /// Those of one pool.
    pub(super) fn open_volumes_of(
        &self,
        pool: VolumeKey,
    ) -> impl Iterator<Item = (&Name, &Arc<ServedVolume>)> {
        let its =
            self.pooled.iter().filter(move |((key, name), _)| *key == pool && !name.is_draft());
        its.filter_map(|((_, name), pooled)| Some((name, pooled.opened()?.1)))
    }

    pub(super) fn pooled_volume(&self, key: &PooledKey) -> Option<&Arc<ServedVolume>> {
        Some(self.pooled.get(key)?.opened()?.1)
    }

    /// Puts somebody in line for a volume. `user` says who that is.
    pub(crate) fn wait_for_pooled(&mut self, key: PooledKey, waiter: Waiter, user: String) {
        let is_opening = |((pool, _), other): &(&PooledKey, &Pooled)| {
            *pool == key.0 && matches!(other.phase, Phase::Opening)
        };
        let ahead = self.pooled.get(&key).map_or_else(
            || self.pooled.iter().filter(is_opening).count(),
            |pooled| pooled.waiting.len(),
        );
        let pool = match self.volumes.get(&key.0).and_then(|volume| volume.served.pool.clone()) {
            Some(_) if ahead >= MAX_WAITING => {
                Err(Problem::new(Cause::Shortage, "too many wait for its pool's storage"))
            }
            pool => pool.ok_or(Problem::new(Cause::Unavailable, "its pool has been taken away")),
        };
        match pool {
            Err(problem) => self.turn_waiter_away(waiter, &key.1, &problem),
            Ok(pool) => {
                let new = Pooled { pool, phase: Phase::Closed, waiting: VecDeque::new() };
                self.pooled.entry(key.clone()).or_insert(new).waiting.push_back((waiter, user));
                self.advance_pooled(&key, false);
            }
        }
    }

    /// A command's pin or reservation has ended.
    pub(crate) fn leave_pooled(&mut self, key: &PooledKey) {
        match self.pooled.get_mut(key).map(|pooled| &mut pooled.phase) {
            Some(Phase::Open(.., pins)) => *pins -= 1,
            Some(phase @ Phase::Reserved) => *phase = Phase::Closed,
            _ => {}
        }
        self.advance_pooled(key, false);
    }

    pub(super) fn on_pooled_news(&mut self, key: &PooledKey, news: News) {
        let Some(pooled) = self.pooled.get_mut(key) else { return };
        pooled.phase = Phase::Closed;
        match news {
            News::Closed => {}
            News::Opened(Ok(opened)) => {
                pooled.phase = Phase::Open(opened.clone(), key.1.to_string().into(), 0);
                self.add_volume(&opened.served).pooled = Some(key.clone());
                self.follow_limits(key);
            }
            News::Opened(Err(problem)) => {
                let is_user = |(waiter, _): &mut (Waiter, _)| !matches!(waiter, Waiter::Reserve(_));
                let users =
                    Vec::from_iter(std::iter::from_fn(|| pooled.waiting.pop_front_if(is_user)));
                users
                    .into_iter()
                    .for_each(|(waiter, _)| self.turn_waiter_away(waiter, &key.1, &problem));
            }
        }
        self.advance_pooled(key, false);
    }

    /// Serves the line as far as it can, and closes the volume if nobody is left. One whose file has
    /// gone astray has the only copy of its data, so it stays open unless `is_reload`.
    pub(super) fn advance_pooled(&mut self, key: &PooledKey, is_reload: bool) {
        while let Some(pooled) = self.pooled.get_mut(key) {
            let (opened, pins) = match (&mut pooled.phase, pooled.waiting.front()) {
                (Phase::Opening | Phase::Closing | Phase::Reserved, _) => return,
                (Phase::Closed, None) => return drop(self.pooled.remove(key)),
                (Phase::Closed, Some((Waiter::Reserve(tell), _))) => {
                    if tell.send(Ok(())).is_ok() {
                        pooled.phase = Phase::Reserved;
                    }
                    pooled.waiting.pop_front();
                    continue;
                }
                (Phase::Closed, Some(_)) => return self.open_pooled(key),
                (Phase::Open(opened, _, pins), _) => (opened.clone(), pins),
            };
            let volume = &self.volumes[&opened.served.key];
            let is_unused = volume.connections.is_empty() && *pins == 0;
            match pooled.waiting.front() {
                None if is_unused && !is_reload && volume.is_astray() => return,
                None | Some((Waiter::Reserve(_), _)) if is_unused => {
                    if volume.is_at_rest() {
                        self.close_pooled(key, opened);
                    }
                    return;
                }
                _ => {}
            }
            match pooled.waiting.pop_front() {
                None => return,
                Some((Waiter::Pin(tell), _)) => *pins += usize::from(tell.send(Ok(opened)).is_ok()),
                Some((Waiter::Reserve(tell), _)) => {
                    drop(tell.send(Err(self.use_of(&self.volumes[&opened.served.key]))))
                }
                Some((Waiter::Host(id), _)) => {
                    if let Err(fault) = self.open_subsystem(id) {
                        self.refuse_host(id, &fault);
                    }
                }
                Some((Waiter::Connection(connection), _)) => {
                    if let Some(call) = self.take_parked(connection) {
                        self.on_call(connection, call);
                    }
                }
            }
        }
    }

    fn open_pooled(&mut self, key: &PooledKey) {
        let Some(pooled) = self.pooled.get_mut(key) else { return };
        let user = pooled.waiting.front().map(|(_, user)| user.clone()).unwrap_or_default();
        let (pool, key) = (pooled.pool.clone(), key.clone());
        pooled.phase = Phase::Opening;
        self.background.run(job_group(&key), move || {
            let opened = pool.storage.open(&key.1, &user).and_then(|volume| {
                Ok(Opened { served: ServedVolume::new(volume.clone(), &[])?, volume })
            });
            Message::Pooled(key, News::Opened(opened))
        });
    }

    fn close_pooled(&mut self, key: &PooledKey, opened: Opened) {
        let (state, key) = (self.remove_volume(opened.served.key), key.clone());
        self.pooled.entry(key.clone()).and_modify(|pooled| pooled.phase = Phase::Closing);
        let name = key.1.to_string();
        self.meters.events().retain_volumes(|other| other != name);
        self.background.run(job_group(&key), move || {
            opened.volume.close();
            drop((opened, state));
            Message::Pooled(key, News::Closed)
        });
    }

    /// Who keeps a volume open.
    fn use_of(&self, volume: &VolumeState) -> Problem {
        let why = match volume.connections.first().and_then(|key| self.connections.get(key)) {
            Some((connection, _)) => format!("it is open by {connection}; stop that client first"),
            None => "another command is using it; try again".into(),
        };
        Problem::new(Cause::Claimed, why)
    }

    /// Unless its connection has been closed meanwhile.
    fn take_parked(&mut self, key: ConnectionKey) -> Option<Call> {
        self.parked.remove(&key).filter(|_| self.links.contains_key(&key.0))
    }

    fn turn_waiter_away(&mut self, waiter: Waiter, name: &Name, problem: &Problem) {
        let reason = format_args!("cannot serve {} '{name}': {}", name.kind(), problem.why);
        let fault = Fault::new(Role::Target, problem.cause, reason);
        match waiter {
            Waiter::Host(id) => self.refuse_host(id, &fault),
            Waiter::Pin(tell) => drop(tell.send(Err(problem.clone()))),
            Waiter::Reserve(tell) => drop(tell.send(Err(problem.clone()))),
            Waiter::Connection(key) if self.take_parked(key).is_some() => {
                self.refuse_open(key, &fault)
            }
            Waiter::Connection(_) => {}
        }
    }

    /// Has a volume's queues keep to the limits that it now has.
    pub(crate) fn follow_limits(&mut self, key: &PooledKey) {
        let Some(Phase::Open(opened, ..)) = self.pooled.get(key).map(|pooled| &pooled.phase) else {
            return;
        };
        let Some(volume) = self.volumes.get_mut(&opened.served.key) else { return };
        let limits = opened.volume.limits();
        if volume.rates.as_ref().map(|rates| rates.limits).unwrap_or_default() != limits {
            volume.rates = VolumeRates::new(limits, self.now);
            for task in volume.connections.iter().flat_map(|key| self.connections[key].1.tasks()) {
                self.workers.order(task, Order::ChangeRates(volume.rates.clone()));
            }
        }
    }
}

/// A volume whose storage is slow holds up few others.
fn job_group((pool, name): &PooledKey) -> JobGroup {
    let group = host::digest(name.volume())[0] % JOB_GROUPS;
    JobGroup(pool.job_group().0 | (u64::from(group) + 1) << 56)
}
