//! Copying out a large volume that holds little, against `nbdcopy` from nbdkit on the same file.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::Result;
use zcstore_harness::{Deployment, Process, Wire, noise};

use crate::peers::{nbdkit, require};
use crate::rig::Rig;

const CAPACITY: u64 = 20 << 30;
/// Spread evenly, and 1 MiB each.
const PIECES: u64 = 128;

pub fn run(rig: &mut Rig, folder: &Path) -> Result<()> {
    let folder = tempfile::Builder::new().prefix("zcstore-bench-").tempdir_in(folder)?;
    let [image, copy, socket] = ["image", "copy", "socket"].map(|it| folder.path().join(it));
    let file = std::fs::File::create(&image)?;
    file.set_len(CAPACITY)?;
    (0..PIECES)
        .try_for_each(|it| file.write_all_at(&noise(it, 1 << 20), it * (CAPACITY / PIECES)))?;
    file.sync_all()?;
    let uri = nbdkit::uri(&socket);

    // Each copy ends on the disk, as `get`'s must before it takes its name.
    let seconds = |command: &mut Command| {
        let start = Instant::now();
        Process::spawn(command.arg(&copy)).wait().exited(0);
        std::fs::File::open(&copy)?.sync_all()?;
        let time = start.elapsed().as_secs_f64();
        std::fs::remove_file(&copy)?;
        anyhow::Ok(time)
    };
    let tool = |line: &str| {
        let mut words = line.split(' ');
        let program = words.next().unwrap_or_default();
        require(program)?;
        seconds(Command::new(program).args(words).arg(&uri))
    };
    let mut peer = |_: &Rig| {
        // The target reads from the disk, so nbdkit must too.
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?;
        let _server = nbdkit::serve_file(&socket, &image)?;
        let time = tool("nbdcopy");
        std::fs::remove_file(&socket)?;
        time
    };
    let qemu_img = Some("qemu-img convert -f raw -O raw");
    let qemu_img_read_only = "qemu-img, from a read-only export";
    for (name, line) in [
        (qemu_img_read_only, qemu_img),
        ("nbdcopy", Some("nbdcopy")),
        ("qemu-img", qemu_img),
        ("zcstore get", None),
    ] {
        let mut ours = |rig: &Rig| {
            let servers = Deployment::of(
                &rig.programs,
                Wire::Shm,
                &format!("--backing-file {}", image.display()),
                "",
            );
            let client = |command| {
                rig.programs.command(
                    "zcstore",
                    &format!("{command} --command-channel-name {}", servers.channel),
                )
            };
            let Some(line) = line else { return seconds(&mut client("get")) };
            let mut export = Process::spawn(
                client(if name == qemu_img_read_only { "nbd --read-only" } else { "nbd" })
                    .arg("--socket")
                    .arg(&socket),
            );
            export.prints("ready");
            let time = tool(line);
            export.stop();
            time
        };
        rig.compare(
            &format!("sparse copy of 20 GiB with 128 MiB of data, by {name}"),
            "s",
            &mut ours,
            ("nbdcopy from nbdkit", &mut peer),
        )?;
    }
    Ok(())
}
