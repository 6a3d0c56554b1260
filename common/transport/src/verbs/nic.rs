//! The device and port that a server uses, and what it tells its peer about them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use zcstore_os::host;
use zcstore_verbs::inventory::{Inventory, PortEntry};
use zcstore_verbs::{Device, Mtu, Obstacle};

use super::pairing::{self, Candidate};
use crate::Result;

/// Addresses that a target offers, which keeps its invitation inside a control message.
const MAX_CANDIDATES: usize = 128;

/// A user's choices. What is left out is chosen from what the two ends have.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// By name, network interface or PCI address.
    pub device: Option<String>,
    /// From 1.
    pub port: Option<u8>,
    /// The only address to use.
    pub gid_index: Option<u8>,
    /// The largest path MTU to agree to.
    pub mtu: Option<Mtu>,
    /// The DSCP and ECN byte of the packets that this end sends.
    pub traffic_class: u8,
    /// Their service level.
    pub service_level: u8,
    /// The most RDMA READs to agree to on a queue pair, if fewer than the device allows.
    pub read_depth: Option<u8>,
}

/// An open device, with its port chosen.
pub struct Nic {
    pub(super) device: Arc<Device>,
    pub(super) port: PortEntry,
    pub(super) options: Options,
}

/// What one end tells the other about its port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    pub lid: u16,
    pub mtu: u32,
    pub max_message: u32,
    pub reads_served: u8,
    pub candidates: Vec<Candidate>,
}

impl Nic {
    /// Opens the device for workers on `cpus`, or on any CPU if there are none.
    pub fn open(options: Options, cpus: &[usize]) -> std::result::Result<Self, Obstacle> {
        Device::check_library()?;
        let inventory = Inventory::default();
        let entry = inventory.find(options.device.as_deref())?;
        let device = Device::open(&entry)?;
        let port = entry.port(options.port, options.device.as_deref())?.clone();
        let mut nic = Self { device, port, options };
        let offer = nic.check_options().map_err(Obstacle::Failed)?;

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
                 is slower; give --cpu the CPUs in /sys/devices/system/node/node{node}/cpulist",
                entry.name
            );
        }
        Ok(nic)
    }

    fn check_options(&mut self) -> std::result::Result<Offer, String> {
        let offer = self.offer().map_err(|error| error.to_string())?;
        if let Some(mtu) = self.options.mtu.filter(|mtu| mtu.bytes() > offer.mtu) {
            return Err(format!(
                "--mtu {mtu} is more than the {} of {}; raise the interface's MTU first",
                offer.mtu,
                self.name()
            ));
        }
        if let (Some(index), []) = (self.options.gid_index, &offer.candidates[..]) {
            let all: Vec<_> = self.candidates().collect();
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
    pub(super) fn offer(&mut self) -> Result<Offer> {
        self.port.refresh();
        let port = self.device.port(self.port.number)?;
        let allowed = |it: &Candidate| self.options.gid_index.is_none_or(|index| index == it.index);
        Ok(Offer {
            lid: port.lid,
            mtu: self.options.mtu.map_or(port.mtu, |most| most.min(port.mtu)).bytes(),
            max_message: port.max_message,
            reads_served: self
                .device
                .limits()
                .reads_served
                .min(self.options.read_depth.unwrap_or(u8::MAX)),
            candidates: self.candidates().filter(allowed).take(MAX_CANDIDATES).collect(),
        })
    }

    fn candidates(&self) -> impl Iterator<Item = Candidate> {
        self.port.gids.iter().map(|gid| Candidate {
            index: gid.index,
            gid: gid.address,
            kind: gid.kind,
        })
    }
}
