//! From an empty folder to a cluster with its pools.

use std::fs;
use std::net::TcpListener;

use anyhow::{Context, Result, ensure};
use uuid::Uuid;
use zcstore_os::host;

use crate::{Cluster, OSDS};

/// What suits a cluster that shares one small machine with its clients, and lasts minutes.
const SETTINGS: &str = "\
ms_bind_msgr1 = false
admin_socket =
auth_allow_insecure_global_id_reclaim = false
mon_data_avail_crit = 1
mon_data_avail_warn = 1
mgr_initial_modules = status
mgr_stats_period = 1
mgr_tick_period = 1
osd_crush_chooseleaf_type = 0
osd_pool_default_pg_autoscale_mode = off
osd_memory_target = 1073741824
bluestore_block_create = true
bluestore_block_size = 4294967296
# A dead OSD's data is rebuilt after this many seconds. The usual time is ten minutes.
mon_osd_down_out_interval = 5
mon_osd_min_in_ratio = 0.3
";

impl Cluster {
    pub(crate) fn set_up(
        &mut self,
        monitors: &[&str],
        address: &str,
        settings: &str,
    ) -> Result<()> {
        let folder = self.folder.to_str().filter(|it| !it.contains([' ', '#', ';', '$', ',']));
        let folder = folder
            .context("Ceph cannot use a folder with a space or any of #;$, in its path")?
            .to_owned();
        for program in ["ceph-mon", "ceph-mgr", "ceph-osd", "rbd"] {
            self.run(program, ["--version"])?;
        }
        ensure!(fs::read_dir(&folder)?.next().is_none(), "{folder} is not empty");
        let addresses = free_addresses(address, monitors.len())?;
        let (id, hosts) = (new_id()?, addresses.join(","));
        let (keyring, map) = (format!("{folder}/keyring"), format!("{folder}/monitors"));
        let places = format!(
            "fsid = {id}\nmon_host = {hosts}\nkeyring = {keyring}\nrun_dir = {folder}\n\
             crash_dir = {folder}\nlog_file = {folder}/$name.log\nmon_cluster_log_file = {folder}/cluster.log\n\
             mon_data = {folder}/$name\nmgr_data = {folder}/$name\nosd_data = {folder}/$name\n"
        );
        let daemons =
            ["mon", "mgr", "osd"].map(|it| format!("[{it}]\npublic_addr = {address}\n")).concat();
        fs::write(
            self.configuration(),
            format!("[global]\n{places}{SETTINGS}{settings}\n{daemons}"),
        )?;

        let osds = (0..OSDS).map(|it| format!("osd.{it}"));
        self.run("ceph-authtool", ["--create-keyring", &keyring])?;
        for name in
            ["mon.", "mgr.a", "client.admin"].map(String::from).into_iter().chain(osds.clone())
        {
            let caps = ["mon", "mgr", "osd"].into_iter().flat_map(|it| ["--cap", it, "allow *"]);
            self.run(
                "ceph-authtool",
                [&*keyring, "--gen-key", "--name", &name].into_iter().chain(caps),
            )?;
        }
        let members =
            monitors.iter().zip(&addresses).flat_map(|(name, host)| ["--addv", name, host]);
        self.run("monmaptool", ["--create", "--fsid", &id, &map].into_iter().chain(members))?;
        for name in monitors {
            self.run(
                "ceph-mon",
                ["--id", name, "--mkfs", "--monmap", &map, "--keyring", &keyring],
            )?;
        }
        monitors.iter().try_for_each(|name| self.start_daemon(&format!("mon.{name}")))?;
        fs::create_dir(self.folder.join("mgr.a"))?;
        self.start_daemon("mgr.a")?;

        std::thread::scope(|scope| {
            let cluster = &*self;
            let threads: Vec<_> =
                (0..OSDS).map(|it| scope.spawn(move || cluster.format_osd(it))).collect();
            threads
                .into_iter()
                .try_for_each(|it| it.join().ok().context("a thread has panicked")?)
        })?;
        osds.into_iter().try_for_each(|it| self.start_daemon(&it))?;
        for command in [
            "osd pool create rbd 8 8 replicated",
            "osd erasure-code-profile set ec k=2 m=1 crush-failure-domain=osd",
            "osd pool create ec 8 8 erasure ec",
            "osd pool set ec allow_ec_overwrites true",
            "osd pool application enable ec rbd",
        ] {
            self.ceph(command)?;
        }
        self.rbd("pool init rbd").map(drop)
    }

    fn format_osd(&self, index: usize) -> Result<()> {
        let id = new_id()?;
        fs::create_dir(self.folder.join(format!("osd.{index}")))?;
        self.ceph(&format!("osd new {id} {index}"))?;
        self.run("ceph-osd", ["--id", &index.to_string(), "--mkfs", "--osd-uuid", &id]).map(drop)
    }
}

/// Addresses for monitors. Each port is kept until all are chosen, so that they differ.
fn free_addresses(host: &str, count: usize) -> Result<Vec<String>> {
    let listeners =
        (0..count).map(|_| TcpListener::bind((host, 0))).collect::<Result<Vec<_>, _>>()?;
    listeners.iter().map(|listener| Ok(format!("[v2:{}]", listener.local_addr()?))).collect()
}

fn new_id() -> Result<String> {
    Ok(Uuid::from_bytes(host::random()?).to_string())
}
