//! From a program's name and arguments to its flags, and from its result to its exit status.

use std::ffi::OsString;
use std::fmt::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{ArgMatches, Command, Parser};

use crate::process::exit_status_as;
use crate::{Release, VERSION, flag_file, say};

/// How a program was started.
#[derive(Debug)]
pub struct Invocation {
    /// What its name selects.
    pub release: Release,
    banner: String,
}

impl Invocation {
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
    let mut arguments: Vec<_> = arguments.into_iter().collect();
    let (command, release) = match arguments.first().and_then(|it| Release::named_by(it)) {
        Some((name, release)) => (release.set_defaults(F::command().name(name)), release),
        None => (F::command(), Release::Own),
    };
    let parse_and_run = || {
        let mut matches = command.clone().get_matches_from(&arguments);
        if let Some(path) = matches.get_one::<PathBuf>("json") {
            arguments.splice(1..1, flag_file::arguments(path, &command, &matches)?);
            matches = command.clone().get_matches_from(&arguments);
        }
        let invocation = Invocation { release, banner: banner(&command, &matches) };
        run(F::from_arg_matches(&matches)?, &invocation)
    };
    exit_status_as(if release.is_nvidia() { "EXCEPTION" } else { "error" }, parse_and_run())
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
