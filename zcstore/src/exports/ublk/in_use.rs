//! Whether anything would miss a block device. The kernel does not say who has one open.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use rustix::fs::{OFlags, major, minor};
use zcstore_ublk::DeviceId;

/// How long a device must be without requests. A writer's last `close` writes its dirty pages back, when
/// its descriptor can no longer be seen.
const QUIET_TIME: Duration = Duration::from_millis(150);
/// udev opens a device for a moment after each of its writers has closed it.
const LOOKS: usize = 4;

pub fn is_in_use(id: DeviceId) -> bool {
    let read =
        |name| fs::read_to_string(format!("/sys/block/{}/{name}", id.name())).unwrap_or_default();
    (0..LOOKS).all(|_| {
        let (was_open, before) = (is_open(id), read("stat"));
        thread::sleep(QUIET_TIME);
        was_open
            || read("stat") != before
            || read("inflight").split_whitespace().any(|it| it != "0")
    })
}

/// Whether the device or a partition is mounted, is part of another device, or is open or mapped in a process.
fn is_open(id: DeviceId) -> bool {
    let entries = |folder: &Path| {
        Vec::from_iter(fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path()))
    };
    let is_ours = |node: &Path| {
        let Some(number) =
            node.metadata().ok().filter(|it| it.file_type().is_block_device()).map(|it| it.rdev())
        else {
            return false;
        };
        let folder = fs::read_link(format!("/sys/dev/block/{}:{}", major(number), minor(number)));
        folder.is_ok_and(|it| it.iter().any(|part| *part == *id.name()))
    };
    // A container has a node of its own. A look at any other file could wait for another dead disk.
    let leads_here = |descriptor: &PathBuf| {
        descriptor.read_link().is_ok_and(|it| it.starts_with("/dev")) && is_ours(descriptor)
    };
    let backs = |device: &PathBuf| {
        fs::read_to_string(device.join("loop/backing_file"))
            .is_ok_and(|it| it.starts_with("/dev/") && is_ours(Path::new(it.trim_end())))
    };
    let claim = File::options()
        .read(true)
        .custom_flags(OFlags::EXCL.bits() as i32)
        .open(id.path())
        .map(drop);
    claim.is_err_and(|it| it.kind() == ErrorKind::ResourceBusy)
        || entries(Path::new("/proc"))
            .iter()
            .flat_map(|process| ["fd", "map_files"].map(|folder| process.join(folder)))
            .any(|folder| entries(&folder).iter().any(leads_here))
        || entries(Path::new("/sys/block")).iter().any(backs)
}
