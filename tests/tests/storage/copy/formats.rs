//! `zcstore put` stores the disk inside a qcow2 image, and takes no other container for a disk.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use zcstore_harness::{Process, noise};

use super::put_from_pipe;
use crate::rig::{CAPACITY, MIB, Rig};

/// Unlike `qemu-img`, this does not pad the file to a whole sector.
const PACK: &str = "qemu-io -c 'write -c -P 7 0 64K' image";
const SECRET: &str = "--object secret,id=key,data=key";

/// Runs a shell's command line in the rig's folder.
#[track_caller]
fn shell(rig: &Rig, line: &str) {
    let mut command = Command::new("sh");
    Process::spawn(command.args(["-ec", line]).current_dir(rig.folder.path(""))).wait().exited(0);
}

/// A rig whose volume is full of old data, with a disk in `raw` that has holes and can be compressed.
fn rig() -> (Rig, Vec<u8>, Vec<u8>) {
    let (old, mut disk) = (noise(1, CAPACITY), vec![0; 6 * MIB + 512]);
    for start in [4096, 3 * MIB + 5, disk.len() - 70_000] {
        let text = noise(start as u64, 70_000).into_iter().map(|byte| b'a' + byte % 16);
        disk.splice(start..start + 70_000, text);
    }
    let rig = Rig::on_image(&old, "");
    rig.folder.write("raw", &disk);
    rig.folder.write("old", &old);
    (rig, old, disk)
}

#[test]
fn a_container_is_refused_from_a_file_and_a_pipe_unless_its_bytes_are_wanted() {
    let (rig, old, _) = rig();
    for (place, magic, advice) in [
        (0, &b"KDMV"[..], "qemu-img convert -f vmdk"),
        (0, b"vhdxfile", "qemu-img convert -f vhdx"),
        (0, b"QED\0", "qemu-img convert -f qed"),
        (0, b"QFI\xFB\0\0\0\x03", "qcow2"),
        (64, b"\x7F\x10\xDA\xBE", "qemu-img convert -f vdi"),
        (8192 - 512, b"conectix", "qemu-img convert -f vpc"),
        (0, b"\x1F\x8B\x08", "gzip"),
        (0, b"\xFD7zXZ\0", "xz"),
        (0, b"\x28\xB5\x2F\xFD", "zstd"),
        (0, b"BZh11AY&SY", "bzip2"),
        (0, b"PK\x03\x04", "zip"),
        (257, b"ustar", "tar"),
    ] {
        let mut file = vec![1; 8192];
        file[place..][..magic.len()].copy_from_slice(magic);
        rig.folder.write("in", &file);
        for refused in [rig.run("put in"), put_from_pipe(&rig, "", &file)] {
            refused.exited(1).logged(advice).logged("--format raw");
        }
        assert!(rig.contents()[..MIB] == old[..MIB]);
        rig.run("put in --format raw --offset 1M").exited(0);
        put_from_pipe(&rig, "--format raw --offset 1032K", &file).exited(0);
        assert!(rig.contents()[MIB..][..2 * file.len()] == file.repeat(2));
    }
}

#[test]
fn a_footer_at_the_end_of_a_long_pipe_fails_the_copy() {
    let (rig, _, disk) = rig();
    let image = [&disk[..MIB - 100], b"conectix", &[0; 504]].concat();
    put_from_pipe(&rig, "", &image).exited(1).logged("no whole copy").logged("-f vpc");
}

#[test]
fn a_take_over_that_is_refused_leaves_the_writer_its_volume() {
    let (rig, ..) = rig();
    let mut writer = rig.volume();
    put_from_pipe(&rig, "--take-over", b"\x1F\x8B\x08").exited(1).logged("gzip");
    put_from_pipe(&rig, "--take-over --length 9M", b"long").exited(2);
    writer.write_at(&[1; 4096], 0).unwrap();
}

#[test]
#[ignore = "needs qemu-img: .ci/run"]
fn the_disk_in_a_qcow2_image_replaces_old_data_and_keeps_its_holes() {
    let (rig, old, disk) = rig();
    for (options, flags, offset) in [
        ("", "", 0),
        ("-c", "", 0),
        ("-c -o cluster_size=2M", "--offset 777", 777),
        ("-o compat=0.10", "--format qcow2", 0),
        ("-o cluster_size=512,refcount_bits=1", "--take-over", 0),
        ("-o preallocation=metadata,lazy_refcounts=on", "", 0),
    ] {
        shell(&rig, &format!("qemu-img convert -O qcow2 {options} raw image"));
        rig.run("put old").exited(0);
        rig.run(&format!("put image {flags}")).exited(0).logged("stored 6291968 bytes");
        let expected = [&old[..offset], &disk, &old[offset + disk.len()..]].concat();
        assert!(rig.contents() == expected, "{options}");
        let allocated = rig.folder.path("disk.img").metadata().unwrap().blocks() as usize * 512;
        assert!(allocated < 3 * MIB, "{options}: {allocated}");
    }
    shell(&rig, &format!("qemu-img create -f qcow2 image 64K; {PACK}"));
    rig.run("put image").exited(0);
    assert!(rig.contents()[..64 << 10] == [7; 64 << 10]);

    // A zero cluster keeps its old data in the file, and so does a snapshot.
    shell(
        &rig,
        "qemu-img create -f qcow2 -o cluster_size=1K image 1M
         qemu-io -c 'write -P 1 0 1M' image; qemu-img snapshot -c before image
         qemu-io -c 'write -P 2 0 200K' -c 'write -z 3K 100K' image",
    );
    rig.run("put image --shared").exited(0);
    let runs = [(2, 3), (0, 100), (2, 97), (1, 824)].map(|(byte, kib)| vec![byte; kib << 10]);
    assert!(rig.contents()[..MIB] == runs.concat());
}

#[test]
#[ignore = "needs qemu-img: .ci/run"]
fn a_qcow2_image_that_cannot_be_read_whole_is_refused_before_the_first_write() {
    let (rig, old, _) = rig();
    let patch =
        |byte, place| format!("printf '\\{byte}' | dd of=image bs=1 seek={place} conv=notrunc");
    let convert = |options, then| format!("qemu-img convert -O qcow2 {options} raw image; {then}");
    let create = |options| format!("qemu-img create -f qcow2 {options} image 6M");
    let shorten = |size| format!("truncate --size {size} image");
    let spoil = "head -c 999 /dev/zero | tr '\\0' '\\377' | dd of=image bs=64K seek=5 conv=notrunc";
    for (line, reason) in [
        (create("-b raw -F raw"), "needs a backing file"),
        (create("-o data_file=data"), "data is in another file"),
        (create(&format!("{SECRET} -o encrypt.format=aes,encrypt.key-secret=key")), "encrypted"),
        (create("-o compression_type=zstd"), "zstd"),
        (create("-o extended_l2=on"), "subclusters"),
        (convert("", patch(1, 79)), "not closed cleanly"),
        (convert("", patch(2, 79)), "marked as corrupt"),
        (convert("", patch(0, 39)), "damaged"),
        (convert("", shorten("-64K")), "cut short"),
        (convert("", shorten("260K")), "cut short"),
        (convert("", shorten("100")), "damaged"),
        (convert("-c", shorten("-1K")), "cut short"),
        (format!("{}; {PACK}; {}", create(""), shorten("-9")), "cut short"),
        (convert("-c", spoil.into()), "damaged"),
    ] {
        shell(&rig, &line);
        rig.run("put image").exited(1).logged(reason);
        assert!(rig.contents() == old, "{line}");
    }
    shell(&rig, "qemu-img create -f qcow2 image 1P");
    rig.run("put image").exited(2).logged("nothing was copied");
    rig.run("put raw --format qcow2").exited(1).logged("not a qcow2 image");
}

#[test]
#[ignore = "needs qemu-img: .ci/run"]
fn no_damage_to_a_qcow2_image_crashes_put() {
    let (rig, ..) = rig();
    shell(&rig, "qemu-img convert -O qcow2 -c -o cluster_size=4K raw image");
    let image = rig.folder.read("image");
    // The header, and the first entries of each kind of table.
    let tables = (1..=4).flat_map(|cluster| (0..16).map(move |byte| cluster * 4096 + byte));
    for place in (4..120).chain(tables).step_by(3) {
        let mut damaged = image.clone();
        damaged[place] ^= 0xFF;
        rig.folder.write("damaged", &damaged);
        let ended = rig.run("put damaged");
        assert!(matches!(ended.code, Some(0..=2)), "byte {place}: {ended:?}");
    }
}

#[test]
#[ignore = "needs qemu-img: .ci/run"]
fn a_copy_of_a_disk_that_holds_a_qcow2_image_is_never_converted_unasked() {
    let (rig, _, disk) = rig();
    shell(&rig, "qemu-img convert -O qcow2 raw image");
    rig.run("put image --format raw").exited(0);
    let guests = rig.contents();
    for flags in ["", "--length 4M", "--length 7000000"] {
        rig.run(&format!("get backup {flags}")).exited(0);
        rig.run("put backup").exited(1).logged("--format raw").logged("--format qcow2");
    }
    rig.run("put backup --format raw").exited(0);
    assert!(rig.contents() == guests);
    rig.run("put backup --format qcow2").exited(0);
    assert!(rig.contents()[..disk.len()] == disk);

    // The guest's image has filled its disk.
    shell(&rig, "qemu-img create -f qcow2 -o preallocation=full full 1M");
    let full = Rig::on_image(&rig.folder.read("full"), "--format raw");
    full.run("get backup").exited(0);
    full.run("put backup").exited(1).logged("--format raw");
}
