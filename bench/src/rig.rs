//! Runs the two sides of a comparison in turn, on the same two cores.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::Value;
use tempfile::NamedTempFile;
use zcstore_harness::{Deployment, Process, Programs, Wire};
use zcstore_os::host;

use crate::load::{Load, Mix};
use crate::report::{Row, Samples};

pub struct Rig {
    /// The target's core, and the one that relay and initiator share.
    pub target_cpu: usize,
    pub host_cpu: usize,
    pub duration: Duration,
    pub rows: Vec<Row>,
    pub rounds: u32,
    /// Whose programs the next run starts.
    pub programs: Programs,
    /// A built SPDK tree.
    pub spdk: Option<PathBuf>,
    only: Vec<String>,
}

/// A peer cannot run here. It is shown as missing, and the benchmark goes on.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Missing(pub String);

/// What one side has achieved, and how much processor time its server took for that.
pub struct Throughput {
    pub iops: f64,
    pub cores: f64,
}

impl Throughput {
    pub fn microseconds_a_request(&self) -> f64 {
        self.cores / self.iops * 1e6
    }
}

/// The share of a core that all the threads of a process use while nothing is asked of it.
pub fn idle_percent(rig: &Rig, process: &Process) -> f64 {
    let (start, before) = (Instant::now(), process.cpu_seconds());
    std::thread::sleep(5 * rig.duration);
    100.0 * (process.cpu_seconds() - before) / start.elapsed().as_secs_f64()
}

/// Also returns how many cores `server` has kept busy meanwhile, on average.
pub fn cores_used<T>(server: &Process, work: impl FnOnce() -> T) -> (T, f64) {
    let (start, before) = (Instant::now(), server.total_cpu_seconds());
    let result = work();
    (result, (server.total_cpu_seconds() - before) / start.elapsed().as_secs_f64())
}

/// How long a command takes to succeed.
pub fn milliseconds(command: &mut Command) -> f64 {
    let start = Instant::now();
    Process::spawn(command).wait().exited(0);
    start.elapsed().as_secs_f64() * 1e3
}

/// One run of one side, giving one figure.
pub type Run<'a> = &'a mut dyn FnMut(&Rig) -> Result<f64>;

impl Rig {
    pub fn new(rounds: u32, duration: Duration, only: Vec<String>) -> Result<Self> {
        let [host_cpu, .., target_cpu] = host::allowed_cpus()?[..] else {
            bail!("the benchmark needs two CPUs");
        };
        let programs = Programs::Current;
        Ok(Self {
            target_cpu,
            host_cpu,
            duration,
            rows: Vec::new(),
            rounds,
            programs,
            spdk: None,
            only,
        })
    }

    /// Whether `--only` lets a row of this name run.
    pub fn wants(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|pattern| contains(name, pattern))
    }

    /// It is also shown at once, so that a failure later in a long run does not lose it.
    pub fn add(&mut self, row: Row) {
        eprint!("{row}");
        self.rows.push(row);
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
        let title = format!("{measure}, against {name}");
        if !self.wants(&title) {
            return Ok(());
        }
        eprintln!("{title}");
        let (mut zcstore, mut theirs) = (Samples::default(), Samples::default());
        for _ in 0..self.rounds {
            match peer(self) {
                Err(error) if error.is::<Missing>() => {
                    let alone = match ours(self) {
                        // What is missing is a client that both sides need.
                        Err(error) if error.is::<Missing>() => Samples::default(),
                        figure => Samples(vec![figure?]),
                    };
                    self.add(Row::missing(measure, unit, alone, name, error));
                    return Ok(());
                }
                figure => theirs.0.push(figure?),
            }
            zcstore.0.push(ours(self)?);
        }
        self.add(Row::new(measure, unit, zcstore, Some((name, theirs))));
        Ok(())
    }

    /// The same for two sides that give their IOPS. At depth 1 the row has the time for each request.
    pub fn compare_rates(
        &mut self,
        subject: &str,
        load: Load,
        ours: impl Fn(&Rig) -> Result<f64>,
        (name, peer): (&str, impl Fn(&Rig) -> Result<f64>),
    ) -> Result<()> {
        let (suffix, unit, convert): (_, _, fn(f64) -> f64) = match load.depth {
            1 => (", mean latency", "us", |iops| 1e6 / iops),
            _ => ("", "k IOPS", |iops| iops / 1e3),
        };
        self.compare(
            &format!("{subject} {load}{suffix}"),
            unit,
            &mut |rig| ours(rig).map(convert),
            (name, &mut |rig| peer(rig).map(convert)),
        )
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
            self.add(Row::new(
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
            self.add(Row::new(measure, unit, samples, None));
        }
        Ok(())
    }

    /// A fresh relay, and a fresh target with a volume in memory.
    pub fn deploy(&self, wire: Wire, capacity: usize, pinned: bool) -> Deployment {
        let (target, relay) =
            (self.target_flags(capacity, pinned), cpu_flag(pinned, self.host_cpu));
        Deployment::of(&self.programs, wire, &target, &relay)
    }

    /// A target's flags for a volume in memory.
    pub fn target_flags(&self, capacity: usize, pinned: bool) -> String {
        // Release 1f41fcf has no --memory, and lets an export write its default volume.
        let volume = if self.programs == Programs::Current { "--memory" } else { "--capacity" };
        format!("{volume} {capacity} {}", cpu_flag(pinned, self.target_cpu))
    }

    /// The initiator's flags for a random load.
    pub fn load(&self, mix: impl Into<Mix>, depth: usize, pinned: bool) -> String {
        let operation = match mix.into() {
            Mix::Only(kind) => kind.name().into(),
            Mix::Mixed => format!("mixed --read-percent {}", Mix::READ_PERCENT),
        };
        format!(
            "--operation {operation} --pattern random --queue-depth {depth} --duration {}us \
             --warmup {}us --allow-overwrite {}",
            self.duration.as_micros(),
            self.warmup().as_micros(),
            cpu_flag(pinned, self.host_cpu),
        )
    }
}

/// Whether `text` contains `pattern`, in which a `*` stands for any text.
fn contains(text: &str, pattern: &str) -> bool {
    pattern.split('*').try_fold(text, |rest, part| Some(rest.split_once(part)?.1)).is_some()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_of_a_pattern_must_come_in_order() {
        let title = "vm direct read, depth 64, against SPDK";
        assert!(contains(title, "direct read") && contains(title, "vm*depth 64*SPDK"));
        assert!(!contains(title, "SPDK*vm") && !contains(title, "vm read"));
    }
}
