//! perftest's bare RDMA rate, for the operation that serves our request: a WRITE for a read, and a
//! READ for a write. It sends no requests and no replies.

use std::process::Command;

use anyhow::{Context, Result};
use zcstore_harness::{Process, Wire, wait_for};
use zcstore_verbs::inventory::Inventory;

use crate::load::{BLOCK_BYTES, Kind};
use crate::rig::Rig;

/// Work requests in each post, as in our own chains.
const POST_LIST: usize = 16;

pub fn iops(rig: &Rig, kind: Kind, depth: usize) -> Result<f64> {
    let program = match kind {
        Kind::Read => "ib_write_bw",
        Kind::Write => "ib_read_bw",
    };
    super::require(program)?;
    let device = Inventory::default().find(Wire::Verbs.device().as_deref())?;
    let port = device.port(None, None)?;
    let best = port.gids.iter().max_by_key(|gid| (gid.kind, gid.ip().is_ipv4()));
    let tcp_port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    // It takes whole seconds, and leaves out a margin at each end.
    let seconds = rig.duration.as_secs().max(1) + 2;
    let flags = format!(
        "-d {} -i {} -x {} -p {tcp_port} -s {BLOCK_BYTES} -t {depth} -l {POST_LIST} -Q {POST_LIST} \
         -D {seconds} -f 1 -F",
        device.name,
        port.number,
        best.context("the port has no GID")?.index,
    );
    let start = |cpu: usize, peer: &[&str]| {
        let mut command = Command::new("taskset");
        Process::spawn(
            command.args(["-c", &cpu.to_string(), program]).args(flags.split(' ')).args(peer),
        )
    };

    let server = start(rig.host_cpu, &[]);
    let listening = format!(":{tcp_port:04X} 00000000:0000 0A");
    wait_for("perftest to listen", || {
        server.proc_file("net/tcp").contains(&listening).then_some(())
    });
    let printed = start(rig.target_cpu, &["127.0.0.1"]).wait().exited(0).stdout;
    // The row starts with the size, and its fourth column is the mean in MiB/s.
    let row = printed.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let row = row.into_iter().find(|row| row.len() == 5 && row[0] == BLOCK_BYTES.to_string());
    let mebibytes: f64 = row.with_context(|| format!("no result in: {printed}"))?[3].parse()?;
    Ok(mebibytes * f64::from(1 << 20) / BLOCK_BYTES as f64)
}
