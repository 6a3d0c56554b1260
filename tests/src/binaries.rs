//! The real programs, as cargo builds them from the present source.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

static BUILT: LazyLock<HashMap<String, PathBuf>> = LazyLock::new(build);

/// The path of one of the four programs or of an example, optimised if this code is.
pub fn binary(name: &str) -> PathBuf {
    // A guest runs tests that were built outside it, by a script that has just built these too.
    match std::env::var_os("ZCSTORE_TEST_BINARIES") {
        Some(folder) => Path::new(&folder).join(name),
        None => BUILT[name].clone(),
    }
}

/// Whose programs to run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Programs {
    /// Those of the present source.
    Current,
    /// Those in a folder, such as an earlier release's.
    In(PathBuf),
}

impl Programs {
    /// The path of one of them.
    pub fn path(&self, name: &str) -> PathBuf {
        match self {
            Self::Current => binary(name),
            Self::In(folder) => folder.join(name),
        }
    }

    /// A command for one of them. Flags are given as on a command line, without quoting.
    pub fn command(&self, name: &str, flags: &str) -> Command {
        let mut command = Command::new(self.path(name));
        command.args(flags.split_whitespace());
        command
    }
}

/// Has `launcher`, such as `["taskset", "1"]`, run the program and arguments of `command`.
pub fn launched_by(launcher: &[&str], command: &Command) -> Command {
    let mut launched = Command::new(launcher[0]);
    launched.args(&launcher[1..]).arg(command.get_program()).args(command.get_args());
    launched
}

fn build() -> HashMap<String, PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    cargo.args(["build", "--workspace", "--bins", "--message-format=json-render-diagnostics"]);
    if cfg!(feature = "doca") {
        cargo.args(["--features", "doca"]);
    }
    // With the examples come the tests' own features, so the libraries are not built a second time.
    cargo.arg(if cfg!(debug_assertions) { "--examples" } else { "--release" });
    // Build scripts that watch what cargo tells a running test would otherwise run again.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let executable = |message: serde_json::Value| {
        Some((message["target"]["name"].as_str()?.into(), message["executable"].as_str()?.into()))
    };
    messages.map(Result::unwrap).filter_map(executable).collect()
}
