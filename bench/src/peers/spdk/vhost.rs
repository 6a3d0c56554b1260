//! SPDK's vhost target, on its own memory or on a volume across NVMe/TCP.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::nvmf::{self, Fabric, SUBSYSTEM};
use super::{
    Program, Server, client_mebibytes, has_huge_pages, malloc_bdev, server_mebibytes, subsystem,
};
use crate::load::Load;
use crate::peers::{Missing, virtio};
use crate::rig::Rig;

pub struct Vhost {
    server: Server,
    _target: Option<nvmf::Target>,
}

impl Vhost {
    /// On a malloc bdev, and on the target's core.
    pub fn local(rig: &Rig, load: Load) -> Result<Self> {
        let program = program(rig, load, server_mebibytes(&load))?;
        let server = serve(program, rig.target_cpu, vec![malloc_bdev(&load)], "volume")?;
        Ok(Self { server, _target: None })
    }

    /// On the host's core, with SPDK's NVMe/TCP target on the other.
    pub fn remote(rig: &Rig, load: Load) -> Result<Self> {
        let program = program(rig, load, client_mebibytes(&load) - (virtio::RAM_BYTES >> 20))?;
        let target = nvmf::Target::start(rig, Fabric::Tcp, load)?;
        let mut controller = target.address.clone();
        controller["name"] = "remote".into();
        controller["subnqn"] = SUBSYSTEM.into();
        // Requests use the guest's buffers, so these pools would only take up huge pages.
        let pools = json!({ "small_pool_count": 2048, "large_pool_count": 256 });
        let subsystems = vec![
            subsystem("iobuf", &[("iobuf_set_options", pools)]),
            subsystem("bdev", &[("bdev_nvme_attach_controller", controller)]),
        ];
        let server = serve(program, rig.host_cpu, subsystems, "remoten1")?;
        Ok(Self { server, _target: Some(target) })
    }

    pub fn socket(&self) -> PathBuf {
        self.server.folder.path().join("socket")
    }
}

fn program(rig: &Rig, load: Load, mebibytes: usize) -> Result<Program> {
    let mut program = Program::new(rig, "vhost", mebibytes, true)?;
    ensure!(has_huge_pages(&load), Missing("its vhost target needs huge pages".into()));
    program.command.arg("-S").arg(program.folder.path());
    Ok(program)
}

fn serve(program: Program, cpu: usize, mut subsystems: Vec<Value>, bdev: &str) -> Result<Server> {
    let controller = json!({ "ctrlr": "socket", "dev_name": bdev });
    subsystems.push(subsystem("vhost_blk", &[("vhost_create_blk_controller", controller)]));
    program.serve(cpu, &subsystems, "binding succeeded")
}
