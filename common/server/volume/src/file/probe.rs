//! What the kernel can tell about a backing file and the disk under it.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{AtFlags, FsWord, StatxFlags, fstatfs, major, minor, statx};
use zcstore_os::host;
use zcstore_protocol::control::VolumeId;

const TMPFS_MAGIC: FsWord = 0x0102_1994;

/// What direct I/O needs where nothing says otherwise.
const SAFE_ALIGNMENT: u32 = 4096;

/// A line of a block device's entry in sysfs, or for a partition, of its disk's.
fn attribute(device: u64, name: &str) -> Option<String> {
    let folder = format!("/sys/dev/block/{}:{}", major(device), minor(device));
    let read = |up: &str| fs::read_to_string(format!("{folder}/{up}{name}")).ok();
    let text = read("").or_else(|| read("../"))?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// Whether a reboot would lose it.
pub fn is_in_memory(file: &File, metadata: &Metadata) -> bool {
    metadata.is_file() && fstatfs(file).is_ok_and(|system| system.f_type == TMPFS_MAGIC)
}

/// Whether a path that does not exist must be meant for a device. `/dev/shm` is another file system.
pub fn is_among_devices(path: &Path) -> bool {
    let device = |folder: &Path| folder.metadata().ok().map(|it| it.dev());
    let folder =
        path.ancestors().skip(1).find_map(|it| Path::new(".").join(it).canonicalize().ok());
    folder.is_some_and(|it| it.starts_with("/dev") && device(&it) == device(Path::new("/dev")))
}

/// Whether blocks of this size can bypass the page cache, or why not.
pub fn check_direct(file: &File, metadata: &Metadata, block_size: u32) -> Result<(), String> {
    if is_in_memory(file, metadata) {
        return Err("it is on tmpfs".into());
    }
    let told = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok();
    let alignment = match told.filter(|it| it.stx_mask & StatxFlags::DIOALIGN.bits() != 0) {
        Some(told) => told.stx_dio_offset_align.max(told.stx_dio_mem_align),
        // Before Linux 6.1.
        None => {
            let device = if metadata.is_file() { metadata.dev() } else { metadata.rdev() };
            let sector = attribute(device, "queue/logical_block_size");
            sector.and_then(|it| it.parse().ok()).unwrap_or(SAFE_ALIGNMENT)
        }
    };
    match alignment {
        0 => Err("its file system lacks it".into()),
        _ if alignment > block_size => Err(format!(
            "its disk has sectors of {alignment} bytes; --block-size {alignment} would be faster"
        )),
        _ => Ok(()),
    }
}

/// Device numbers can change at a reboot, so they are the last resort.
pub fn volume_id(file: &File) -> io::Result<VolumeId> {
    let metadata = file.metadata()?;
    let name = if metadata.is_file() {
        let born =
            metadata.created().ok().and_then(|it| it.duration_since(std::time::UNIX_EPOCH).ok());
        let born = born.map_or(u128::from(metadata.dev()), |born| born.as_nanos());
        format!("file {} {born}", metadata.ino())
    } else {
        let device = metadata.rdev();
        let names = ["dm/uuid", "md/uuid", "wwid", "device/wwid", "serial", "loop/backing_file"];
        let name = names.iter().find_map(|name| attribute(device, name));
        // A device without a name may be in memory, and be new after a reboot.
        let name = name.unwrap_or_else(|| format!("{device} {}", host::boot().unwrap_or_default()));
        format!("device {name} {}", attribute(device, "start").unwrap_or_default())
    };
    Ok(VolumeId(host::digest(&name)))
}

/// Names the page cache, and the disks' own caches, until the next reboot.
pub fn cache_of_boot() -> io::Result<[u8; 16]> {
    host::boot().map_or_else(host::random, |boot| Ok(host::digest(&boot)))
}
