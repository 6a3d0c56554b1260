//! Writes the manual pages and completions. It is a program of its own so that a package for
//! another architecture can be built without running that architecture's code.

#![forbid(unsafe_code)]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::{Command, Parser};
use clap_complete::Shell;
use zcstore_cli::{VERSION, exit_status};

/// Writes the four programs' manual pages and shell completions.
#[derive(Debug, Parser)]
struct Flags {
    /// The folder to fill, laid out as Debian's /usr/share
    share: PathBuf,
}

fn main() -> ExitCode {
    let Flags { share } = Flags::parse();
    let programs = [
        zcstore::command_line(),
        target_rdma::command_line(),
        comch_to_rdma::command_line(),
        initiator_comch::command_line(),
    ];
    let written = programs.into_iter().try_for_each(|program| write(program, &share));
    exit_status(written.with_context(|| format!("cannot write under {}", share.display())))
}

fn write(program: Command, share: &Path) -> std::io::Result<()> {
    // The full version line would describe this program's build, not the packaged one.
    let mut program = program.version(VERSION);
    let name = program.get_name().to_owned();

    let pages = share.join("man/man1");
    fs::create_dir_all(&pages)?;
    clap_mangen::generate_to(program.clone(), pages)?;

    for (shell, folder, file) in [
        (Shell::Bash, "bash-completion/completions", name.clone()),
        (Shell::Zsh, "zsh/vendor-completions", format!("_{name}")),
        (Shell::Fish, "fish/vendor_completions.d", format!("{name}.fish")),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut program, &name, &mut script);
        let folder = share.join(folder);
        fs::create_dir_all(&folder)?;
        fs::write(folder.join(file), script)?;
    }
    Ok(())
}
