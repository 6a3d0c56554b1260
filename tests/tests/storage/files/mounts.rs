//! Files and devices that the kernel is using too, or takes away.

use std::os::unix::fs::MetadataExt;

use zcstore_client::Access;
use zcstore_harness::{FileSystem, Process, Wire};

use super::{failures, serve_once, shell};
use crate::drive::Loop;
use crate::rig::{CAPACITY, FILE, Folder, Rig};

fn folder_with_image() -> Folder {
    let folder = Folder::new();
    folder.write("disk.img", &vec![0; CAPACITY]);
    folder
}

/// A target that runs after `script`, in a mount namespace that goes with it.
fn after(script: &str) -> [&str; 5] {
    ["unshare", "--mount", "sh", "-ec", script]
}

#[test]
#[ignore = "needs root and loop devices: .ci/run"]
fn a_file_is_not_shared_with_a_loop_device_unless_both_only_read() {
    for (loop_flags, flags, is_served) in [
        ("", "", false),
        ("", "--read-only", false),
        ("--read-only", "", false),
        ("--read-only", "--read-only", true),
    ] {
        let folder = folder_with_image();
        shell(&folder, "ln disk.img alias.img");
        let device = Loop::with(loop_flags, folder.path("alias.img"));
        let flags = format!("--backing-file disk.img {flags}");
        if is_served {
            serve_once(&folder, &flags);
        } else {
            folder.target(&flags).wait().exited(1).logged(&format!("attached to {}", device.path));
        }
    }
}

#[test]
#[ignore = "needs root and loop devices: .ci/run"]
fn a_write_protected_device_is_served_only_for_reading() {
    let folder = folder_with_image();
    let device = Loop::with("--read-only", folder.path("disk.img"));
    let flags = format!("--backing-file {}", device.path);
    folder.target(&flags).wait().exited(1).logged("write-protected").logged("--read-only");
    serve_once(&folder, &format!("{flags} --read-only"));
}

#[test]
#[ignore = "needs root and loop devices: .ci/run"]
fn a_device_that_shrinks_fails_every_flush() {
    let folder = folder_with_image();
    let device = Loop::with("", folder.path("disk.img"));
    let rig = Rig::with(Wire::Shm, folder, &format!("--backing-file {}", device.path));
    let mut volume = rig.volume();
    shell(
        &rig.folder,
        &format!("truncate --size 1M disk.img; losetup --set-capacity {}", device.path),
    );
    volume.flush().unwrap_err();
    volume.read_at(&mut [0; 4096], 0).unwrap_err();
}

#[test]
#[ignore = "needs root and loop devices: .ci/run"]
fn nothing_is_durable_on_a_file_system_that_is_unmounted_or_mounted_over() {
    for change in ["umount --lazy", "mount -t tmpfs none"] {
        let (disk, folder) = (FileSystem::new("ext4", 32 << 20), Folder::new());
        let path = disk.path.display();
        let flags = format!("--backing-file {path}/disk.img --capacity 8M");
        let rig = Rig::under(&after(r#"exec "$0" "$@""#), Wire::Shm, folder, &flags);
        let connection = rig.connect(Access::ReadWrite);
        shell(
            &rig.folder,
            &format!("nsenter -t {} --mount {change} {path}", rig.servers.target.id()),
        );
        assert_eq!(failures(connection)[2..], [true; 3], "{change}");
    }
}

#[test]
#[ignore = "needs root and loop devices: .ci/run"]
fn on_xfs_a_snapshot_raises_no_alarm_and_restoring_it_in_place_does() {
    let disk = FileSystem::new("xfs", 300 << 20);
    let rig =
        Rig::with(Wire::Shm, Folder::under(&disk.path), &format!("{FILE} --admin-socket admin"));
    let mut volume = rig.volume();
    volume.write_at(&vec![1; CAPACITY], 0).unwrap();
    let mut snapshot =
        rig.folder.command("zcstore", "admin --socket admin snapshot default copy.img");
    Process::spawn(&mut snapshot).wait().exited(0);
    assert_eq!(rig.folder.path("copy.img").metadata().unwrap().mode() & 0o777, 0o600);
    shell(&rig.folder, "cp --reflink disk.img other.img; touch -m disk.img");
    assert_eq!(failures(rig.connect(Access::ReadWrite)), [false; 5]);
    shell(&rig.folder, "cp --reflink copy.img disk.img");
    volume.read_at(&mut [0; 4096], 0).unwrap_err();
}

#[test]
#[ignore = "needs root and loop devices: .ci/run"]
fn tmpfs_in_place_of_a_disk_has_to_be_asked_for() {
    let folder = Folder::under("/var/tmp");
    shell(&folder, "mkdir disk");
    let start = |flags: &str| {
        let wrapper = after(r#"mount -t tmpfs none disk; exec "$0" "$@""#);
        let flags = format!("--listen-port 0 {flags}");
        Process::spawn(&mut folder.command_under(&wrapper, "target_rdma", &flags))
    };
    let volume = "--backing-file disk/a.img --capacity 1M";
    start(volume).wait().exited(2).logged("on tmpfs").logged("--volatile");
    start(&format!("{volume} --volatile")).logs("a.img: volume of 1 MiB");
    let config = "[[volume]]\nname = 'a'\nfile = 'disk/b.img'\ncapacity = '1M'\nvolatile = true\n";
    folder.write("target.toml", config.as_bytes());
    start("--config target.toml").logs("b.img: volume of 1 MiB");
}
