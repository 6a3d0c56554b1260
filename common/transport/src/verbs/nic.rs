//! The device and port that a server uses, and what it tells its peer about them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use zcstore_os::host;
use zcstore_verbs::inventory::{Gid, Inventory, PortEntry};
use zcstore_verbs::{Device, Mtu, Unusable};

use super::pairing::{self, Candidate};
use crate::{Error, Result};

/// Addresses that a target offers, which keeps its invitation inside a control message.
const MAX_CANDIDATES: usize = 128;

/// How stale the address table may be. Reading it takes hundreds of system calls.
const RESCAN_INTERVAL: Duration = Duration::from_secs(1);

/// Which RDMA device to use, and how. Start from the default and change fields. What is left out is
/// chosen from what the two ends have.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The device, by name, network interface or PCI address.
    pub device: Option<String>,
    /// The device's port, counted from 1.
    pub port: Option<u8>,
    /// The index of the only local address (GID) to use. The address is followed if it moves to another index.
    pub gid_index: Option<u8>,
    /// The InfiniBand partition, if it is not the first in the port's table.
    pub pkey: Option<u16>,
    /// The largest path MTU to agree to.
    pub mtu: Option<Mtu>,
    /// The DSCP and ECN byte of the packets that this end sends.
    pub traffic_class: u8,
    /// Their service level.
    pub service_level: u8,
    /// The most RDMA READs to agree to on a queue pair, if fewer than the device allows.
    #[doc(hidden)]
    pub read_depth: Option<u8>,
}

/// An open device, with its port chosen.
pub struct Nic {
    pub(super) device: Arc<Device>,
    pub(super) port: PortEntry,
    pub(super) options: Options,
    cpus: Vec<usize>,
    /// What was at `gid_index` when the server started.
    named_gid: Option<Gid>,
    scanned: Option<Instant>,
}

/// How to open a [`Nic`].
pub(super) struct Choice {
    options: Options,
    cpus: Vec<usize>,
    named_gid: Option<Gid>,
}

/// What one end tells the other about its port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortOffer {
    pub lid: u16,
    pub needs_global_route: bool,
    pub mtu: u32,
    pub max_message: u32,
    pub reads_served: u8,
    pub candidates: Vec<Candidate>,
    /// The most that a target can set aside for pushed writes.
    pub landing_bytes: u32,
}

impl Choice {
    pub fn open(&self) -> std::result::Result<Nic, Unusable> {
        let (options, cpus) = (self.options.clone(), &self.cpus);
        Device::check_library()?;
        let inventory = Inventory::default();
        let entry = inventory.find(options.device.as_deref())?;
        let device = Device::open(&entry)?;
        let port = entry.port(options.port, options.device.as_deref())?.clone();
        let named_gid = self
            .named_gid
            .as_ref()
            .or(port.gids.iter().find(|it| Some(it.index) == options.gid_index))
            .cloned();
        let mut nic = Nic {
            device,
            port,
            options,
            cpus: cpus.clone(),
            named_gid,
            scanned: Some(Instant::now()),
        };
        let offer = nic.check_options().map_err(Unusable::Failed)?;

        let limits = nic.device.limits();
        log::info!(
            "RDMA device {entry} port {}: MTU {}, {} work requests a queue, READ depth {}; {}",
            nic.port.number,
            offer.mtu,
            limits.work_requests,
            nic.reads_issued(),
            pairing::list(&offer.candidates),
        );
        let unpinned = host::allowed_cpus().unwrap_or_default();
        let far = inventory.far_from(&entry, if cpus.is_empty() { &unpinned } else { cpus });
        if let (Some(node), false) = (entry.numa_node, far.is_empty()) {
            log::warn!(
                "{} is on NUMA node {node}, but a worker can run on CPUs {far:?} of another, which \
                 is slower; give --cpu or taskset the CPUs in /sys/devices/system/node/node{node}/cpulist",
                entry.name
            );
        }
        Ok(nic)
    }
}

impl Nic {
    /// Opens the device for workers on `cpus`, or on any CPU if there are none.
    pub fn open(options: Options, cpus: &[usize]) -> std::result::Result<Self, Unusable> {
        Choice { options, cpus: cpus.into(), named_gid: None }.open()
    }

    /// This device and port, even if another looks better by then.
    pub(super) fn same_again(&self) -> Choice {
        let device = self.options.device.clone().or(Some(self.device.name().into()));
        let options = Options { device, port: Some(self.port.number), ..self.options.clone() };
        Choice { options, cpus: self.cpus.clone(), named_gid: self.named_gid.clone() }
    }

    /// Has the next connection read the address table.
    pub(super) fn forget_addresses(&mut self) {
        self.scanned = None;
    }

    /// It is looked up each time, since a subnet manager can rewrite the table.
    pub(super) fn pkey_index(&self) -> Result<u16> {
        let Some(pkey) = self.options.pkey else { return Ok(0) };
        self.port.pkey_index(pkey).map_err(|keys| {
            let keys: Vec<_> = keys.iter().map(|key| format!("{key:#06x}")).collect();
            Error::local(format_args!(
                "has no partition {pkey:#06x} on {}; add it in the subnet manager, or give --pkey one of: {}",
                self.name(),
                keys.join(", ")
            ))
        })
    }

    fn check_options(&mut self) -> std::result::Result<PortOffer, String> {
        let offer = self
            .pkey_index()
            .and_then(|_| self.offer())
            .map_err(|error| format!("this end {error}"))?;
        if let Some(mtu) = self.options.mtu.filter(|mtu| mtu.bytes() > offer.mtu) {
            return Err(format!(
                "--mtu {mtu} is more than the {} of {}; raise the interface's MTU first",
                offer.mtu,
                self.name()
            ));
        }
        if let (Some(index), []) = (self.options.gid_index, &offer.candidates[..]) {
            let all: Vec<_> = self.port.gids.iter().map(Candidate::from).collect();
            return Err(format!(
                "--gid-index {index} is unused on {}, which has {}",
                self.name(),
                pairing::list(&all)
            ));
        }
        Ok(offer)
    }

    pub(super) fn name(&self) -> String {
        format!("{} port {}", self.device.name(), self.port.number)
    }

    pub(super) fn reads_issued(&self) -> u8 {
        self.device.limits().reads_issued.min(self.options.read_depth.unwrap_or(u8::MAX))
    }

    /// The port as it is now: its MTU and its addresses can change while a server runs.
    pub(super) fn offer(&mut self) -> Result<PortOffer> {
        if self.scanned.is_none_or(|it| it.elapsed() > RESCAN_INTERVAL) {
            self.port.scan();
            self.scanned = Some(Instant::now());
        }
        let port = self.device.port(self.port.number)?;
        if !port.is_active {
            return Err(Error::local(format_args!("has no link on {}", self.name())));
        }
        Ok(PortOffer {
            lid: port.lid,
            needs_global_route: port.needs_global_route
                || port.lid == 0
                || self.options.gid_index.is_some(),
            mtu: self.options.mtu.map_or(port.mtu, |most| most.min(port.mtu)).bytes(),
            max_message: port.max_message,
            reads_served: self
                .device
                .limits()
                .reads_served
                .min(self.options.read_depth.unwrap_or(u8::MAX)),
            candidates: allowed(&self.port.gids, &self.options, self.named_gid.as_ref())
                .take(MAX_CANDIDATES)
                .collect(),
            landing_bytes: 0,
        })
    }
}

/// The address that was named; or else those of the interface that was named, so that naming a
/// VLAN keeps the traffic on it; or else all.
fn allowed(
    gids: &[Gid],
    options: &Options,
    named: Option<&Gid>,
) -> impl Iterator<Item = Candidate> {
    let is_named =
        |gid: &&Gid| named.is_some_and(|was| **gid == Gid { index: gid.index, ..was.clone() });
    let gid_index = gids.iter().find(is_named).map(|it| it.index).or(options.gid_index);
    let is_on_named = |gid: &Gid| gid.interface.is_some() && gid.interface == options.device;
    let names_interface = gids.iter().any(is_on_named);
    let is_allowed = move |gid: &&Gid| match gid_index {
        Some(index) => gid.index == index,
        None => !names_interface || is_on_named(gid),
    };
    gids.iter().filter(is_allowed).map(Candidate::from)
}

#[cfg(test)]
mod tests {
    use zcstore_verbs::inventory::GidKind;

    use super::*;

    #[test]
    fn a_named_interface_or_index_narrows_the_addresses() {
        let gids = [(0, "eth0"), (1, "eth0"), (2, "eth0.100")].map(|(index, interface)| Gid {
            index,
            address: std::net::Ipv6Addr::LOCALHOST,
            kind: GidKind::RoceV2,
            interface: Some(interface.into()),
        });
        let indices = |device: &str, gid_index| {
            let options = Options { device: Some(device.into()), gid_index, ..Options::default() };
            allowed(&gids, &options, None).map(|it| it.index).collect::<Vec<_>>()
        };
        assert_eq!(indices("mlx5_0", None), [0, 1, 2]);
        assert_eq!(indices("eth0.100", None), [2]);
        assert_eq!(indices("eth0.100", Some(1)), [1]);

        let (options, was) = (
            Options { gid_index: Some(0), ..Options::default() },
            Gid { index: 0, ..gids[2].clone() },
        );
        assert_eq!(
            allowed(&gids, &options, Some(&was)).map(|it| it.index).collect::<Vec<_>>(),
            [2]
        );
    }
}
