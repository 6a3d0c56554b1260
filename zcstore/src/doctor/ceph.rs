//! Whether a target here could serve images on Ceph.

use std::io::{self, Write};

use clap::Args;
use target_rdma::CephFlags;
use zcstore_cli::units::format_size;
use zcstore_rbd::ImageName;
use zcstore_volume::RbdRequest;

#[derive(Debug, Args)]
#[group(skip)]
pub struct Flags {
    /// Check that a target here could serve this Ceph image, and exit with status 1 if not; may be
    /// repeated
    #[arg(long, value_name = "POOL/IMAGE[@SNAPSHOT]")]
    rbd: Vec<ImageName>,

    /// Check the image as a target with this flag would, which serves its bytes as they are
    #[arg(long, requires = "rbd", value_parser = ["raw"])]
    format: Option<String>,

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
        let (login, is_raw) = (flags.cluster.login(), flags.format.is_some());
        match (RbdRequest { name: name.clone(), login, block_size: 4096, is_raw }).check() {
            Ok(found) => {
                let limit = found.why_read_only.map(|why| format!(", only for reading: {why}"));
                writeln!(
                    report,
                    "  {name} ok, {}{}",
                    format_size(found.bytes),
                    limit.unwrap_or_default()
                )?
            }
            Err(why) => {
                writeln!(report, "  {name} unusable\n         {why}")?;
                unusable.push(name.to_string());
            }
        }
    }
    Ok(unusable)
}
