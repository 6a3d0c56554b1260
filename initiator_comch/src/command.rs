//! The benchmark from start to end: set-up, data path, teardown.

use std::ffi::OsString;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, bail};
use clap::CommandFactory;
use serde::Serialize;
use zcstore_cli::{
    Invocation, NO_DOCA, OutputFormat, Release, Usage, run_program, stats, stop_on_signal,
};
use zcstore_client::{Access, Buffer, Connection};
use zcstore_client_flags::{blame_flags, note_cpus};

use crate::expected::Expected;
use crate::flags::{Flags, Strategy};
use crate::report::Report;
use crate::sweep::Sweep;
use crate::tally::Tally;
use crate::workload::{self, Workload};

/// The command line, for manual pages and completions.
pub fn command_line() -> clap::Command {
    Flags::command()
}

/// Runs the benchmark as a program with these arguments.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    run_program(arguments, |flags, invocation| run(&flags, invocation))
}

fn run(flags: &Flags, invocation: &Invocation) -> anyhow::Result<()> {
    let release = invocation.release;
    if flags.output_format == OutputFormat::Text {
        invocation.announce();
    }
    flags.common.start_logging();
    workload::check(flags, release)?;
    let connection = connect(flags)?;
    let volume = connection.geometry();
    // A point that does not fit the volume is refused before any has run.
    let fit = |point| Workload::new(flags, point, volume, release);
    let workloads = flags.points().into_iter().map(fit).collect::<Result<Vec<_>, _>>()?;
    let compares = flags.execution_strategy.is_some_and(Strategy::compares);
    let expected = compares
        .then(|| Expected::new(flags.storage_plain_content.as_deref(), volume.capacity))
        .transpose()?;
    if flags.is_sweep() {
        return sweep(flags, connection, &workloads, expected.as_ref());
    }
    let workload = &workloads[0];
    let buffers = lend(&connection, workload)?;

    // Until here there is nothing to drain or report, and a signal just ends the process.
    let interrupt = stop_on_signal()?;
    let tally = crate::run::run(&connection, workload, expected.as_ref(), buffers, &interrupt)?;
    let report = Report::new(workload, &tally, connection.transport(), interrupt.is_requested());
    print(&report, flags.output_format, release == Release::Doca3 && tally.errors > 0)
        .context("cannot print the results")?;

    close(connection, tally)
}

/// Each point has a connection of its own, since only closing one gives back its queues and memory.
fn sweep(
    flags: &Flags,
    first: Connection,
    workloads: &[Workload],
    expected: Option<&Expected>,
) -> anyhow::Result<()> {
    let plot = flags.plot.as_deref().map(create_plot).transpose()?;
    let interrupt = stop_on_signal()?;
    let transport = first.transport().to_owned();
    let (mut first, mut points) = (Some(first), Vec::new());
    let outcome = workloads.iter().try_for_each(|workload| {
        if interrupt.is_requested() && first.is_none() {
            return Ok(());
        }
        log::info!("point {} of {}", points.len() + 1, workloads.len());
        let connection = first.take().map_or_else(|| connect(flags), Ok)?;
        let buffers = lend(&connection, workload)?;
        let tally = crate::run::run(&connection, workload, expected, buffers, &interrupt)?;
        points.push(Report::new(workload, &tally, &transport, interrupt.is_requested()));
        close(connection, tally)
    });

    // The points before a failure stand.
    let sweep = Sweep { points: &points, interrupted: interrupt.is_requested() };
    print(&sweep, flags.output_format, false).context("cannot print the results")?;
    if let Some(mut file) = plot {
        file.write_all(sweep.plot().to_string().as_bytes()).context("cannot write the plot")?;
    }
    outcome
}

fn create_plot(path: &Path) -> Result<File, Usage> {
    File::create(path).map_err(|error| Usage::new(format!("--plot {}: {error}", path.display())))
}

fn lend(connection: &Connection, workload: &Workload) -> anyhow::Result<Vec<Buffer>> {
    let count = workload.workers.saturating_mul(workload.buffers_per_worker);
    connection.lend(count, workload.buffer_size as usize).map_err(blame_flags)
}

fn close(connection: Connection, tally: Tally) -> anyhow::Result<()> {
    let closed = connection.close();
    if let Some(error) = tally.first_error {
        bail!(error);
    }
    // Every request has completed, so the results stand.
    if let Err(error) = closed {
        log::warn!("teardown: {error}");
    }
    Ok(())
}

/// With `only_verdict`, text is what DOCA 3.3 prints for a failed run.
fn print(
    report: &(impl Display + Serialize),
    format: OutputFormat,
    only_verdict: bool,
) -> io::Result<()> {
    match format {
        OutputFormat::Text if only_verdict => {
            writeln!(io::stderr(), "{0}\n| Test failed!!\n{0}", stats::RULE)
        }
        OutputFormat::Text => writeln!(io::stdout(), "{report}"),
        OutputFormat::Json => writeln!(io::stdout(), "{}", serde_json::to_string_pretty(report)?),
    }
}

fn connect(flags: &Flags) -> anyhow::Result<Connection> {
    let mut options = flags.client.options(&flags.common.fabric, flags.common.control_timeout)?;
    let wants_doca = flags.common.fabric.named().is_some_and(|named| named.name() == "doca");
    if wants_doca && !cfg!(feature = "doca") {
        bail!(Usage::new(NO_DOCA));
    }
    note_cpus(&mut options, flags.common.cpus());
    options.allow_scratch = true;
    if flags.read_percent() == 100 {
        options.access = Access::ReadOnly;
    }
    let connection = Connection::open(&options).map_err(blame_flags)?;

    let transport = connection.transport();
    if let Some(named) = flags.common.fabric.named().filter(|named| named.name() != transport) {
        bail!(
            "--transport {named} was asked for, but the relay uses {transport}; start the relay with it"
        );
    }
    if options.direct.is_none() {
        log::info!("connected on channel '{}', transport {transport}", options.channel);
    }
    Ok(connection)
}
