//! `zcstore demo --pool`: from an empty folder to a cloned disk, by the commands that a user would type.

use std::fs;
use std::io::{self, Write};
use std::process::Command;

use anyhow::{Context, ensure};

use crate::child::{Child, Role};

const IMAGE_BYTES: usize = 16 << 20;
const COMMANDS: [&str; 7] = [
    "volume create vms/base --from image.raw",
    "snapshot create vms/base@v1",
    "volume create vms/web --from vms/base@v1 --size 64M",
    "volume list",
    "snapshot remove vms/base@v1",
    "volume remove vms/base",
    "get copy.raw --volume vms/web",
];

pub fn run(
    target_flags: &[&str],
    client_flags: &[&str],
    is_wanted: &dyn Fn() -> bool,
) -> anyhow::Result<()> {
    let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
    let mut image = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(IMAGE_BYTES));
    fs::write(folder.path().join("image.raw"), &image)?;
    fs::create_dir(folder.path().join("vms"))?;

    let [pool, state] = [("--pool=vms=", "vms"), ("--state-dir=", "state")]
        .map(|(flag, name)| format!("{flag}{}", folder.path().join(name).display()));
    let mut target =
        Child::start(Role::Target, &[target_flags, &[&pool, &state, "--volatile"]].concat())?;
    let address = target.ready("listening on")?;
    writeln!(io::stdout(), "$ mkdir vms && target_rdma --pool vms=vms &\nlistening on {address}")?;

    for words in COMMANDS {
        writeln!(io::stdout(), "\n$ zcstore {words} --target {address}")?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(words.split(' ')).args(["--target", &address]).args(client_flags);
        let status = command.current_dir(&folder).status()?;
        ensure!(is_wanted(), "the demo was interrupted");
        ensure!(status.success(), "the command failed ({status})");
    }
    let copy = fs::read(folder.path().join("copy.raw"))?;
    image.resize(copy.len().max(IMAGE_BYTES), 0);
    ensure!(copy == image, "the clone does not hold the image's data");
    Ok(writeln!(io::stdout(), "\nThe clone holds the image's data, although its source is gone.")?)
}
