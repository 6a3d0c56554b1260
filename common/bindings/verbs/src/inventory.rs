//! The RDMA devices that the kernel lists in sysfs, which needs neither the library nor permission.

use std::fmt;
use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use serde::{Deserialize, Serialize};

use crate::Unusable;

/// A sysfs tree.
#[derive(Clone, Debug)]
pub struct Inventory(PathBuf);

/// A device.
#[derive(Clone, Debug)]
pub struct DeviceEntry {
    /// Such as `mlx5_0`.
    pub name: String,
    /// Such as `0000:3b:00.0`; none for a software device.
    pub pci_address: Option<String>,
    /// The NUMA node that it is attached to, if known.
    pub numa_node: Option<u32>,
    /// The version of its firmware, if it has any.
    pub firmware: Option<String>,
    /// Its ports, in order.
    pub ports: Vec<PortEntry>,
    is_iwarp: bool,
    /// Its character device.
    node: Option<PathBuf>,
}

/// A port of a device.
#[derive(Clone, Debug)]
pub struct PortEntry {
    /// From 1.
    pub number: u8,
    /// Such as `ACTIVE` or `DOWN`.
    pub state: String,
    /// RoCE, as opposed to InfiniBand.
    pub is_ethernet: bool,
    /// The network interfaces that belong to it.
    pub interfaces: Vec<String>,
    /// The entries of its address table that are in use.
    pub gids: Vec<Gid>,
    folder: PathBuf,
}

/// One of a port's addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gid {
    /// Its place in the table.
    pub index: u8,
    /// On RoCE an IP address, with IPv4 mapped into IPv6.
    pub address: Ipv6Addr,
    /// Which protocol it belongs to.
    pub kind: GidKind,
    /// The network interface that it comes from.
    pub interface: Option<String>,
}

/// Both ends of a queue pair must use the same. Later ones are preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum GidKind {
    /// On one Ethernet segment.
    RoceV1,
    /// Over UDP, and so routable.
    RoceV2,
    /// Not Ethernet at all.
    InfiniBand,
}

impl fmt::Display for GidKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
            Self::InfiniBand => "InfiniBand",
        })
    }
}

impl Default for Inventory {
    fn default() -> Self {
        Self("/sys".into())
    }
}

impl Inventory {
    /// A tree other than `/sys`, for tests.
    pub fn at(root: &Path) -> Self {
        Self(root.into())
    }

    /// Every device, by name.
    pub fn devices(&self) -> Vec<DeviceEntry> {
        let class = self.0.join("class/infiniband");
        names_in(&class).into_iter().map(|name| self.device(&class.join(&name), name)).collect()
    }

    /// The device with this name, network interface or PCI address. With none, the first of
    /// those that look best: a BlueField's first device is an uplink with no address of its own.
    pub fn find(&self, wanted: Option<&str>) -> Result<DeviceEntry, Unusable> {
        let devices = self.devices();
        let best = devices.iter().rev().max_by_key(|it| it.rank()).ok_or(Unusable::NoDevice)?;
        let Some(wanted) = wanted else { return Ok(best.clone()) };
        devices.iter().find(|device| device.answers_to(wanted)).cloned().ok_or_else(|| {
            let candidates: Vec<_> = devices.iter().map(ToString::to_string).collect();
            Unusable::NoMatch { wanted: wanted.into(), candidates: candidates.join("; ") }
        })
    }

    /// Those of `cpus` that are known to be on another NUMA node than `device`.
    pub fn far_from(&self, device: &DeviceEntry, cpus: &[usize]) -> Vec<usize> {
        let is_far = |&cpu: &usize| {
            device.numa_node.zip(self.numa_node_of(cpu)).is_some_and(|(device, cpu)| device != cpu)
        };
        cpus.iter().copied().filter(is_far).collect()
    }

    fn numa_node_of(&self, cpu: usize) -> Option<u32> {
        let names = names_in(&self.0.join(format!("devices/system/cpu/cpu{cpu}")));
        names.iter().find_map(|name| name.strip_prefix("node")?.parse().ok())
    }

    fn device(&self, folder: &Path, name: String) -> DeviceEntry {
        let parent = fs::canonicalize(folder.join("device")).ok();
        let parent = parent.and_then(|path| Some(path.file_name()?.to_str()?.to_owned()));
        let mut numbers: Vec<u8> =
            names_in(&folder.join("ports")).iter().filter_map(|it| it.parse().ok()).collect();
        numbers.sort_unstable();
        let verbs = self.0.join("class/infiniband_verbs");
        let is_ours = |node: &String| line(verbs.join(node).join("ibdev")).as_ref() == Some(&name);
        DeviceEntry {
            firmware: line(folder.join("fw_ver")).filter(|it| !it.is_empty()),
            is_iwarp: line(folder.join("node_type")).is_some_and(|kind| kind.ends_with("RNIC")),
            pci_address: parent.filter(|name| name.matches(':').count() == 2),
            numa_node: line(folder.join("device/numa_node")).and_then(|node| node.parse().ok()),
            ports: numbers.into_iter().map(|number| PortEntry::read(folder, number)).collect(),
            node: names_in(&verbs)
                .into_iter()
                .find(is_ours)
                .map(|it| Path::new("/dev/infiniband").join(it)),
            name,
        }
    }
}

impl DeviceEntry {
    fn rank(&self) -> (bool, Option<(bool, bool)>) {
        (!self.is_iwarp, self.ports.iter().map(PortEntry::rank).max())
    }

    fn answers_to(&self, wanted: &str) -> bool {
        let is_address = |pci: &String| {
            [wanted, &format!("0000:{wanted}")].iter().any(|it| it.eq_ignore_ascii_case(pci))
        };
        self.name == wanted
            || self.pci_address.as_ref().is_some_and(is_address)
            || self.ports.iter().any(|port| port.has_interface(wanted))
    }

    /// The port with this number, or else the one with `interface`, or else the best.
    /// It must be active and have an address.
    pub fn port(
        &self,
        number: Option<u8>,
        interface: Option<&str>,
    ) -> Result<&PortEntry, Unusable> {
        let (device, ports) = (self.name.clone(), || self.ports.iter());
        let found = match number {
            Some(number) => ports().find(|port| port.number == number),
            None => ports()
                .find(|port| interface.is_some_and(|interface| port.has_interface(interface)))
                .or_else(|| ports().rev().max_by_key(|port| port.rank())),
        };
        let Some(port) = found else {
            return Err(Unusable::NoPort {
                device,
                port: number.unwrap_or(1),
                count: self.ports.len(),
            });
        };
        let interface = port.interfaces.first().map_or("INTERFACE", String::as_str);
        if port.is_active() && port.gids.is_empty() {
            return Err(Unusable::NoAddress {
                device,
                port: port.number,
                interface: interface.into(),
            });
        } else if port.is_active() {
            return Ok(port);
        }
        let fix = if port.is_ethernet {
            format!("check the cable, and run `sudo ip link set {interface} up`")
        } else {
            "check the cable, and that a subnet manager runs (`sudo systemctl start opensm`)".into()
        };
        Err(Unusable::PortDown { device, port: port.number, state: port.state.clone(), fix })
    }

    /// Whether it is of a kind that we can use, and this process can open its node.
    pub fn check_usable(&self) -> Result<(), Unusable> {
        if self.is_iwarp {
            return Err(Unusable::Iwarp { device: self.name.clone() });
        }
        let node = self.node.as_ref().filter(|node| node.exists());
        let node = node.ok_or_else(|| Unusable::NoNode { device: self.name.clone() })?;
        access(node, Access::READ_OK | Access::WRITE_OK)
            .map_err(|_| Unusable::NoPermission { node: node.display().to_string() })
    }
}

/// Its name, then the other names that find it.
impl fmt::Display for DeviceEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let interfaces = self.ports.iter().flat_map(|port| &port.interfaces);
        let aliases: Vec<_> = interfaces.chain(&self.pci_address).map(String::as_str).collect();
        f.write_str(&self.name)?;
        if aliases.is_empty() { Ok(()) } else { write!(f, " ({})", aliases.join(", ")) }
    }
}

impl PortEntry {
    fn read(device: &Path, number: u8) -> Self {
        let folder = device.join(format!("ports/{number}"));
        let state = line(folder.join("state")).unwrap_or_default();
        let mut port = Self {
            number,
            // It reads "4: ACTIVE".
            state: state.rsplit(' ').next().unwrap_or_default().into(),
            is_ethernet: line(folder.join("link_layer")).as_deref() == Some("Ethernet"),
            interfaces: Vec::new(),
            gids: Vec::new(),
            folder,
        };
        port.scan();

        // A port that is down has no GIDs, and InfiniBand's name no interface.
        let net = device.join("device/net");
        let is_on_port = |name: &String| {
            line(net.join(name).join("dev_port")) == Some(number.saturating_sub(1).to_string())
        };
        port.interfaces.extend(names_in(&net).into_iter().filter(is_on_port));
        port.interfaces.extend(line(device.join("parent")));
        port.interfaces.extend(port.gids.iter().filter_map(|gid| gid.interface.clone()));
        port.interfaces.sort();
        port.interfaces.dedup();
        port
    }

    /// Whether it can carry traffic.
    pub fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }

    fn rank(&self) -> (bool, bool) {
        let is_routable = |gid: &Gid| !self.is_ethernet || !gid.address.is_unicast_link_local();
        (self.is_active(), self.gids.iter().any(is_routable))
    }

    fn has_interface(&self, name: &str) -> bool {
        self.interfaces.iter().any(|interface| interface == name)
    }

    /// Reads the address table. It may have gaps; a queue pair can use its first 256 entries.
    pub fn scan(&mut self) {
        self.gids = (0..=u8::MAX).filter_map(|index| self.gid(index)).collect();
    }

    /// The place of a partition in the port's table, or else the keys that the table has. A key's top
    /// bit only says whether the port is a full member, and such an entry is preferred.
    pub fn pkey_index(&self, pkey: u16) -> Result<u16, Vec<u16>> {
        const PARTITION: u16 = 0x7FFF;
        let read = |index: u16| {
            let text = line(self.folder.join(format!("pkeys/{index}")))?;
            Some((index, u16::from_str_radix(text.strip_prefix("0x")?, 16).ok()?))
        };
        let table: Vec<_> =
            (0..=u16::MAX).map_while(read).filter(|(_, key)| key & PARTITION != 0).collect();
        let found = table
            .iter()
            .filter(|(_, key)| (key ^ pkey) & PARTITION == 0)
            .max_by_key(|(_, key)| key);
        found.map(|&(index, _)| index).ok_or_else(|| table.iter().map(|&(_, key)| key).collect())
    }

    fn gid(&self, index: u8) -> Option<Gid> {
        let field = |name| line(self.folder.join(format!("{name}/{index}")));
        let address: Ipv6Addr = field("gids")?.parse().ok()?;
        // An unused entry is all zeros, or on InfiniBand the subnet prefix alone.
        let is_unused =
            address.to_bits() as u64 == 0 && (address.is_unspecified() || !self.is_ethernet);
        (!is_unused).then(|| Gid {
            index,
            address,
            kind: match field("gid_attrs/types") {
                _ if !self.is_ethernet => GidKind::InfiniBand,
                Some(kind) if kind.ends_with("v2") => GidKind::RoceV2,
                _ => GidKind::RoceV1,
            },
            interface: field("gid_attrs/ndevs"),
        })
    }
}

impl Gid {
    /// Its address as people write it.
    pub fn ip(&self) -> IpAddr {
        self.address.to_canonical()
    }
}

fn line(path: PathBuf) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}
