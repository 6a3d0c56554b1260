//! What the kernel can tell about a backing file and the disk under it.

use std::fs::{self, File, Metadata};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, io, process};

use rustix::fs::{AtFlags, StatFs, StatxFlags, fstatfs, major, minor, statfs, statx};
use zcstore_os::{disk, host};
use zcstore_protocol::control::VolumeId;

/// What direct I/O needs where nothing says otherwise.
const SAFE_ALIGNMENT: u32 = 4096;

/// A block device's folder in sysfs.
fn entry_of(device: u64) -> PathBuf {
    format!("/sys/dev/block/{}:{}", major(device), minor(device)).into()
}

/// The device that it is, or that it is on.
fn device_of(metadata: &Metadata) -> u64 {
    if is_device(metadata) { metadata.rdev() } else { metadata.dev() }
}

fn is_device(metadata: &Metadata) -> bool {
    !metadata.is_file() && !metadata.is_dir()
}

/// A line of a block device's entry, or for a partition, of its disk's.
fn attribute(entry: &Path, name: &str) -> Option<String> {
    let read = |up| fs::read_to_string(entry.join(up).join(name)).ok();
    let text = read(".").or_else(|| read(".."))?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// A path that leads to an open file, whatever has become of its name.
pub fn descriptor_path(file: &File) -> PathBuf {
    let process = fs::read_link("/proc/self").unwrap_or(process::id().to_string().into());
    Path::new("/proc").join(process).join(format!("fd/{}", file.as_raw_fd()))
}

fn is_in_memory(file: &File, metadata: &Metadata) -> bool {
    metadata.is_file() && fstatfs(file).is_ok_and(|system| disk::is_in_memory(&system))
}

/// Whether it is one of the usual file systems that only this machine can change.
pub fn is_local(system: &StatFs) -> bool {
    const EXT4_XFS_BTRFS: [u32; 3] = [0xEF53, 0x5846_5342, 0x9123_683E];
    EXT4_XFS_BTRFS.contains(&(system.f_type as u32)) || disk::is_in_memory(system)
}

/// Whether a path says that its file is not meant to last.
pub fn is_temporary(path: &Path) -> bool {
    ["/tmp".into(), "/dev/shm".into(), env::temp_dir()]
        .iter()
        .any(|folder| path.starts_with(folder))
}

/// Whether a file, which need not exist yet, is in memory.
pub fn is_lost_at_reboot(path: &Path) -> bool {
    let real = path.canonicalize().or_else(|_| path.with_file_name(".").canonicalize());
    real.is_ok_and(|real| statfs(&real).is_ok_and(|system| disk::is_in_memory(&system)))
}

/// Whether the storage reads a buffer more than once during a direct write: for a checksum, for
/// parity, or for each mirror. A buffer that changes meanwhile then leaves the storage inconsistent.
pub fn needs_steady_buffers(metadata: &Metadata) -> bool {
    // Btrfs and ZFS have no one device, and nor has what may be hiding them, such as an overlay.
    let device = device_of(metadata);
    major(device) == 0 || rereads_buffers(&entry_of(device))
}

fn rereads_buffers(entry: &Path) -> bool {
    let is_redundant = |level: String| !["raid0", "linear"].contains(&&*level);
    let lower = ["slaves", "../slaves"].map(|folder| fs::read_dir(entry.join(folder)));
    attribute(entry, "queue/stable_writes").is_some_and(|flag| flag == "1")
        || attribute(entry, "md/level").is_some_and(is_redundant)
        // DRBD, and the mirrors of LVM.
        || attribute(entry, "dev").is_some_and(|numbers| numbers.starts_with("147:"))
        || attribute(entry, "dm/name").is_some_and(|name| name.contains("_rimage_") || name.contains("_mimage_"))
        || lower.into_iter().flatten().flatten().flatten().any(|device| rereads_buffers(&device.path()))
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
            let sector = attribute(&entry_of(device_of(metadata)), "queue/logical_block_size");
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
    let device = device_of(&metadata);
    let name = lasting_name(&metadata).unwrap_or_else(|| match !is_device(&metadata) {
        true => device.to_string(),
        // A device without a name may be in memory, and be new after a reboot.
        false => attribute(&entry_of(device), "loop/backing_file")
            .unwrap_or_else(|| format!("{device} {}", host::boot().unwrap_or_default())),
    });
    Ok(VolumeId(host::digest(&match !is_device(&metadata) {
        true => format!("file {} {name}", metadata.ino()),
        false => {
            format!("device {name} {}", attribute(&entry_of(device), "start").unwrap_or_default())
        }
    })))
}

/// The same, if it is certain to survive a reboot.
pub fn lasting_id(file: &File) -> io::Result<Option<VolumeId>> {
    lasting_name(&file.metadata()?).map(|_| volume_id(file)).transpose()
}

/// A file's time of birth, or a device's own name.
fn lasting_name(metadata: &Metadata) -> Option<String> {
    if !is_device(metadata) {
        let born = metadata.created().ok()?.duration_since(std::time::UNIX_EPOCH).ok()?;
        return Some(born.as_nanos().to_string());
    }
    let entry = entry_of(metadata.rdev());
    let names = ["dm/uuid", "md/uuid", "wwid", "device/wwid", "serial"];
    names.iter().find_map(|name| attribute(&entry, name))
}

/// Names the page cache, and the disks' own caches, until the next reboot.
pub fn cache_of_boot() -> io::Result<[u8; 16]> {
    host::boot().map_or_else(host::random, |boot| Ok(host::digest(&boot)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checksums_and_redundancy_are_found_through_partitions_and_layers() {
        for (name, value, rereads) in [
            ("queue/stable_writes", "0", false),
            ("queue/stable_writes", "1", true),
            ("md/level", "raid0", false),
            ("md/level", "raid1", true),
            ("slaves/md0/md/level", "raid6", true),
            ("slaves/drbd0/dev", "147:0", true),
            ("slaves/dm-1/dm/name", "vg-db_rimage_0", true),
            ("slaves/sda/dev", "8:0", false),
        ] {
            let sysfs = tempfile::tempdir().unwrap();
            let [disk, partition] = ["disk", "disk/part"].map(|name| sysfs.path().join(name));
            fs::create_dir_all(&partition).unwrap();
            fs::create_dir_all(disk.join(name).parent().unwrap()).unwrap();
            fs::write(disk.join(name), format!("{value}\n")).unwrap();
            assert_eq!(
                [&disk, &partition].map(|entry| rereads_buffers(entry)),
                [rereads; 2],
                "{name}"
            );
        }
    }
}
