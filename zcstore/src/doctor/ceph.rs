//! Whether a target here could serve images on Ceph.

use std::io::{self, Write};
use std::sync::mpsc;
use std::time::Duration;

use clap::Args;
use target_rdma::CephFlags;
use zcstore_cli::units::format_size;
use zcstore_os::spawn_thread;
use zcstore_rbd::ImageName;
use zcstore_volume::RbdRequest;

/// librbd waits without end for a pool that has too few OSDs.
const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, Args)]
#[group(skip)]
pub struct Flags {
    /// Check that a target here could serve this Ceph image, and exit with status 1 if not; may be
    /// repeated
    #[arg(long, value_name = "POOL/IMAGE[@SNAPSHOT]")]
    rbd: Vec<ImageName>,

    #[command(flatten)]
    cluster: CephFlags,
}

/// Returns the images that cannot be served.
pub fn examine(flags: &Flags, report: &mut impl Write) -> io::Result<Vec<String>> {
    writeln!(
        report,
        "Ceph: {}",
        zcstore_rbd::version().map_or_else(|it| it.to_string(), |it| format!("librbd {it}"))
    )?;
    let mut unusable = Vec::new();
    for name in &flags.rbd {
        match probe(RbdRequest {
            name: name.clone(),
            login: flags.cluster.login(),
            block_size: 4096,
            is_raw: false,
        }) {
            Ok((bytes, true)) => writeln!(report, "  {name} ok, {}", format_size(bytes))?,
            Ok((bytes, false)) => writeln!(
                report,
                "  {name} ok, {}, only for reading: it is a snapshot, or lacks exclusive-lock",
                format_size(bytes)
            )?,
            Err(why) => {
                writeln!(report, "  {name} unusable\n         {why}")?;
                unusable.push(name.to_string());
            }
        }
    }
    Ok(unusable)
}

fn probe(request: RbdRequest) -> anyhow::Result<(u64, bool)> {
    let (tell, told) = mpsc::channel();
    spawn_thread("probe", move || drop(tell.send(request.probe())))?;
    Ok(told.recv_timeout(TIMEOUT).unwrap_or(Err(zcstore_rbd::Error::NoAnswer(TIMEOUT)))?)
}
