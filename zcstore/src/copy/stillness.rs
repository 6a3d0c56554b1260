//! Makes sure that nobody writes the volume while `zcstore get` reads it. It keeps nobody out, since
//! a backup must not stop a virtual machine from starting: it is the copy that fails.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use zcstore_client::{ClaimStatus, Disk, DiskOptions, Revision, Writers};
use zcstore_client_flags::blame_flags;

/// A long copy that is spoilt fails this soon.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// The connection of a writer that has just ended may last for a moment.
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];

const FIX: &str = "copy a snapshot that `zcstore snapshot create` or `zcstore admin snapshot` has made, or give --allow-mixed if \
                   a mix of old and new data will do";

pub struct Stillness<'a> {
    options: &'a DiskOptions,
    revision: Revision,
    checked: Instant,
}

impl<'a> Stillness<'a> {
    /// Refuses a volume that has a writer. Call it before the copy's disk is opened.
    pub fn begin(options: &'a DiskOptions) -> anyhow::Result<Self> {
        match look_afresh(options)? {
            Writers { any: false, revision, .. } => {
                Ok(Self { options, revision, checked: Instant::now() })
            }
            Writers { claim: Some(ClaimStatus { host, away_since: Some(_), .. }), .. } => bail!(
                "the volume has a writer on host '{host}' that is away or paused; {FIX}; if that \
                 writer will never come back, free its claim with `zcstore admin release`"
            ),
            _ => bail!("the volume has a writer; stop that, {FIX}"),
        }
    }

    /// Call it before the first read. Ceph's lock and claim are not read in one step, so a writer may
    /// have come in the middle of the first look.
    pub fn confirm(&self, disk: &Disk) -> anyhow::Result<()> {
        let writers = look(disk)?;
        self.compare(&writers, writers.any)
    }

    pub fn check_now_and_then(&mut self, disk: &Disk) -> anyhow::Result<()> {
        if self.checked.elapsed() >= CHECK_INTERVAL {
            self.compare(&look(disk)?, false)?;
            self.checked = Instant::now();
        }
        Ok(())
    }

    /// Call it after the last read. It may close the disk, since the tenant may have only one connection.
    pub fn end(
        &self,
        disk: &Disk,
        reads_the_same: impl FnOnce() -> anyhow::Result<bool>,
    ) -> anyhow::Result<()> {
        let writers = look(disk)?;
        self.compare(&writers, false)?;
        // A target that was stopped cannot know what was done to its storage meanwhile.
        if disk.outages().reconnects > 0 {
            log::info!("reading the volume again, in case it was changed during the outage");
            ensure!(
                reads_the_same()?,
                "the volume has been changed during the copy; try again, {FIX}"
            );
        }
        if !writers.any && !writers.has_other_targets {
            return Ok(());
        }
        super::close(disk.clone());
        let writers = look_afresh(self.options)?;
        self.compare(&writers, writers.any)
    }

    fn compare(&self, now: &Writers, has_writer: bool) -> anyhow::Result<()> {
        ensure!(
            now.revision == self.revision && !has_writer,
            "the volume has had a writer during the copy, or has lost unflushed data; try again, {FIX}"
        );
        Ok(())
    }
}

fn look(disk: &Disk) -> anyhow::Result<Writers> {
    disk.writers()
        .context("cannot tell whether the volume has a writer (--allow-mixed does not ask)")
}

/// Only a new connection is sure to know what other targets have done.
fn look_afresh(options: &DiskOptions) -> anyhow::Result<Writers> {
    let mut pauses = PAUSES.into_iter();
    loop {
        let disk = Disk::open(options).map_err(blame_flags)?;
        let writers = look(&disk)?;
        super::close(disk);
        match pauses.next().filter(|_| writers.any) {
            Some(pause) => thread::sleep(pause),
            None => return Ok(writers),
        }
    }
}
