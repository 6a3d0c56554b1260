//! Files that hold a disk in a container, and disks that only look so.

use rustix::fs::{XattrFlags, setxattr};
use zcstore_harness::Wire;

use super::{serve_once, shell};
use crate::rig::{FILE, Folder, MIB, Rig};

const QCOW2: &[u8] = b"QFI\xFB\0\0\0\x03";

fn image(bytes: usize, offset: usize, magic: &[u8]) -> Vec<u8> {
    let mut image = vec![1; bytes];
    image[offset..][..magic.len()].copy_from_slice(magic);
    image
}

#[test]
fn a_container_is_refused_with_the_way_to_unpack_it_unless_it_is_called_raw() {
    for (image, flags, advice) in [
        (image(MIB, 0, QCOW2), "", "qemu-img convert -f qcow2 -O raw"),
        (image(MIB, 0, QCOW2), "--read-only", "-f qcow2"),
        (image(MIB, 0, QCOW2), "--capacity 10G", "-f qcow2"),
        (image(MIB + 16, 0, QCOW2), "", "-f qcow2"),
        (image(MIB, 0, b"KDMV"), "", "-f vmdk"),
        (image(MIB + 512, MIB, b"conectix"), "", "-f vpc"),
        (image(1000, 0, b"\x1F\x8B\x08"), "", "packed with gzip"),
        (image(MIB, 0, b"BZh11AY&SY"), "", "packed with bzip2"),
        (image(MIB, 257, b"ustar"), "", "packed with tar"),
    ] {
        let folder = Folder::new();
        folder.write("disk.img", &image);
        // A refusal must leave nothing that the next start takes for permission.
        for _ in 0..2 {
            let mut target = folder.target(&format!("--backing-file disk.img {flags}"));
            target.wait().exited(2).logged(advice).logged("--format raw");
        }
        assert!(folder.names() == ["disk.img"] && folder.read("disk.img") == image);
    }
    let image = image(MIB, 0, QCOW2);
    assert!(Rig::on_image(&image, "--format raw").contents() == image);
}

#[test]
fn a_disk_to_which_a_guest_has_written_a_magic_number_is_served_until_a_container_replaces_it() {
    let Rig { mut servers, folder, .. } = {
        let rig = Rig::with(Wire::Shm, Folder::new(), FILE);
        rig.volume().write_at(QCOW2, 0).unwrap();
        rig
    };
    servers.target.stop();
    for change in ["true", "truncate --size 9M disk.img", "mv disk.img a; mv a disk.img"] {
        shell(&folder, change);
        serve_once(&folder, "--backing-file disk.img --read-only");
        serve_once(&folder, "--backing-file disk.img");
    }
    for bytes in [MIB, 10 * MIB] {
        folder.write("disk.img", &image(bytes, 0, QCOW2));
        folder.target("--backing-file disk.img").wait().exited(2).logged("-f qcow2");
    }
}

#[test]
fn so_is_one_that_has_only_a_claim_of_version_1_to_show() {
    let folder = Folder::new();
    folder.write("disk.img", &image(MIB, 0, QCOW2));
    let claim = b"zcstore-claim-1 shared 0\n";
    setxattr(folder.path("disk.img"), "user.zcstore.claim", claim, XattrFlags::empty()).unwrap();
    serve_once(&folder, "--backing-file disk.img");
}
