//! From a program's name and arguments to its flags, and from its result to its exit status.

use std::ffi::OsString;
use std::fmt::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{ArgMatches, Command, Parser};

use crate::process::exit_status_as;
use crate::{Release, Usage, VERSION, flag_file, say};

/// How a program was started.
#[derive(Clone, Debug)]
pub struct Invocation {
    /// What its name selects.
    pub release: Release,
    banner: String,
    command: Command,
    /// Without those of a flag file.
    arguments: Vec<OsString>,
}

impl Invocation {
    /// The flags as they are now, which differ only if the file of `--json` has been edited.
    pub fn read_flags_again<F: Parser>(&self) -> anyhow::Result<F> {
        let matches = parse(&self.command, self.arguments.clone())?.map_err(Usage::new)?;
        Ok(F::from_arg_matches(&matches)?)
    }

    /// Under NVIDIA's names, prints the name, version and settings that its programs open with.
    pub fn announce(&self) {
        if self.release.is_nvidia() {
            say(&self.banner);
        }
    }
}

/// Runs a role whose flags include [`CommonFlags`](crate::CommonFlags).
pub fn run_program<F: Parser>(
    arguments: impl IntoIterator<Item = OsString>,
    run: impl FnOnce(F, &Invocation) -> anyhow::Result<()>,
) -> ExitCode {
    zcstore_os::disk::survive_file_size_limit();
    let arguments: Vec<_> = arguments.into_iter().collect();
    let (command, release) = match arguments.first().and_then(|it| Release::named_by(it)) {
        Some((name, release)) => (release.set_defaults(F::command().name(name)), release),
        None => (F::command(), Release::Own),
    };
    let parse_and_run = || {
        let matches = parse(&command, arguments.clone())?.unwrap_or_else(|error| error.exit());
        let invocation =
            Invocation { release, banner: banner(&command, &matches), command, arguments };
        run(F::from_arg_matches(&matches)?, &invocation)
    };
    exit_status_as(if release.is_nvidia() { "EXCEPTION" } else { "error" }, parse_and_run())
}

/// The outer error is a flag file's, and the inner one is the parser's own.
fn parse(
    command: &Command,
    mut arguments: Vec<OsString>,
) -> Result<Result<ArgMatches, clap::Error>, Usage> {
    let typed = command.clone().try_get_matches_from(&arguments);
    let Some((typed, path)) =
        typed.iter().find_map(|it| Some((it, it.get_one::<PathBuf>("json")?)))
    else {
        return Ok(typed);
    };
    arguments.splice(1..1, flag_file::arguments(path, command, typed)?);
    Ok(command.clone().try_get_matches_from(&arguments))
}

fn banner(command: &Command, matches: &ArgMatches) -> String {
    let mut banner = format!("{}: v{VERSION}\n{{\n", command.get_name());
    for flag in command.get_arguments() {
        if let (Some(name), Some(values)) =
            (flag.get_long(), matches.get_raw(flag.get_id().as_str()))
        {
            let values: Vec<_> = values.map(|value| value.to_string_lossy()).collect();
            let _ = writeln!(banner, "\t{name} : {}", values.join(", "));
        }
    }
    banner + "}"
}
