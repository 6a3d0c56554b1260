//! Commands for the volumes and snapshots of a tenant's pools.

mod status;

use std::sync::Arc;
use std::time::Duration;

use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::pool::{Command, Contents, Entry, LimitChange, Report};
use zcstore_protocol::control::{
    self, Cause, Fault, Features, Name, Role, Text, check_part, decode,
};
use zcstore_relay::PrivateRelay;

pub use self::status::{PoolSpace, PoolStatus, PoolVolume};
use crate::dial::Dialer;
use crate::disk::{Purpose, State};
use crate::{
    Access, ClaimStatus, Connection, Disk, DiskOptions, Error, Monitor, Options, TargetStatus,
};

/// No honest list is longer.
const MAX_ENTRIES: usize = 1 << 22;

/// Creates, clones, grows and removes volumes, over the path that their data takes. A volume is named
/// `POOL/NAME`, and a snapshot `POOL/NAME@SNAPSHOT`.
///
/// Each call waits until its work is done, which happens whole or not at all. So if the connection is
/// lost meanwhile, the call can be made again. One that returns a `bool` says whether it has changed
/// anything.
///
/// ```no_run
/// use zcstore_client::{NewVolume, Options, Pools};
///
/// let pools = Pools::open(&Options::default())?;
/// pools.create("vms/base", &NewVolume::empty(10 << 30))?;
/// pools.create_snapshot("vms/base@v1")?;
/// pools.create("vms/web", &NewVolume::clone_of("vms/base@v1"))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Pools {
    options: Options,
    relay: Option<Arc<PrivateRelay>>,
    on_progress: Box<dyn Fn(u64, u64) + Send + Sync>,
}

/// What a volume is to start as.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NewVolume {
    /// In bytes, a multiple of 512. A clone has its snapshot's size unless this gives a larger one.
    pub size: Option<u64>,
    /// The snapshot to clone.
    pub snapshot: Option<String>,
    /// It may be larger than the whole storage of a pool that has no limit.
    pub allow_oversize: bool,
}

impl NewVolume {
    /// One that reads as zeros.
    pub fn empty(size: u64) -> Self {
        Self { size: Some(size), snapshot: None, allow_oversize: false }
    }

    /// One that reads as a snapshot does.
    pub fn clone_of(snapshot: &str) -> Self {
        Self { size: None, snapshot: Some(snapshot.into()), allow_oversize: false }
    }
}

/// A volume that is being filled, and has no name yet. Dropping it discards the volume.
pub struct Import<'a> {
    pools: &'a Pools,
    disk: Disk,
    commands: Connection,
}

impl Pools {
    /// Connects. [`Options::volume`] and [`Options::access`] are ignored.
    pub fn open(options: &Options) -> Result<Self, Error> {
        let (options, mut relay) = (Options { volume: None, ..options.clone() }, None);
        let dialer = Dialer::sharing(&options, &mut relay)?;
        // A relay that is too old could not even read what follows.
        if relay.is_none() {
            let observer =
                Connection::start(&options, Purpose::Monitor(control::Access::Observe), dialer)?;
            let features = observer.session.negotiated.relay_features;
            features
                .require(Features::POOLS, Role::Relay)
                .map_err(|fault| Error::refused_call(&fault))?;
        }
        Ok(Self { options, relay, on_progress: Box::new(|_, _| ()) })
    }

    /// Has a call that copies or compares for long say, a few times a second, how many bytes it has done
    /// of how many.
    pub fn on_progress(&mut self, report: impl Fn(u64, u64) + Send + Sync + 'static) {
        self.on_progress = Box::new(report);
    }

    /// The tenant's pools, and the targets that were asked. One that is down may have more.
    pub fn pools(&self) -> Result<(Vec<PoolStatus>, Vec<TargetStatus>), Error> {
        let (monitor, mut pools) =
            (Monitor::sharing(&self.options, self.relay.clone())?, Vec::<PoolStatus>::new());
        let current = monitor
            .connections()
            .filter(|target| target.session.negotiated.features.contains(Features::POOLS));
        for target in current {
            for entry in self.run(target, Command::Pools)? {
                let Entry::Pool(info) = entry else { continue };
                let found = PoolStatus::new(info);
                match pools.iter_mut().find(|known| known.is_same_as(&found)) {
                    Some(known) if known.space.is_err() => *known = found,
                    Some(_) => {}
                    None => pools.push(found),
                }
            }
        }
        Ok((pools, monitor.targets().into()))
    }

    /// A pool's volumes, in the order of their names.
    pub fn volumes(&self, pool: &str) -> Result<Vec<PoolVolume>, Error> {
        check_part("pool", pool).map_err(Error::Invalid)?;
        self.list(pool, &format!("{pool}/"))
    }

    /// A volume's snapshots, oldest first.
    pub fn snapshots(&self, volume: &str) -> Result<Vec<PoolVolume>, Error> {
        self.list(parse(volume, false)?.pool(), volume)
    }

    /// Creates a volume. If the name is taken, this succeeds only if that volume has the same size and
    /// contents, and fails with [`Cause::Exists`] otherwise.
    pub fn create(&self, volume: &str, new: &NewVolume) -> Result<bool, Error> {
        let snapshot = new.snapshot.as_ref().map(|name| parse(name, true)).transpose()?;
        let contents = snapshot.map_or(Contents::Zeros, |name| Contents::Snapshot(Text::of(name)));
        self.change(
            volume,
            false,
            Command::Create { size: new.size, contents, allows_oversize: new.allow_oversize },
        )
    }

    /// Begins a volume that this program will fill. It starts as zeros, and lists will show `source`
    /// as where it came from.
    pub fn import(&self, volume: &str, new: &NewVolume, source: &str) -> Result<Import<'_>, Error> {
        if new.snapshot.is_some() {
            return Err(Error::invalid("an import starts as zeros, and not as a clone"));
        }
        let commands = self.connect(&parse(volume, false)?.to_string())?;
        let contents = Contents::Import(Text::of(source));
        let command =
            Command::Create { size: new.size, contents, allows_oversize: new.allow_oversize };
        let [Entry::Draft(draft)] = &self.run(&commands, command)?[..] else {
            return Err(malformed());
        };

        let connection = Options {
            volume: Some(draft.as_str().into()),
            access: Access::Exclusive,
            ..self.options.clone()
        };
        // A draft does not outlive its connections.
        let options =
            DiskOptions { connection, reconnect_timeout: Duration::ZERO, ..DiskOptions::default() };
        let dialer = Dialer::sharing(&options.connection, &mut self.relay.clone())?;
        Ok(Import {
            pools: self,
            disk: Disk::start(&options, State::in_memory()?, dialer)?,
            commands,
        })
    }

    /// Grows a volume, and tells its clients. Nothing shrinks one.
    pub fn resize(&self, volume: &str, size: u64, allow_oversize: bool) -> Result<bool, Error> {
        self.change(volume, false, Command::Resize { size, allows_oversize: allow_oversize })
    }

    /// Sets a volume's own limits on requests and on bytes a second, which apply at once. `None` leaves
    /// a limit as it is, and zero lifts it.
    pub fn set_limits(
        &self,
        volume: &str,
        iops: Option<u64>,
        bandwidth: Option<u64>,
    ) -> Result<bool, Error> {
        self.change(volume, false, Command::Limit(LimitChange { iops, bandwidth }))
    }

    /// Removes a volume. It fails with [`Cause::Claimed`] if that is open or claimed, and with
    /// [`Cause::Exists`] if it has snapshots.
    pub fn remove(&self, volume: &str) -> Result<bool, Error> {
        self.change(volume, false, Command::Remove)
    }

    /// Frees the claim of a client that is gone, and returns it. The volume need not be in a pool.
    pub fn release(&self, volume: &str) -> Result<Option<ClaimStatus>, Error> {
        let claim = |entry| {
            if let Entry::Released(claim) = entry { Some(ClaimStatus::new(claim)) } else { None }
        };
        Ok(self.run(&self.connect(volume)?, Command::Release)?.into_iter().find_map(claim))
    }

    /// Makes a snapshot while the volume's clients go on. If the name is taken, this succeeds only if
    /// the volume still holds what that snapshot does.
    pub fn create_snapshot(&self, snapshot: &str) -> Result<bool, Error> {
        self.change(snapshot, true, Command::Snapshot)
    }

    /// Gives a snapshot's contents back to its volume, which must be neither open nor claimed.
    pub fn roll_back(&self, snapshot: &str) -> Result<(), Error> {
        self.change(snapshot, true, Command::Rollback).map(drop)
    }

    /// Removes a snapshot that nobody is reading. Its clones keep their data.
    pub fn remove_snapshot(&self, snapshot: &str) -> Result<bool, Error> {
        self.change(snapshot, true, Command::Remove)
    }

    /// A connection to the target that has this name.
    fn connect(&self, name: &str) -> Result<Connection, Error> {
        let options = Options { volume: Some(name.into()), ..self.options.clone() };
        let dialer = Dialer::sharing(&options, &mut self.relay.clone())?;
        Connection::start(&options, Purpose::Monitor(control::Access::Manage), dialer)
    }

    fn change(&self, name: &str, is_snapshot: bool, command: Command) -> Result<bool, Error> {
        parse(name, is_snapshot)?;
        Ok(!self.run(&self.connect(name)?, command)?.contains(&Entry::Unchanged))
    }

    fn list(&self, pool: &str, name: &str) -> Result<Vec<PoolVolume>, Error> {
        let volume = |entry| {
            if let Entry::Volume(info) = entry { Some(PoolVolume::new(pool, info)) } else { None }
        };
        Ok(self.run(&self.connect(name)?, Command::List)?.into_iter().filter_map(volume).collect())
    }

    fn run(&self, connection: &Connection, mut command: Command) -> Result<Vec<Entry>, Error> {
        let mut found = Vec::new();
        while found.len() <= MAX_ENTRIES {
            let call = Call::Command(std::mem::replace(&mut command, Command::Continue));
            match connection.disk.ask(call)? {
                Answer::Report(Report::Working(done, total)) => (self.on_progress)(done, total),
                Answer::Report(Report::Entries { entries, is_last }) => {
                    // A later release may have more kinds.
                    found.extend(entries.iter().flat_map(|entry| decode::<Entry>(&entry.0)));
                    if is_last {
                        return Ok(found);
                    }
                }
                _ => break,
            }
        }
        Err(malformed())
    }
}

impl Import<'_> {
    /// What to write the volume's data to.
    pub fn disk(&self) -> &Disk {
        &self.disk
    }

    /// Gives the volume its name, as [`Pools::create`] does. Every write must have completed.
    pub fn publish(self) -> Result<bool, Error> {
        // If it had lost its connection, the target could have lost what was not flushed.
        crate::DiskFile::new(&self.disk)?.sync()?;
        self.disk.close()?;
        Ok(!self.pools.run(&self.commands, Command::Publish)?.contains(&Entry::Unchanged))
    }
}

impl std::fmt::Debug for Pools {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pools").field("options", &self.options).finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Import<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Import").field("disk", &self.disk).finish_non_exhaustive()
    }
}

fn parse(text: &str, is_snapshot: bool) -> Result<Name, Error> {
    let rule = match text.parse::<Name>() {
        Ok(name) if name.snapshot().is_some() == is_snapshot => return Ok(name),
        Ok(_) if is_snapshot => "expected a snapshot, as in vms/web@monday".into(),
        Ok(_) => "expected a volume, and not a snapshot of one".into(),
        Err(rule) => rule,
    };
    Err(Error::invalid(format_args!("'{}' is no valid name: {rule}", Text::of(text))))
}

fn malformed() -> Error {
    Error::ended(&Fault::new(
        Role::Target,
        Cause::Protocol,
        "sent a result that does not fit the command",
    ))
}
