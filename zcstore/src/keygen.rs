//! `zcstore keygen`: a new key for a target and its relays.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;

use anyhow::{Context, bail};
use clap::Args;
use zcstore_cli::say;
use zcstore_transport::link::Key;

const OWNER_ONLY: u32 = 0o600;

const EXAMPLE: &str = "\
Example:
  zcstore keygen zcstore.key";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLE)]
pub struct Flags {
    /// The key file to create; it must not exist yet, and only its owner will be able to read it
    file: PathBuf,
}

pub fn run(Flags { file: path }: &Flags) -> anyhow::Result<()> {
    let (key, name) = (Key::generate()?, path.display());
    let file = match File::options().write(true).create_new(true).mode(OWNER_ONLY).open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{name} exists, and may be a key in use; remove it, or choose another name")
        }
        file => file.with_context(|| format!("cannot create {name}"))?,
    };
    let written = write(file, &key).inspect_err(|_| _ = fs::remove_file(path));
    written.with_context(|| format!("cannot write {name}"))?;
    say(format_args!("wrote {} to {name}; give it to both ends as --psk-file", key.name()));
    Ok(())
}

fn write(mut file: File, key: &Key) -> io::Result<()> {
    // The umask may have taken away more.
    file.set_permissions(Permissions::from_mode(OWNER_ONLY))?;
    file.write_all(key.file_text().as_bytes())?;
    file.sync_all()
}
