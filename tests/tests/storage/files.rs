//! What a target does with its backing file, and what it refuses to do.

mod formats;
mod missing;
mod mounts;
mod tampering;

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use zcstore_client::{Access, Connection, Error, Failure, Request};
use zcstore_harness::{BlockingIo, Process, Wire, complete, noise};

use crate::rig::{CAPACITY, FILE, Folder, MIB, Rig};

#[track_caller]
fn shell(folder: &Folder, script: &str) {
    let mut command = Command::new("sh");
    Process::spawn(command.args(["-ec", script]).current_dir(folder.path(""))).wait().exited(0);
}

#[track_caller]
fn serve_once(folder: &Folder, flags: &str) {
    let mut target = folder.target(flags);
    target.prints("listening on ");
    target.stop().exited(0);
}

/// Whether a read, a write, a forced write, a forced write of zeroes and a flush fail.
fn failures(connection: Connection) -> [bool; 5] {
    let (Ok(mut buffers), Ok(mut queue)) = (connection.lend(3, 4096), connection.open_queue(1))
    else {
        return [true; 5];
    };
    let mut buffer = || buffers.pop().unwrap();
    let requests = [
        Request::read(0, buffer()),
        Request::write(0, buffer()),
        Request::write(0, buffer()).force_unit_access(),
        Request::write_zeroes(0, 4096).force_unit_access(),
        Request::flush(),
    ];
    requests
        .map(|request| queue.submit(request).is_err() || complete(&mut queue)[0].result.is_err())
}

#[test]
fn a_missing_file_is_created_sparse_and_private() {
    let rig = Rig::new("--backing-file disk.img --capacity 8G");
    let (mut volume, last) = (rig.volume(), (8 << 30) - 4);
    let mut found = [0xEE; 8];
    volume.write_at(b"last", last).unwrap();
    volume.read_at(&mut found, last - 4).unwrap();
    assert_eq!(&found, b"\0\0\0\0last");

    let file = rig.folder.path("disk.img").metadata().unwrap();
    assert_eq!((file.len(), file.mode() & 0o777), (8 << 30, 0o600));
    assert!(file.blocks() * 512 < MIB as u64);
}

#[test]
fn a_mistake_creates_nothing_and_resizes_nothing() {
    let (folder, image) = (Folder::new(), noise(1, MIB));
    folder.write("disk.img", &image);
    folder.write("ragged.img", &image[..1000]);
    for (flags, complaint) in [
        ("disk.img --capacity 2M", "is never resized"),
        ("disk.img --block-count 300", "is never resized"),
        ("disk.img --block-size 256", "a power of two from 512"),
        ("ragged.img", "make it 1024"),
        ("new.img", "give a --capacity"),
        ("new.img --capacity 1000", "make it 1024"),
        ("new.img --capacity 1M --read-only", "does not exist"),
        ("absent/new.img --capacity 1M", "its folder does not exist"),
        (".", "neither a file nor a block device"),
    ] {
        folder.target(&format!("--backing-file {flags}")).wait().exited(2).logged(complaint);
    }
    assert!(folder.read("disk.img") == image && folder.read("ragged.img") == image[..1000]);
    assert!(!folder.path("new.img").exists());
}

#[test]
fn only_targets_that_read_can_share_a_file() {
    let (folder, reader) = (Folder::new(), "--backing-file shared.img --read-only");
    folder.write("shared.img", &[0; 4096]);
    let holders = [FILE, reader, reader].map(|flags| folder.target(flags));
    holders.iter().for_each(|target| drop(target.prints("listening on ")));
    let latecomers = ["disk.img", "disk.img --read-only", "shared.img"];
    for mut target in latecomers.map(|flags| folder.target(&format!("--backing-file {flags}"))) {
        target.wait().exited(1).logged("in use by another target");
    }
}

#[test]
fn the_file_is_the_raw_image() {
    for wire in [Wire::Shm, Wire::Tcp] {
        let (folder, mut image) = (Folder::new(), noise(1, CAPACITY));
        folder.write("disk.img", &image);
        let rig = Rig::with(wire, folder, FILE);
        assert!(rig.contents() == image);

        let (mut volume, data) = (rig.volume(), noise(2, 3 * MIB));
        volume.write_at(&data, 12_345).unwrap();
        image[12_345..][..data.len()].copy_from_slice(&data);
        volume.write_zeroes(100_000, 200_000).unwrap();
        image[100_000..300_000].fill(0);
        assert!(rig.folder.read("disk.img") == image);
    }
}

#[test]
fn blocks_can_have_512_bytes() {
    for (length, flags) in [(MIB, "--block-size 512"), (MIB + 512, "")] {
        let mut image = noise(1, length);
        let rig = Rig::on_image(&image, flags);
        let mut disk = BlockingIo::new(rig.connect(Access::ReadWrite), 512);
        assert_eq!(disk.connection.geometry().io_alignment, 512);
        for offset in [512, length - 512] {
            disk.write(offset as u64, &[7; 512]).unwrap();
            image[offset..][..512].fill(7);
        }
        assert!(matches!(disk.write(256, &[7; 256]), Err(Error::Invalid(_))));
        assert!(rig.contents() == image && rig.folder.read("disk.img") == image);
    }
}

#[test]
fn a_read_only_volume_refuses_every_change() {
    let image = noise(1, MIB);
    for source in ["--backing-file", "--capacity 1M --binary-content"] {
        let folder = Folder::new();
        folder.write("disk.img", &image);
        let rig = Rig::with(Wire::Shm, folder, &format!("--read-only {source} disk.img"));
        let mut volume = rig.volume();
        let refused = Err(Error::Failed(Failure::ReadOnly));
        assert_eq!(volume.write_at(&[1; 4096], 0), refused);
        assert_eq!(volume.write_zeroes(0, 4096), refused);
        assert_eq!(volume.discard(0, 4096), refused);
        volume.flush().unwrap();
        rig.run("put disk.img --offset 0").exited(1).logged("read-only");
        rig.servers.initiator("--operation write").wait().exited(2).logged("read-only");
        assert!(rig.contents() == image && rig.folder.read("disk.img") == image);
    }
}

#[test]
fn the_benchmark_overwrites_a_file_only_when_allowed() {
    let (image, brief) = (noise(1, MIB), "--run-limit-operation-count 300");
    let rig = Rig::on_image(&image, "");
    rig.servers.benchmark(brief);
    for load in ["--operation write", "--operation mixed"] {
        rig.servers.initiator(load).wait().exited(2).logged("--allow-overwrite");
    }
    assert!(rig.folder.read("disk.img") == image);

    let load = format!("--operation write --validate-writes {brief}");
    rig.servers.benchmark(&format!("{load} --allow-overwrite"));
    assert!(rig.folder.read("disk.img") != image);
    Rig::new("--capacity 8M").servers.benchmark(&load);
}

#[test]
fn under_nvidias_names_a_file_stays_on_loopback() {
    for name in ["doca_storage_zero_copy_target_rdma", "doca_storage_target_rdma"] {
        let folder = Folder::new();
        let mut command = folder.command("target_rdma", &format!("--listen-port 0 {FILE}"));
        let ready = Process::spawn(command.arg0(name)).prints("listening on ");
        assert!(ready.starts_with("listening on 127.0.0.1:"), "{ready}");
    }
}
