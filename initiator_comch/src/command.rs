//! The benchmark from start to end: set-up, data path, teardown.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, bail};
use clap::{CommandFactory, Parser};
use zcstore_cli::{Usage, exit_status, stop_on_signal};
use zcstore_client::{Connection, Error, Options};

use crate::flags::{Flags, OutputFormat};
use crate::report::Report;
use crate::workload::{self, Workload};

/// The command line, for manual pages and completions.
pub fn command_line() -> clap::Command {
    Flags::command()
}

/// Runs the benchmark as a program with these arguments.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    exit_status(run(&Flags::parse_from(arguments)))
}

fn run(flags: &Flags) -> anyhow::Result<()> {
    flags.common.start_logging();
    workload::check(flags)?;
    let connection = connect(flags)?;
    let workload = Workload::new(flags, connection.geometry())?;
    let buffers = connection
        .lend(workload.workers * workload.queue_depth, workload.buffer_size as usize)
        .map_err(blame_flags)?;

    // Until here there is nothing to drain or report, and a signal just ends the process.
    let interrupt = stop_on_signal()?;
    let tally = crate::run::run(&connection, &workload, buffers, &interrupt)?;
    let report = Report::new(&workload, &tally, connection.transport(), interrupt.is_requested());
    let printed = match flags.output_format {
        OutputFormat::Text => report.to_string(),
        OutputFormat::Json => serde_json::to_string_pretty(&report)?,
    };
    writeln!(io::stdout(), "{printed}").context("cannot print the results")?;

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

fn connect(flags: &Flags) -> anyhow::Result<Connection> {
    let mut options = Options::default();
    options.channel = flags.channel.name.to_string();
    options.volume.clone_from(&flags.volume);
    options.io_timeout = flags.io_timeout;
    options.control_timeout = flags.common.control_timeout;

    let substitution = flags.common.fabric.device.as_ref().map(|device| {
        format!("DOCA Comch is not built in, so --device {device} selects the software channel")
    });
    substitution.iter().for_each(|line| log::info!("{line}"));
    let connection = Connection::open(&options).map_err(|error| match &substitution {
        Some(line) => blame_flags(error).context(line.clone()),
        None => blame_flags(error),
    })?;

    let transport = connection.transport();
    if let Some(named) = flags.common.fabric.named().filter(|named| named.name() != transport) {
        bail!(
            "--transport {named} was asked for, but the relay uses {transport}; start the relay with it"
        );
    }
    log::info!("connected on channel '{}', transport {transport}", options.channel);
    Ok(connection)
}

/// An argument that the library refuses came from a flag.
fn blame_flags(error: Error) -> anyhow::Error {
    match error {
        Error::Invalid(what) => Usage::new(what).into(),
        error => error.into(),
    }
}
