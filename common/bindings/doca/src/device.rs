//! Finding and opening devices and representors, and what they can do.

use std::ffi::{CStr, CString, c_char};
use std::ptr::null_mut;
use std::sync::Arc;
use std::{fmt, io, slice};

use log::LevelFilter;
use zcstore_doca_sys as sys;

use crate::Capabilities;
use crate::handle::Handle;

/// Room for any name or address that the SDK gives.
const NAME_BYTES: usize = 256;

/// The version of the SDK that was loaded.
pub fn runtime_version() -> String {
    // SAFETY: it returns a static string.
    unsafe { CStr::from_ptr(sys::doca_version_runtime()) }.to_string_lossy().into()
}

/// Sends the SDK's own log to standard error.
pub fn log_to_stderr(level: LevelFilter) -> io::Result<()> {
    // DOCA counts from 10 (off), with 20 for a level above errors that we lack.
    let level = if level == LevelFilter::Off { 10 } else { 20 + 10 * level as u32 };
    let mut backend = null_mut();
    // SAFETY: the stream is never closed, so the SDK can keep it.
    unsafe {
        let stream = libc::fdopen(libc::STDERR_FILENO, c"w".as_ptr());
        if stream.is_null() {
            return Err(io::Error::last_os_error());
        }
        call!(doca_log_backend_create_with_file_sdk(stream.cast(), &mut backend))?;
        call!(doca_log_backend_set_sdk_level(backend, level))
    }
}

/// What a device is wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceRole {
    /// An initiator's end of Comch, on the host.
    Client,
    /// A relay's end of Comch, on the DPU.
    Server,
    /// A relay's end of the fabric, which imports the host's memory and exports it again.
    RelayRdma,
    /// A target's end of the fabric.
    Rdma,
}

impl DeviceRole {
    /// Every one.
    pub const ALL: [Self; 4] = [Self::Client, Self::Server, Self::RelayRdma, Self::Rdma];

    /// Who plays it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Client => "an initiator",
            Self::Server => "a relay's Comch",
            Self::RelayRdma => "a relay's RDMA",
            Self::Rdma => "a target",
        }
    }

    fn hint(self) -> &'static str {
        match self {
            Self::Client => "an initiator runs on the host of a BlueField",
            Self::Server => "a relay runs on the Arm cores of a BlueField in DPU mode",
            Self::RelayRdma => {
                "give --rdma-device a scalable function that is up, as docs/bluefield.md describes"
            }
            Self::Rdma => "a target needs an RDMA device whose interface is up",
        }
    }
}

/// A device that the SDK lists.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    names: [String; 3],
    missing: Vec<(DeviceRole, &'static str)>,
    capabilities: Capabilities,
}

impl DeviceInfo {
    /// # Safety
    ///
    /// `info` is an entry of a list that is alive.
    unsafe fn read(info: *mut sys::doca_devinfo) -> Self {
        let yes = |code| code == sys::DOCA_SUCCESS;
        let flag = |ask: &dyn Fn(*mut u8) -> sys::doca_error_t| {
            let mut answer = 0;
            yes(ask(&raw mut answer)) && answer != 0
        };
        // SAFETY: the caller's promise, and each buffer has the size that is passed or needed.
        unsafe {
            let fast_path = yes(sys::doca_comch_producer_cap_is_supported(info))
                && yes(sys::doca_comch_consumer_cap_is_supported(info));
            let exports = flag(&|out| sys::doca_mmap_cap_is_export_pci_supported(info, out));
            let imports =
                flag(&|out| sys::doca_mmap_cap_is_create_from_export_pci_supported(info, out));
            let capabilities = Capabilities::read(info);
            let rdma = [
                ("RDMA READ", yes(sys::doca_rdma_cap_task_read_is_supported(info))),
                ("RDMA WRITE", yes(sys::doca_rdma_cap_task_write_is_supported(info))),
                // On Ethernet, a physical function that acts as a switch has none.
                ("a GID", capabilities.gids > 0),
            ];
            let needs = [
                (
                    DeviceRole::Client,
                    "a Comch client",
                    yes(sys::doca_comch_cap_client_is_supported(info)),
                ),
                (DeviceRole::Client, "the Comch fast path", fast_path),
                (DeviceRole::Client, "exporting memory over PCI", exports),
                (
                    DeviceRole::Server,
                    "a Comch server",
                    yes(sys::doca_comch_cap_server_is_supported(info)),
                ),
                (DeviceRole::Server, "the Comch fast path", fast_path),
                (DeviceRole::RelayRdma, "importing memory over PCI", imports),
            ];
            let rdma = [DeviceRole::RelayRdma, DeviceRole::Rdma]
                .into_iter()
                .flat_map(|role| rdma.map(|(what, has)| (role, what, has)));
            Self {
                names: [
                    text(|out| sys::doca_devinfo_get_ibdev_name(info, out, NAME_BYTES as u32)),
                    text(|out| sys::doca_devinfo_get_iface_name(info, out, NAME_BYTES as u32)),
                    text(|out| sys::doca_devinfo_get_pci_addr_str(info, out)),
                ],
                capabilities,
                missing: needs
                    .into_iter()
                    .chain(rdma)
                    .filter(|it| !it.2)
                    .map(|it| (it.0, it.1))
                    .collect(),
            }
        }
    }

    /// Its RDMA name, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.names[0]
    }

    /// Its limits.
    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    /// What it lacks for `role`.
    pub fn lacks(&self, role: DeviceRole) -> Vec<&'static str> {
        self.missing.iter().filter(|it| it.0 == role).map(|it| it.1).collect()
    }
}

/// Its name, the other names that find it, and which side it is on.
impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [name, interface, address] = &self.names;
        let roles: Vec<_> = DeviceRole::ALL
            .into_iter()
            .filter(|&it| self.lacks(it).is_empty())
            .map(DeviceRole::name)
            .collect();
        let roles = if roles.is_empty() { "nothing".into() } else { roles.join(" or ") };
        write!(f, "{name} ({interface}, {address}), for {roles}")
    }
}

/// Empty if the SDK has no such name.
fn text(fill: impl FnOnce(*mut c_char) -> sys::doca_error_t) -> String {
    let mut buffer = [0u8; NAME_BYTES];
    fill(buffer.as_mut_ptr().cast());
    CStr::from_bytes_until_nul(&buffer).map(|it| it.to_string_lossy().into()).unwrap_or_default()
}

/// A list that the SDK made.
struct List<T> {
    entries: Handle<*mut T>,
    count: u32,
}

impl<T> List<T> {
    fn entries(&self) -> &[*mut T] {
        // SAFETY: the SDK gave this many entries, which live as long as the handle.
        unsafe { slice::from_raw_parts(self.entries.as_ptr(), self.count as usize) }
    }
}

fn device_list() -> io::Result<List<sys::doca_devinfo>> {
    let mut count = 0;
    // SAFETY: these two calls are a pair.
    let entries = unsafe {
        Handle::create(
            |out| call!(doca_devinfo_create_list(out, &mut count)),
            sys::doca_devinfo_destroy_list,
        )?
    };
    Ok(List { entries, count })
}

/// Every device.
pub fn devices() -> io::Result<Vec<DeviceInfo>> {
    // SAFETY: the list is alive.
    Ok(device_list()?.entries().iter().map(|&info| unsafe { DeviceInfo::read(info) }).collect())
}

/// Asks the SDK whether an address, long or short, is an object's. It refuses what is no address.
fn is_address(wanted: &str, ask: impl FnOnce(*const c_char, *mut u8) -> sys::doca_error_t) -> bool {
    let mut equal = 0;
    let wanted = CString::new(wanted).ok().filter(|_| wanted.contains(':'));
    wanted.is_some_and(|it| ask(it.as_ptr(), &raw mut equal) == sys::DOCA_SUCCESS) && equal != 0
}

/// An open device.
pub struct Device {
    pub(crate) handle: Handle<sys::doca_dev>,
    info: DeviceInfo,
}

// SAFETY: after it is opened, a device is only ever passed to calls that create other objects.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// Opens the device with this PCI address, RDMA name or interface, if it can play `role`. A scalable
    /// function has its parent's address, so of several it takes the first that can.
    pub fn open(wanted: &str, role: DeviceRole) -> io::Result<Arc<Self>> {
        let list = device_list()?;
        let (mut others, mut refusal) = (Vec::new(), None);
        for &entry in list.entries() {
            // SAFETY: the list is alive.
            let (info, by_address) = unsafe {
                let ask =
                    |address, equal| sys::doca_devinfo_is_equal_pci_addr(entry, address, equal);
                (DeviceInfo::read(entry), is_address(wanted, ask))
            };
            if !by_address && !info.names[..2].iter().any(|name| name == wanted) {
                others.push(info.to_string());
            } else if let lacks @ [_, ..] = &info.lacks(role)[..] {
                let (lacks, hint) = (lacks.join(", or "), role.hint());
                refusal.get_or_insert(io::Error::other(format!(
                    "{wanted} does not support {lacks}; {hint}"
                )));
            } else {
                // SAFETY: the list is alive, and the device does not need it afterwards.
                let handle = unsafe { create!(doca_dev_open(entry), doca_dev_close)? };
                return Ok(Arc::new(Self { handle, info }));
            }
        }
        let flag = if role == DeviceRole::RelayRdma { "--rdma-device" } else { "--device" };
        Err(refusal.unwrap_or_else(|| no_match("device", wanted, flag, &others)))
    }

    /// What the SDK says of it.
    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// The PCI addresses of the host functions that it can serve.
    pub fn representors(&self) -> io::Result<Vec<String>> {
        // SAFETY: the list is alive, and the buffer is large enough for an address.
        let address =
            |&it: &*mut _| text(|out| unsafe { sys::doca_devinfo_rep_get_pci_addr_str(it, out) });
        Ok(self.representor_list()?.entries().iter().map(address).collect())
    }

    fn representor_list(&self) -> io::Result<List<sys::doca_devinfo_rep>> {
        let (device, filter, mut count) =
            (self.handle.as_ptr(), sys::DOCA_DEVINFO_REP_FILTER_NET, 0);
        // SAFETY: the device is open, and these two calls are a pair.
        let entries = unsafe {
            let make =
                |out| call!(doca_devinfo_rep_create_list(device, filter as _, out, &mut count));
            Handle::create(make, sys::doca_devinfo_rep_destroy_list)?
        };
        Ok(List { entries, count })
    }
}

fn no_match(what: &str, wanted: &str, flag: &str, candidates: &[String]) -> io::Error {
    let fix = match candidates {
        [] => "the SDK lists none".into(),
        _ => format!("give {flag} one of: {}", candidates.join("; ")),
    };
    io::Error::new(io::ErrorKind::NotFound, format!("no DOCA {what} matches '{wanted}'; {fix}"))
}

/// A host function, as the DPU sees it.
pub struct Representor {
    pub(crate) handle: Handle<sys::doca_dev_rep>,
    pub(crate) device: Arc<Device>,
}

impl Representor {
    /// Opens the one for the host function with this PCI address.
    pub fn open(device: &Arc<Device>, wanted: &str) -> io::Result<Self> {
        let list = device.representor_list()?;
        // SAFETY: the list is alive, and the representor does not need it afterwards.
        unsafe {
            let is_wanted = |&&entry: &&*mut _| {
                is_address(wanted, |it, equal| {
                    sys::doca_devinfo_rep_is_equal_pci_addr(entry, it, equal)
                })
            };
            let Some(&entry) = list.entries().iter().find(is_wanted) else {
                return Err(no_match(
                    "representor",
                    wanted,
                    "--representor",
                    &device.representors()?,
                ));
            };
            let handle = create!(doca_dev_rep_open(entry), doca_dev_rep_close)?;
            Ok(Self { handle, device: device.clone() })
        }
    }
}
