//! Runs a throw-away cluster on loopback, in an empty folder, until this program is ended.

use std::path::PathBuf;

use anyhow::Context;
use zcstore_local_ceph::Cluster;

fn main() -> anyhow::Result<()> {
    let folder = PathBuf::from(std::env::args_os().nth(1).context("usage: local_ceph FOLDER")?);
    let cluster = Cluster::start(&folder, "127.0.0.1", "")?;
    println!("ready, with CEPH_CONF={}", cluster.configuration().display());
    loop {
        std::thread::park();
    }
}
