//! `zcstore demo --ceph`: a target and an OSD are killed under a validated load.

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::{Value, json};
use zcstore_client::{Disk, DiskOptions, Monitor};
use zcstore_local_ceph::{Cluster, OSDS};
use zcstore_validated_load::{DEPTH, Latencies, ValidatedLoad};

use crate::child::{Child, Role};

const IMAGE_MIB: usize = 64;

pub struct Demo<'a> {
    pub target_flags: &'a [&'a str],
    pub relay_flags: &'a [&'a str],
    pub channel: &'a str,
    pub as_json: bool,
    /// False after Ctrl-C.
    pub is_wanted: &'a dyn Fn() -> bool,
}

impl Demo<'_> {
    /// Tells what has happened or comes next, unless the demo is to stop.
    fn say(&self, sentence: &str) -> Result<()> {
        ensure!((self.is_wanted)(), "the demo was interrupted");
        if !self.as_json {
            writeln!(io::stdout(), "{sentence}")?;
        }
        Ok(())
    }
}

pub fn run(demo: &Demo<'_>) -> Result<()> {
    let folder = tempfile::Builder::new()
        .prefix("zcstore-demo-")
        .tempdir()
        .context("cannot make a folder for Ceph; set TMPDIR to one with 2 GiB free")?;
    demo.say(&format!(
        "Starting a Ceph cluster with {OSDS} OSDs in {}. This takes about a minute.",
        folder.path().display()
    ))?;
    let cluster = Cluster::start(folder.path(), "127.0.0.1", "")?;
    cluster.rbd(&format!("create --size {IMAGE_MIB} rbd/demo"))?;

    let configuration = format!("--ceph-conf={}", cluster.configuration().display());
    let start_target = || -> Result<(String, Child)> {
        let mut target = Child::start(
            Role::Target,
            &[demo.target_flags, &["--rbd=rbd/demo", &configuration]].concat(),
        )?;
        Ok((target.ready("listening on")?, target))
    };
    let targets = [start_target()?, start_target()?];
    let wiring = [
        "--target",
        &targets[0].0,
        "--target",
        &targets[1].0,
        "--command-channel-name",
        demo.channel,
    ];
    let mut relay = Child::start(Role::Relay, &[demo.relay_flags, &wiring].concat())?;
    relay.ready("ready")?;

    let mut options = DiskOptions::default();
    options.connection.channel = demo.channel.into();
    let mut load = ValidatedLoad::start(Disk::open(&options)?, IMAGE_MIB << 20, 1)?;
    demo.say(&format!("Two targets serve an image with three copies. {DEPTH} validated 4 KiB writes and reads are in flight."))?;
    load.checkpoint()?;
    let healthy = load.checkpoint()?;
    demo.say(&format!("With nothing failing, {}.", describe(healthy)))?;

    let paths = Monitor::open(&options.connection)?.volumes()?.into_iter().flat_map(|it| it.paths);
    let active: Vec<_> = paths.filter(|it| it.is_active).map(|it| it.target).collect();
    let (address, target) =
        targets.iter().find(|it| active.contains(&it.0)).context("no target is active")?;
    demo.say(&format!("Killing the active target, at {address}."))?;
    target.kill()?;
    let pause = load.checkpoint()?.longest;
    demo.say(&format!("The load paused for {pause:.2?}, and went on at the other target."))?;

    demo.say("Killing an OSD.")?;
    let start = Instant::now();
    cluster.signal("osd.0", Signal::KILL)?;
    cluster.wait_until_clean(OSDS - 1, demo.is_wanted)?;
    let (rebuild, degraded) = (start.elapsed(), load.checkpoint()?);
    demo.say(&format!(
        "Everything has three copies again after {rebuild:.1?}. Meanwhile, {}.",
        describe(degraded)
    ))?;

    let content = load.finish()?;
    demo.say(&format!(
        "No request failed, and all {IMAGE_MIB} MiB read back as they were written."
    ))?;
    if demo.as_json {
        let result = json!({
        "version": zcstore_cli::VERSION,
        "healthy": figures(healthy),
        "failover_pause_seconds": pause.as_secs_f64(),
        "rebuild_seconds": rebuild.as_secs_f64(),
        "rebuilding": figures(degraded),
        "bytes_checked": content.len(),
        });
        writeln!(io::stdout(), "{result:#}")?;
    }
    Ok(())
}

fn describe(latencies: Latencies) -> String {
    format!(
        "a request took {:.1?} on average and {:.1?} at most",
        latencies.mean(),
        latencies.longest
    )
}

fn figures(latencies: Latencies) -> Value {
    json!({
    "requests": latencies.requests,
    "mean_seconds": latencies.mean().as_secs_f64(),
    "longest_seconds": latencies.longest.as_secs_f64(),
    })
}
