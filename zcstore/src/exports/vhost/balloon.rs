//! Keeps a guest that can give memory back off a fabric that pins it.
//!
//! A page that is given back and used again is a new one, while the fabric goes on transferring to and
//! from the old. No message tells of such a device, so the front end's command line has to.

use std::os::fd::AsFd;

use zcstore_client::Disk;
use zcstore_os::Credentials;

/// The starts of QEMU's names for them.
const DEVICES: [&str; 3] = ["virtio-balloon", "virtio-mem", "hv-balloon"];
const CLOUD_HYPERVISOR_FLAG: &str = "--balloon";

const FIX: &str = "remove that device (with libvirt, <memballoon model='none'/>), use the tcp \
     transport, or give --allow-balloon if the guest never gives memory back";

pub struct BalloonGuard {
    is_allowed: bool,
    /// Whether any connection has been seen to pin, since there may be none when a guest arrives.
    pins: bool,
}

impl BalloonGuard {
    pub fn new(disk: &Disk, is_allowed: bool) -> Self {
        Self { is_allowed, pins: disk.pins_lent_files() }
    }

    /// Whether to serve the front end of `socket`. A guest that `is_running` would hang if it were not.
    pub fn admits(&mut self, disk: &Disk, socket: &impl AsFd, is_running: bool) -> bool {
        self.pins |= disk.pins_lent_files();
        if self.is_allowed || !self.pins {
            return true;
        }
        let Some(device) = command_line(socket).as_deref().and_then(find_balloon) else {
            return true;
        };
        let verdict = if is_running { "a running guest is at risk" } else { "a guest was refused" };
        log::error!(
            "{verdict}: its {device} would corrupt its data, because RDMA pins the guest's memory; {FIX}"
        );
        is_running
    }
}

fn command_line(socket: &impl AsFd) -> Option<String> {
    let process = Credentials::of(socket.as_fd()).ok()?.process;
    let bytes = std::fs::read(format!("/proc/{process}/cmdline")).ok()?;
    Some(String::from_utf8_lossy(&bytes).into())
}

/// Each argument ends with a zero byte.
fn find_balloon(command_line: &str) -> Option<&'static str> {
    let arguments = command_line.split('\0');
    arguments.clone().zip(arguments.skip(1)).find_map(|(flag, value)| match flag {
        "-device" | "--device" => {
            // The value is a list of options, or JSON.
            let words = value.split([',', '=', '"']);
            DEVICES.into_iter().find(|name| words.clone().any(|word| word.starts_with(name)))
        }
        _ => flag.starts_with(CLOUD_HYPERVISOR_FLAG).then_some(CLOUD_HYPERVISOR_FLAG),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_balloon_is_found_however_it_is_written_and_only_as_a_device() {
        for (arguments, device) in [
            ("-m 4G -device virtio-balloon-pci,id=b", Some("virtio-balloon")),
            (r#"-device {"driver":"virtio-balloon-pci","id":"balloon0"}"#, Some("virtio-balloon")),
            ("--device id=m,driver=virtio-mem-pci", Some("virtio-mem")),
            ("-device hv-balloon", Some("hv-balloon")),
            ("--balloon=size=1G", Some("--balloon")),
            ("-name virtio-balloon -device virtio-pmem-pci -device vhost-user-blk-pci", None),
        ] {
            let command_line = format!("vmm {arguments} ").replace(' ', "\0");
            assert_eq!(find_balloon(&command_line), device, "{arguments}");
        }
    }
}
