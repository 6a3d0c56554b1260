//! `--json`: a file's flags become arguments, except where the command line says otherwise.

mod read;

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};

use self::read::Value;
use crate::Usage;

/// Flags that mean nothing in a file.
const NOT_IN_FILES: [&str; 2] = ["json", "version"];

/// Conflicts that depend on a value, which clap cannot express: a flag, its values, and the flags
/// that those rule out.
const CLASHES: [(&str, &[&str], &[&str]); 4] = [
    ("transport", &["shm", "tcp"], &["device", "rdma-device", "ib-port", "gid-index"]),
    ("transport", &["shm", "tcp"], &["mtu", "traffic-class", "service-level"]),
    ("transport", &["shm", "tcp", "verbs"], &["representor"]),
    ("operation", &["read", "write"], &["read-percent"]),
];

/// A flag with its values, from either source.
struct Setting<'a> {
    flag: &'a Arg,
    values: Vec<String>,
}

impl Setting<'_> {
    fn name(&self) -> &str {
        self.flag.get_long().unwrap_or_default()
    }

    /// A conflict never cancels `--read-only`, since the volume would then be served writable.
    fn gives_way_to(&self, typed: &Self, command: &Command) -> bool {
        let is_conflict = self.rules_out(typed, command) || typed.rules_out(self, command);
        self.flag == typed.flag || (is_conflict && self.name() != "read-only")
    }

    fn rules_out(&self, other: &Self, command: &Command) -> bool {
        command.get_arg_conflicts_with(self.flag).contains(&other.flag)
            || CLASHES.iter().any(|(name, values, others)| {
                *name == self.name()
                    && self.values.iter().any(|value| values.contains(&&*value.to_lowercase()))
                    && others.contains(&other.name())
            })
    }
}

/// The arguments that the file at `path` adds to those that were `given`.
pub fn arguments(
    path: &Path,
    command: &Command,
    given: &ArgMatches,
) -> Result<Vec<OsString>, Usage> {
    convert(path, command, given)
        .map_err(|error| Usage::new(format!("--json {}: {error:#}", path.display())))
}

fn convert(path: &Path, command: &Command, given: &ArgMatches) -> anyhow::Result<Vec<OsString>> {
    let typed = typed(command, given);
    let (mut arguments, mut seen) = (Vec::new(), HashSet::new());
    for (key, value) in read::entries(path)? {
        let flag = find(command, &key)?;
        ensure!(seen.insert(flag.get_id()), "'{key}' is set twice; keep one");
        let (values, words) = match (value, flag.get_action().takes_values()) {
            (Value::Switch(false), false) => continue,
            (Value::Switch(true), false) => (Vec::new(), vec![format!("--{key}")]),
            // Taken for no flag, it would mean no key, or the default target or volume.
            (Value::Words(values), true) if values.is_empty() && key != "cpu" => {
                bail!("'{key}' is an empty list; give it a value, or leave it out")
            }
            (Value::Words(values), true) => {
                let words = values.iter().map(|value| format!("--{key}={value}")).collect();
                (values, words)
            }
            (Value::Switch(_), true) => bail!("'{key}' takes a value, not true or false"),
            (Value::Words(_), false) => bail!("'{key}' must be true or false, without quotes"),
        };
        let ours = Setting { flag, values };
        if !typed.iter().any(|typed| ours.gives_way_to(typed, command)) {
            arguments.extend(words.into_iter().map(OsString::from));
        }
    }
    // Parsed alone first, so that a bad value is blamed on the file.
    if let Err(error) = command.clone().no_binary_name(true).try_get_matches_from(&arguments) {
        let text = error.to_string();
        bail!("{}", text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default());
    }
    Ok(arguments)
}

fn typed<'a>(command: &'a Command, given: &ArgMatches) -> Vec<Setting<'a>> {
    let setting = |flag: &'a Arg| {
        let id = flag.get_id().as_str();
        let values = given.get_raw(id)?.map(|value| value.to_string_lossy().into()).collect();
        (given.value_source(id) == Some(ValueSource::CommandLine))
            .then_some(Setting { flag, values })
    };
    command.get_arguments().filter_map(setting).collect()
}

fn find<'a>(command: &'a Command, key: &str) -> anyhow::Result<&'a Arg> {
    let names = |flag: &'a Arg| flag.get_long_and_visible_aliases().unwrap_or_default();
    let found = command.get_arguments().find(|flag| names(flag).contains(&key));
    found.filter(|_| !NOT_IN_FILES.contains(&key)).with_context(|| {
        let known = command.get_arguments().flat_map(names);
        let known: Vec<_> = known.filter(|name| !NOT_IN_FILES.contains(name)).collect();
        format!("unknown key '{key}'; {} takes {}", command.get_name(), known.join(", "))
    })
}
