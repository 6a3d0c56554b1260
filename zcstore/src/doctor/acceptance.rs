//! `zcstore doctor --test`: runs each check against a volume, and prints what came of it.

use std::io::Write;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use zcstore_cli::units::format_size;
use zcstore_client::{Access, Connection, DiskOptions, Options};
use zcstore_client_flags::blame_flags;
use zcstore_os::spawn_thread;

use super::checks::CHECKS;
use super::trial::{Scope, Trial};

/// For all the checks together. A request on a live connection has no time limit of its own.
const TIME_LIMIT: Duration = Duration::from_secs(55);
/// How much of the volume is used, from its start.
const AREA_BYTES: u64 = 32 << 20;
/// A path that loses its connection has failed its check, so there is little to wait for.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Settings {
    pub connection: Options,
    pub may_overwrite: bool,
    pub region_bytes: u64,
}

pub fn run(settings: Settings, output: &mut impl Write) -> anyhow::Result<()> {
    writeln!(output, "Acceptance test")?;
    let deadline = Instant::now() + TIME_LIMIT;
    let scope = match find_scope(settings, output) {
        Ok(scope) => scope,
        Err(error) => {
            writeln!(output, "  FAIL  connecting: {error:#}")?;
            return Err(error);
        }
    };
    let (tell, told) = mpsc::channel();
    let work =
        move || CHECKS.iter().try_for_each(|(_, check)| tell.send(Trial::run(&scope, *check)).ok());
    spawn_thread("checks", work)?;

    let mut failed = Vec::new();
    for (name, _) in CHECKS {
        let outcome = told.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        match outcome.unwrap_or_else(|_| Err(anyhow!("the test's {TIME_LIMIT:?} ran out"))) {
            Ok(what) => writeln!(output, "  pass  {name}: {what}")?,
            Err(why) => {
                writeln!(output, "  FAIL  {name}: {why:#}")?;
                failed.push(name);
            }
        }
    }
    ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
    Ok(())
}

fn find_scope(
    Settings { mut connection, may_overwrite, region_bytes }: Settings,
    output: &mut impl Write,
) -> anyhow::Result<Scope> {
    connection.allow_scratch = true;
    let mut look = |access| {
        connection.access = access;
        let opened = Connection::open(&connection).map_err(blame_flags)?;
        let found = (opened.geometry(), opened.transport().to_owned());
        opened.close()?;
        anyhow::Ok(found)
    };
    // A claim is asked for only with leave to write, since it would count as another writer's.
    let (mut geometry, transport) = look(Access::ReadOnly)?;
    let may_write = may_overwrite || geometry.scratch;
    if may_write {
        (geometry, _) = look(Access::Exclusive)?;
    }
    let (area_bytes, writes) = (geometry.capacity.min(AREA_BYTES), !geometry.read_only);
    let kind = match (geometry.scratch, geometry.durable) {
        (true, _) => "a scratch volume",
        (_, true) => "a durable volume",
        _ => "a volume in memory",
    };
    writeln!(output, "  over {transport}, on {kind} of {}", format_size(geometry.capacity))?;
    match (writes, may_write) {
        (true, _) => writeln!(output, "  its first {} are overwritten", format_size(area_bytes))?,
        (false, true) => writeln!(output, "  writes are not tried, since the volume is read-only")?,
        (false, false) => writeln!(
            output,
            "  writes are not tried without --allow-overwrite, and nobody else may write meanwhile"
        )?,
    }
    let mut options = DiskOptions::default();
    (options.connection, options.reconnect_timeout) = (connection, RECONNECT_TIMEOUT);
    Ok(Scope {
        options,
        area_bytes: area_bytes as usize,
        region_bytes: region_bytes as usize,
        writes,
        may_overwrite,
    })
}
