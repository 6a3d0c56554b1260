//! fio under a random load, on any of its engines.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;
use zcstore_harness::Process;

use super::Missing;
use crate::load::{BLOCK_BYTES, Kind, Load};
use crate::rig::{Rig, figure};

/// What fio says of the one direction that it ran in.
pub struct Outcome(Value);

impl Outcome {
    pub fn iops(&self) -> Result<f64> {
        figure(&self.0, "/iops")
    }

    /// From before the submission, as zcstore's benchmark counts.
    pub fn mean_latency_us(&self) -> Result<f64> {
        Ok(figure(&self.0, "/lat_ns/mean")? / 1e3)
    }
}

/// Its rate on an NBD server.
pub fn nbd_iops(rig: &Rig, socket: &Path, load: Load) -> Result<f64> {
    let Load { kind, depth, bytes, capacity } = load;
    let uri = super::nbdkit::uri(socket);
    let flags = [format!("--uri={uri}"), format!("--size={capacity}"), format!("--bs={bytes}")];
    run(rig, "nbd", &flags, kind, depth)?.iops()
}

/// `flags` say what the engine works on, and where it runs.
pub fn run(rig: &Rig, engine: &str, flags: &[String], kind: Kind, depth: usize) -> Result<Outcome> {
    run_with(rig, engine, flags, kind, depth, &[])
}

/// The same with more variables in its environment.
pub fn run_with(
    rig: &Rig,
    engine: &str,
    flags: &[String],
    kind: Kind,
    depth: usize,
    variables: &[(&str, &Path)],
) -> Result<Outcome> {
    super::require("fio")?;
    let engines = Process::spawn(Command::new("fio").arg("--enghelp")).wait().stdout;
    let has_engine = engines.split_whitespace().any(|it| it == engine);
    ensure!(has_engine, Missing(format!("fio has no {engine} engine")));

    let load = format!(
        "--name=peer --ioengine={engine} --rw=rand{} --bs={BLOCK_BYTES} --iodepth={depth} \
         --time_based --runtime={}ms --ramp_time={}ms --norandommap --output-format=json",
        kind.name(),
        rig.duration.as_millis(),
        rig.warmup().as_millis(),
    );
    let mut fio = Command::new("fio");
    fio.envs(variables.iter().copied());
    let printed = Process::spawn(fio.args(load.split(' ')).args(flags)).wait().exited(0).stdout;
    // The NBD engine announces its connection before the result.
    let mut result: Value = serde_json::from_str(printed.trim_start_matches(|it| it != '{'))?;
    Ok(Outcome(result["jobs"][0][kind.name()].take()))
}
