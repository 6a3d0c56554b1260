//! Two clients give random commands while the target is killed at random moments.
//!
//! A command that is cut off must have happened whole or not at all, and is then given again.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use zcstore_client::{Access, Cause, Disk, Error, NewVolume, Pools};
use zcstore_harness::{PATIENCE, noise, wait_for};

use super::site::{Site, padded, read, write};

const UNIT: usize = 64 << 10;
const VOLUMES: [&str; 4] = ["vms/a", "vms/b", "vms/c", "vms/d"];
const SNAPSHOTS: [&str; 2] = ["s", "t"];

/// A volume and its snapshots, by their whole names.
type Family = BTreeMap<String, Vec<u8>>;

#[derive(Debug)]
enum Command {
    Create(usize),
    Import(usize, u64),
    Clone(String),
    Write(usize, u64),
    Resize(usize),
    Remove,
    Snapshot(String),
    Rollback(String),
    RemoveSnapshot(String),
}

fn setting(name: &str, usual: u64) -> u64 {
    std::env::var(name).map_or(usual, |text| text.parse().unwrap())
}

pub fn random_commands_and_kills_end_as_the_model_says(site: &impl Site) {
    let (seed, wanted_kills) =
        (setting("ZCSTORE_TEST_SEED", 1), setting("ZCSTORE_TEST_KILLS", 12) as usize);
    let (families, kills, commands) =
        (VOLUMES.map(|_| Mutex::new(Family::new())), AtomicUsize::new(0), AtomicUsize::new(0));
    let client = |number| {
        let (mut rng, pools) = (Rng::with_seed(seed * 3 + number), site.pools());
        while kills.load(SeqCst) < wanted_kills {
            step(site, &pools, &families, &mut rng);
            commands.fetch_add(1, SeqCst);
        }
    };
    thread::scope(|scope| {
        let (clients, mut rng) = (
            [0, 1].map(|number| scope.spawn(move || client(number))),
            Rng::with_seed(seed * 3 + 2),
        );
        while kills.load(SeqCst) < wanted_kills {
            // The kill falls anywhere in the time that a command takes on this storage.
            let (start, enough) = (Instant::now(), commands.load(SeqCst) + 8);
            while commands.load(SeqCst) < enough
                && !clients.iter().any(|client| client.is_finished())
            {
                thread::sleep(Duration::from_millis(1));
            }
            thread::sleep(start.elapsed().min(Duration::from_secs(2)).mul_f64(rng.f64() / 4.0));
            site.restart();
            kills.fetch_add(1, SeqCst);
        }
    });

    let (pools, families) = (site.pools(), families.map(|family| family.into_inner().unwrap()));
    let listed =
        persistently(|| pools.volumes("vms")).unwrap().into_iter().map(|volume| volume.name);
    let expected =
        VOLUMES.iter().zip(&families).filter(|(name, family)| family.contains_key(**name));
    assert_eq!(Vec::from_iter(listed), Vec::from_iter(expected.map(|(name, _)| *name)));
    for (name, family) in VOLUMES.iter().zip(&families) {
        assert!(observe(site, &pools, name) == *family, "{name}");
        for member in family.keys().rev() {
            let remove = if member == name { Pools::remove } else { Pools::remove_snapshot };
            assert_eq!(persistently(|| remove(&pools, member)), Ok(true), "{member}");
        }
    }
    // Whatever is left now is a stray.
    let start = Instant::now();
    wait_for("the sweep", || {
        let left = site.stored();
        assert!(start.elapsed() < PATIENCE * 9 / 10, "{left:?}");
        left.is_empty().then_some(())
    });
}

fn step(site: &impl Site, pools: &Pools, families: &[Mutex<Family>; 4], rng: &mut Rng) {
    let (own, other) = (rng.usize(..4), rng.usize(..4));
    // In order, so that the two clients cannot wait for each other.
    let mut held: BTreeMap<usize, MutexGuard<'_, Family>> = BTreeMap::new();
    for index in [own.min(other), own.max(other)] {
        held.entry(index).or_insert_with(|| families[index].lock().unwrap());
    }
    let (name, before) = (VOLUMES[own], held[&own].clone());
    let command = choose(rng, name, &before, &held[&other]);
    let source = if let Command::Clone(snapshot) = &command {
        held[&other].get(snapshot).cloned()
    } else {
        None
    };
    held.retain(|&index, _| index == own || source.is_some());
    let expected = foresee(name, &before, &command, source);
    let after = expected.clone().unwrap_or(before.clone());

    let start = Instant::now();
    let outcome = loop {
        match give(site, pools, name, &command) {
            Err(error) if is_passing(&error) => {
                assert!(start.elapsed() < 2 * PATIENCE, "{name}: {command:?}: {error}");
                let found = observe(site, pools, name);
                assert!(
                    found == before || found == after,
                    "{name}: {command:?} is half done after: {error}"
                );
            }
            outcome => break outcome,
        }
    };
    assert_eq!(
        outcome.as_ref().map_err(Error::cause).err(),
        expected.err(),
        "{name}: {command:?}: {outcome:?}"
    );
    **held.get_mut(&own).unwrap() = after;
}

fn choose(rng: &mut Rng, name: &str, own: &Family, other: &Family) -> Command {
    let (snapshot, size) =
        (format!("{name}@{}", rng.choice(SNAPSHOTS).unwrap()), rng.usize(1..=4) * UNIT);
    let source = rng.choice(Vec::from_iter(other.keys().filter(|name| name.contains('@'))));
    // Most commands suit the state, and some do not.
    match (own.contains_key(name) != (rng.u8(..8) == 0), rng.u8(..12), source) {
        (false, 0..6, Some(source)) => Command::Clone(source.clone()),
        (false, 0..9, _) => Command::Import(size, rng.u64(..2)),
        (false, ..) => Command::Create(size),
        (true, 0..3, _) => Command::Write(rng.usize(..UNIT / 4096) * 4096, rng.u64(..)),
        (true, 3, _) => Command::Resize(size + UNIT),
        (true, 4..7, _) => Command::Snapshot(snapshot),
        (true, 7..9, _) => Command::Rollback(snapshot),
        (true, 9..11, _) if own.len() > 1 => Command::RemoveSnapshot(snapshot),
        (true, ..) => Command::Remove,
    }
}

/// The family after a command, or why that must be refused.
fn foresee(
    name: &str,
    before: &Family,
    command: &Command,
    source: Option<Vec<u8>>,
) -> Result<Family, Cause> {
    let mut family = before.clone();
    let get = |name: &str| before.get(name).cloned().ok_or(Cause::NoSuchVolume);
    let new = |name: &str, data| {
        Some((name.to_owned(), data))
            .filter(|(name, data)| before.get(name).is_none_or(|old| old == data))
            .ok_or(Cause::Exists)
    };
    let (changed, data) = match command {
        Command::Create(size) => new(name, vec![0; *size])?,
        Command::Import(size, seed) => new(name, noise(*seed, *size))?,
        Command::Clone(_) => new(name, source.unwrap())?,
        Command::Snapshot(snapshot) => new(snapshot, get(name)?)?,
        Command::Write(offset, seed) => {
            let mut data = get(name)?;
            data[*offset..][..4096].copy_from_slice(&noise(*seed, 4096));
            (name.into(), data)
        }
        Command::Resize(size) if *size < get(name)?.len() => return Err(Cause::Invalid),
        Command::Resize(size) => (name.into(), padded(&get(name)?, *size)),
        Command::Rollback(snapshot) => (name.into(), padded(&get(snapshot)?, get(name)?.len())),
        Command::Remove if before.len() > 1 => return Err(Cause::Exists),
        Command::Remove => return Ok(Family::new()),
        Command::RemoveSnapshot(snapshot) => {
            family.remove(snapshot);
            return Ok(family);
        }
    };
    family.insert(changed, data);
    Ok(family)
}

fn open(site: &impl Site, name: &str, access: Access) -> Result<Disk, Error> {
    let mut options = site.options(name, access);
    options.reconnect_timeout = Duration::ZERO;
    Disk::open(&options)
}

fn give(site: &impl Site, pools: &Pools, name: &str, command: &Command) -> Result<(), Error> {
    match command {
        Command::Create(size) => pools.create(name, &NewVolume::empty(*size as u64)).map(drop),
        Command::Import(size, seed) => {
            let import = pools.import(name, &NewVolume::empty(*size as u64), "noise")?;
            write(import.disk(), 0, &noise(*seed, *size))?;
            import.publish().map(drop)
        }
        Command::Clone(snapshot) => pools.create(name, &NewVolume::clone_of(snapshot)).map(drop),
        Command::Write(offset, seed) => {
            let disk = open(site, name, Access::Exclusive)?;
            write(&disk, *offset, &noise(*seed, 4096)).and_then(|()| disk.close())
        }
        Command::Resize(size) => pools.resize(name, *size as u64, false).map(drop),
        Command::Remove => pools.remove(name).map(drop),
        Command::Snapshot(snapshot) => pools.create_snapshot(snapshot).map(drop),
        Command::Rollback(snapshot) => pools.roll_back(snapshot),
        Command::RemoveSnapshot(snapshot) => pools.remove_snapshot(snapshot).map(drop),
    }
}

/// Whether a kill explains it. What a dead target had open can seem to be in use for a while.
fn is_passing(error: &Error) -> bool {
    use Cause::{Claimed, Disconnected, Locked, TimedOut, Unreachable};
    matches!(error.cause(), Disconnected | Unreachable | TimedOut | Claimed | Locked)
        || error.to_string().contains("has given this import up")
}

fn persistently<T>(attempt: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
    wait_for("the target", || {
        Some(attempt()).filter(|outcome| !outcome.as_ref().is_err_and(is_passing))
    })
}

/// The family as clients find it.
fn observe(site: &impl Site, pools: &Pools, name: &str) -> Family {
    let snapshots = match persistently(|| pools.snapshots(name)) {
        Err(error) if error.cause() == Cause::NoSuchVolume => return Family::new(),
        snapshots => snapshots.unwrap().into_iter().map(|snapshot| snapshot.name),
    };
    let contents = |name: &str| {
        let disk = open(site, name, Access::ReadOnly)?;
        read(&disk).and_then(|data| disk.close().map(|()| data))
    };
    snapshots
        .chain([name.into()])
        .map(|name| (name.clone(), persistently(|| contents(&name)).unwrap()))
        .collect()
}
