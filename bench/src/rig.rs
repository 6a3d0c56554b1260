//! Runs the two sides of a comparison in turn, on the same two cores.

use std::fmt;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::Value;
use tempfile::NamedTempFile;
use zcstore_cli::units::format_size;
use zcstore_harness::{Deployment, Process, Programs, Wire};
use zcstore_os::host;

use crate::report::{Row, Samples};

/// The size of every request, unless a measure says otherwise.
pub const BLOCK_BYTES: usize = 4096;

pub struct Rig {
    /// The target's core, and the one that relay and initiator share.
    pub target_cpu: usize,
    pub host_cpu: usize,
    pub duration: Duration,
    pub rows: Vec<Row>,
    pub rounds: u32,
    /// Whose programs the next run starts.
    pub programs: Programs,
    only: Vec<String>,
}

/// A peer cannot run here. It is shown as missing, and the benchmark goes on.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Missing(pub String);

/// What a load does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Read,
    Write,
}

impl Kind {
    pub const BOTH: [Self; 2] = [Self::Read, Self::Write];

    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
        }
    }
}

/// Random requests on a memory volume, the same for both sides.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub kind: Kind,
    pub depth: usize,
    /// In each request.
    pub bytes: usize,
    pub capacity: usize,
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, depth {}", self.kind.name(), self.depth)?;
        match self.bytes {
            BLOCK_BYTES => Ok(()),
            bytes => write!(f, ", {}", format_size(bytes as u64)),
        }
    }
}

/// What one side has achieved, and how much processor time its server took for that.
pub struct Throughput {
    pub iops: f64,
    pub cores: f64,
}

/// Also returns how many cores `server` has kept busy meanwhile, on average.
pub fn cores_used<T>(server: &Process, work: impl FnOnce() -> T) -> (T, f64) {
    let (start, before) = (Instant::now(), server.total_cpu_seconds());
    let result = work();
    (result, (server.total_cpu_seconds() - before) / start.elapsed().as_secs_f64())
}

/// One run of one side, giving one figure.
pub type Run<'a> = &'a mut dyn FnMut(&Rig) -> Result<f64>;

impl Rig {
    pub fn new(rounds: u32, duration: Duration, only: Vec<String>) -> Result<Self> {
        let [host_cpu, .., target_cpu] = host::allowed_cpus()?[..] else {
            bail!("the benchmark needs two CPUs");
        };
        let programs = Programs::Current;
        Ok(Self { target_cpu, host_cpu, duration, rows: Vec::new(), rounds, programs, only })
    }

    /// Whether `--only` lets a measure or a peer of this name run.
    pub fn wants(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|part| name.contains(part))
    }

    /// How long each side runs before it measures.
    pub fn warmup(&self) -> Duration {
        self.duration / 5
    }

    /// Measures zcstore and a peer in alternation.
    pub fn compare(
        &mut self,
        measure: &str,
        unit: &'static str,
        ours: Run,
        (name, peer): (&str, Run),
    ) -> Result<()> {
        if !self.wants(measure) && !self.wants(name) {
            return Ok(());
        }
        eprintln!("{measure}, against {name}");
        let (mut zcstore, mut theirs) = (Samples::default(), Samples::default());
        for _ in 0..self.rounds {
            match peer(self) {
                Err(error) if error.is::<Missing>() => {
                    let alone = match ours(self) {
                        // What is missing is a client that both sides need.
                        Err(error) if error.is::<Missing>() => Samples::default(),
                        figure => Samples(vec![figure?]),
                    };
                    self.rows.push(Row::missing(measure, unit, alone, name, error));
                    return Ok(());
                }
                figure => theirs.0.push(figure?),
            }
            zcstore.0.push(ours(self)?);
        }
        self.rows.push(Row::new(measure, unit, zcstore, Some((name, theirs))));
        Ok(())
    }

    /// Fills several rows from the same runs. Each has a measure, a unit and perhaps a peer, and
    /// each run gives our figure and the peer's for all of them.
    pub fn tabulate<const N: usize>(
        &mut self,
        rows: [(String, &'static str, Option<&str>); N],
        run: impl Fn(&Rig) -> Result<[(f64, f64); N]>,
    ) -> Result<()> {
        if !rows.iter().any(|(measure, ..)| self.wants(measure)) {
            return Ok(());
        }
        eprintln!("{}", rows[0].0);
        let runs: Vec<_> = (0..self.rounds).map(|_| run(self)).collect::<Result<_>>()?;
        for (index, (measure, unit, peer)) in rows.into_iter().enumerate() {
            let (ours, theirs) = runs.iter().map(|figures| figures[index]).unzip();
            self.rows.push(Row::new(
                &measure,
                unit,
                Samples(ours),
                peer.map(|name| (name, Samples(theirs))),
            ));
        }
        Ok(())
    }

    /// Records a figure that has no peer.
    pub fn record(&mut self, measure: &str, unit: &'static str, ours: Run) -> Result<()> {
        if self.wants(measure) {
            eprintln!("{measure}");
            let samples = Samples(vec![ours(self)?]);
            self.rows.push(Row::new(measure, unit, samples, None));
        }
        Ok(())
    }

    /// Fresh servers, so that each run gets its own luck with memory placement, as the peers do.
    pub fn deploy(&self, wire: Wire, capacity: usize, pinned: bool) -> Deployment {
        self.deploy_with(wire, capacity, pinned, "")
    }

    /// The same with more flags for both.
    fn deploy_with(&self, wire: Wire, capacity: usize, pinned: bool, both: &str) -> Deployment {
        // Release 1f41fcf has no --memory, and lets an export write its default volume.
        let volume = if self.programs == Programs::Current { "--memory" } else { "--capacity" };
        let target = format!("{volume} {capacity} {} {both}", cpu_flag(pinned, self.target_cpu));
        let relay = format!("{} {both}", cpu_flag(pinned, self.host_cpu));
        Deployment::of(&self.programs, wire, &target, &relay)
    }

    /// The initiator's JSON result.
    pub fn benchmark(&self, servers: &Deployment, flags: &str) -> Value {
        let flags =
            format!("--command-channel-name {} --output-format json {flags}", servers.channel);
        Process::spawn(&mut self.programs.command("initiator_comch", &flags))
            .wait()
            .exited(0)
            .json()
    }

    /// zcstore's rate on fresh servers, with every worker pinned.
    pub fn iops(&self, wire: Wire, load: Load) -> Result<f64> {
        self.iops_with(wire, load, "")
    }

    /// The same with more flags for both servers.
    pub fn iops_with(&self, wire: Wire, load: Load, both: &str) -> Result<f64> {
        let Load { kind, depth, bytes, capacity } = load;
        let flags = format!("{} --buffer-size {bytes}", self.load(kind, depth, true));
        figure(&self.benchmark(&self.deploy_with(wire, capacity, true, both), &flags), "/iops")
    }

    /// The initiator's flags for a random load.
    pub fn load(&self, kind: Kind, depth: usize, pinned: bool) -> String {
        format!(
            "--operation {} --pattern random --queue-depth {depth} --duration {}us --warmup {}us \
             --allow-overwrite {}",
            kind.name(),
            self.duration.as_micros(),
            self.warmup().as_micros(),
            cpu_flag(pinned, self.host_cpu),
        )
    }
}

pub fn cpu_flag(pinned: bool, cpu: usize) -> String {
    if pinned { format!("--cpu {cpu}") } else { String::new() }
}

/// A temporary file with every block written and on the disk, so that no read is of a hole.
pub fn random_file(folder: &Path, bytes: usize) -> Result<NamedTempFile> {
    let write = || -> Result<_> {
        let mut file = NamedTempFile::with_prefix_in("zcstore-bench-", folder)?;
        let mut chunk = vec![0; 1 << 20];
        for _ in 0..bytes.div_ceil(chunk.len()) {
            fastrand::Rng::new().fill(&mut chunk);
            file.write_all(&chunk)?;
        }
        file.as_file().sync_all()?;
        Ok(file)
    };
    write()
        .with_context(|| format!("cannot write in {}; choose another --folder", folder.display()))
}

/// A number in a JSON result.
pub fn figure(result: &Value, pointer: &str) -> Result<f64> {
    result.pointer(pointer).and_then(|it| it.as_f64()).with_context(|| format!("no {pointer}"))
}
