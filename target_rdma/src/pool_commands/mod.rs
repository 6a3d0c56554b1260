//! What the commands for pools do. Each runs on a thread of its own, and may wait for the storage.

mod changing;
mod creating;
mod holds;
mod listing;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use zcstore_control::{Handle, Stopped};
use zcstore_protocol::control::pool::{Command, Entry};
use zcstore_protocol::control::{Cause, Fault, Name, Role, Text, pool_prefix};
use zcstore_volume::{Problem, Progress};

pub use self::holds::Pin;
use self::holds::Reservation;
use crate::Target;
use crate::catalog::{Grant, PoolRights, ServedPool};

/// A client that has just ended may keep its volume open for a moment.
const USER_PATIENCE: Duration = Duration::from_millis(1500);

pub type Outcome = Result<Vec<Entry>, Fault>;
type Done = Result<Vec<Entry>, Problem>;

/// All that a command is given.
pub struct Job {
    pub target: Handle<Target>,
    pub tenant: Text,
    /// The tenant's, when the command came.
    pub grants: Vec<Grant>,
    /// The name that it is about.
    pub subject: Text,
    /// Who has asked: for the log, and for other targets.
    pub asker: String,
    pub user: String,
    /// How long a volume may take to finish the requests that it has.
    pub timeout: Duration,
    pub progress: Arc<Progress>,
    /// Takes its result. An import has one more before that.
    pub report: Box<dyn Fn(Outcome) + Send>,
    /// Gets a message when an import is to be published, and is closed when it is given up.
    pub published: mpsc::Receiver<()>,
}

/// A pool, and what the tenant may do with it.
struct Granted<'a> {
    pool: &'a ServedPool,
    rights: PoolRights,
}

impl Job {
    pub fn run(self, command: Command) {
        let kind = if self.subject.as_str().contains('@') { "snapshot" } else { "volume" };
        let (action, done) = match command {
            Command::Pools => ("list the pools for", self.list_pools()),
            Command::List => ("list", self.list()),
            Command::Create { size, contents, allows_oversize } => {
                ("create volume", self.create(size, contents, allows_oversize))
            }
            Command::Resize { size, allows_oversize } => {
                ("resize volume", self.resize(size, allows_oversize))
            }
            Command::Limit(change) => ("set the limits of volume", self.limit(change)),
            Command::Remove => (&*format!("remove {kind}"), self.remove()),
            Command::Release => ("release volume", self.release()),
            Command::Snapshot => ("make snapshot", self.snapshot()),
            Command::Rollback => ("roll back to", self.roll_back()),
            Command::Continue | Command::Publish => {
                unreachable!("the control thread answers these")
            }
        };
        (self.report)(done.map_err(|Problem { cause, why }| {
            let reason = Text::of(format_args!("cannot {action} '{}': {why}", self.subject));
            log::info!("{}: the target {reason}", self.asker);
            Fault::new(Role::Target, cause, reason.as_str())
        }));
    }

    /// Logs a change, with who has asked for it.
    fn changed(&self, what: impl std::fmt::Display) -> Done {
        log::info!("{}: {what}", self.asker);
        Ok(Vec::new())
    }

    /// The pool that a name is in.
    fn pool_of(&self, name: &str) -> Result<Granted<'_>, Problem> {
        let found = self
            .grants
            .iter()
            .filter(|grant| Some(&*grant.name) == pool_prefix(name))
            .find_map(|grant| Some((grant, grant.pool?)));
        let missing = || {
            Problem::new(
                Cause::NoSuchVolume,
                format_args!(
                    "'{}' is in no pool that this tenant has at this target",
                    Text::of(name)
                ),
            )
        };
        let (grant, rights) = found.ok_or_else(missing)?;
        let absence =
            || Problem::new(Cause::Unavailable, grant.served.absence().unwrap_or_default());
        Ok(Granted { pool: grant.served.pool.as_ref().ok_or_else(absence)?, rights })
    }

    /// The subject, which must be a snapshot or not if `is_snapshot` says, and its pool, which the tenant
    /// must manage.
    fn managed(&self, is_snapshot: Option<bool>) -> Result<(Name, Granted<'_>), Problem> {
        let granted = self.pool_of(self.subject.as_str())?;
        if !granted.rights.may_manage {
            let why = "this tenant may not manage the pool; add that to its `managed_pools`, or if the target has --read-only, take that away";
            return Err(Problem::new(Cause::Denied, why));
        }
        Ok((parse(&self.subject, is_snapshot)?, granted))
    }

    fn pin(&self, name: &Name, granted: &Granted<'_>) -> Result<Pin, Problem> {
        Pin::new(&self.target, (granted.rights.key, name.clone()), &self.user)
    }

    /// Does `work` while this target has a volume closed.
    fn while_closed<T>(
        &self,
        name: &Name,
        granted: &Granted<'_>,
        work: impl Fn() -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        let start = Instant::now();
        loop {
            match Reservation::new(&self.target, (granted.rights.key, name.clone()))
                .and_then(|_reserved| work())
            {
                Err(problem)
                    if problem.cause == Cause::Claimed && start.elapsed() < USER_PATIENCE =>
                {
                    std::thread::sleep(USER_PATIENCE / 30)
                }
                outcome => return outcome,
            }
        }
    }

    fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Target) -> T + Send + 'static,
    ) -> Result<T, Problem> {
        self.target
            .call(work)
            .map_err(|stopped: Stopped| Problem::new(Cause::ShuttingDown, stopped))
    }
}

fn parse(text: &Text, is_snapshot: Option<bool>) -> Result<Name, Problem> {
    let name: Name = text.as_str().parse().map_err(|rule| Problem::new(Cause::Invalid, rule))?;
    match is_snapshot {
        Some(true) if name.snapshot().is_none() => {
            Err(Problem::new(Cause::Invalid, "name a snapshot, as in vms/web@monday"))
        }
        Some(false) if name.snapshot().is_some() => {
            Err(Problem::new(Cause::Invalid, "name a volume, and not a snapshot"))
        }
        _ => Ok(name),
    }
}
