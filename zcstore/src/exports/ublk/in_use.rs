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
    let is_busy = |_| {
        let (was_open, before) = (is_open(id), read("stat"));
        thread::sleep(QUIET_TIME);
        was_open
            || read("stat") != before
            || read("inflight").split_whitespace().any(|count| count != "0")
    };
    (0..LOOKS).all(is_busy) || is_mapped(id)
}

/// Whether the device or a partition is mounted, is part of another device, or is open in a process.
fn is_open(id: DeviceId) -> bool {
    let backs = |device: PathBuf| {
        fs::read_to_string(device.join("loop/backing_file"))
            .map(|path| PathBuf::from(path.trim_end()))
            .is_ok_and(|path| is_node_of(id, &path, &path))
    };
    let claim = File::options()
        .read(true)
        .custom_flags(OFlags::EXCL.bits() as i32)
        .open(id.path())
        .map(drop);
    claim.is_err_and(|error| error.kind() == ErrorKind::ResourceBusy)
        || entries("/proc").any(|process| has_link_to(id, &process.join("fd")))
        || entries("/sys/block").any(backs)
}

/// A mapping outlasts its descriptor.
fn is_mapped(id: DeviceId) -> bool {
    entries("/proc").any(|process| {
        // One read rules most processes out, where their links would take a call each.
        let maps = fs::read(process.join("maps")).unwrap_or_default();
        String::from_utf8_lossy(&maps).contains(" /dev/")
            && has_link_to(id, &process.join("map_files"))
    })
}

fn has_link_to(id: DeviceId, folder: &Path) -> bool {
    entries(folder).any(|link| link.read_link().is_ok_and(|name| is_node_of(id, &link, &name)))
}

/// Whether `path` leads to the device or a partition. A container has a node of its own, so its `name`
/// says little. But a look at a file outside `/dev` could wait for another dead disk.
fn is_node_of(id: DeviceId, path: &Path, name: &Path) -> bool {
    let node = name.starts_with("/dev").then(|| path.metadata().ok()).flatten();
    let Some(number) =
        node.filter(|node| node.file_type().is_block_device()).map(|node| node.rdev())
    else {
        return false;
    };
    let folder = fs::read_link(format!("/sys/dev/block/{}:{}", major(number), minor(number)));
    folder.is_ok_and(|folder| folder.iter().any(|part| *part == *id.name()))
}

fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
