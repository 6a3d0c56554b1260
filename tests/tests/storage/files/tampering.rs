//! What other programs do to a file while it is served.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, symlink};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::process::Signal;
use zcstore_client::{Access, Cause, DiskFile};
use zcstore_harness::{Process, Wire, wait_for};
use zcstore_os::disk;

use super::{failures, shell};
use crate::library::{fate_after_restart, open};
use crate::rig::{CAPACITY, FILE, Folder, MIB, Rig};

/// A rig that serves `link`, which leads to `folder/disk.img`.
fn through_a_link() -> Rig {
    let folder = Folder::new();
    shell(&folder, "mkdir folder; truncate --size 8M folder/disk.img other.img");
    symlink("folder/disk.img", folder.path("link")).unwrap();
    Rig::with(Wire::Shm, folder, "--backing-file link")
}

#[test]
fn nothing_is_durable_in_a_file_that_its_user_would_not_find() {
    for change in [
        "rm folder/disk.img",
        "mv other.img folder/disk.img",
        "mv folder/disk.img old.img; mv other.img folder/disk.img",
        "ln folder/disk.img backup.img; rm folder/disk.img",
        "mv folder/disk.img folder/.nfs0001",
        "ln -sf other.img link",
        "mv folder old; mkdir folder; mv other.img folder/disk.img",
    ] {
        let rig = through_a_link();
        let connection = rig.connect(Access::ReadWrite);
        shell(&rig.folder, change);
        assert_eq!(failures(connection)[2..], [true; 3], "{change}");
    }
}

#[test]
fn a_file_that_has_only_been_moved_stays_in_service() {
    for change in ["mv folder/disk.img moved.img", "mv folder moved", "rm link"] {
        let rig = through_a_link();
        let connection = rig.connect(Access::ReadWrite);
        shell(&rig.folder, change);
        assert_eq!(failures(connection), [false; 5], "{change}");
        rig.servers.target.logs("link: it has been moved to ");
    }
}

#[test]
fn a_flush_waits_for_a_file_to_be_put_back() {
    let rig = through_a_link();
    let disk = open(&rig);
    let mut file = DiskFile::new(&disk).unwrap();
    file.write_at(&[7; 4096], 0).unwrap();
    shell(&rig.folder, "ln -sf other.img link");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            rig.servers.target.logs("cannot serve the volume now");
            shell(&rig.folder, "ln -sf folder/disk.img link");
        });
        file.flush().unwrap();
    });
}

#[test]
fn nothing_is_read_or_written_after_a_truncation_whatever_follows_it() {
    for (wire, change) in [
        (Wire::Shm, "cp backup.img disk.img"),
        (Wire::Tcp, "cp backup.img disk.img"),
        (Wire::Shm, "cp -a backup.img disk.img"),
        (Wire::Shm, "head -c 1M backup.img >disk.img"),
        (Wire::Shm, "cat backup.img backup.img >disk.img"),
        (Wire::Shm, "truncate --size 1M disk.img"),
        (Wire::Shm, "truncate --size 1M disk.img; truncate --size 8M disk.img"),
    ] {
        let rig = Rig::with(wire, Folder::new(), FILE);
        rig.folder.write("backup.img", &vec![7; CAPACITY]);
        let connection = rig.connect(Access::ReadWrite);
        // The target sleeps through all of it.
        rig.servers.target.freeze();
        shell(&rig.folder, change);
        let restored = rig.folder.read("disk.img");
        rig.servers.target.signal(Signal::CONT);
        assert_eq!(failures(connection), [true; 5], "{change}");
        assert!(rig.folder.read("disk.img") == restored, "{change}");
    }
}

#[test]
fn a_read_only_volume_is_guarded_too() {
    let rig = Rig::on_image(&vec![1; MIB], "--read-only");
    let mut volume = rig.volume();
    rig.folder.write("disk.img", &vec![2; MIB]);
    volume.read_at(&mut [0; 4096], 0).unwrap_err();
}

#[test]
fn an_overwritten_file_is_another_volume_even_with_its_old_attributes() {
    let mut rig = Rig::new(FILE);
    let (disk, reader) = (open(&rig), rig.connect(Access::ReadOnly));
    shell(&rig.folder, "cp -a disk.img backup.img");
    rig.servers.target.freeze();
    shell(&rig.folder, "cp -a backup.img disk.img");
    rig.servers.target.signal(Signal::CONT);
    assert!(failures(reader)[0]);
    let _ = rustix::fs::removexattr(rig.folder.path("disk.img"), "user.zcstore.overwritten");
    assert_eq!(fate_after_restart(&mut rig, &disk, FILE), Some(Cause::OtherVolume));

    let disk = open(&rig);
    assert_eq!(fate_after_restart(&mut rig, &disk, FILE), None);
}

#[test]
fn an_overwriting_just_before_a_stop_is_remembered() {
    let mut rig = Rig::new(FILE);
    let disk = open(&rig);
    rig.servers.target.freeze();
    rig.folder.write("disk.img", &vec![7; CAPACITY]);
    rig.servers.target.signal(Signal::TERM);
    rig.servers.target.signal(Signal::CONT);
    rig.servers.target.prints("Stats");
    assert_eq!(fate_after_restart(&mut rig, &disk, FILE), Some(Cause::OtherVolume));
}

#[test]
fn an_idle_file_is_watched_too_and_a_reload_serves_it_anew() {
    let rig = Rig::new(&format!("{FILE} --admin-socket admin"));
    rig.folder.write("disk.img", &vec![7; CAPACITY]);
    rig.servers.target.logs("Reload to serve it as a new volume");
    Process::spawn(&mut rig.folder.command("zcstore", "admin --socket admin reload"))
        .wait()
        .exited(0);
    assert!(rig.contents() == vec![7; CAPACITY]);
}

#[test]
fn a_short_run_of_writes_in_place_is_noticed_at_its_end_and_a_long_one_before() {
    for is_short in [true, false] {
        // This file system can be watched wherever the tests run, and has no dirty page to show.
        let rig = Rig::with(Wire::Shm, Folder::under("/dev/shm"), crate::rig::VOLATILE_FILE);
        let mut volume = rig.volume();
        let file = File::options().write(true).open(rig.folder.path("disk.img")).unwrap();
        let mut write = || {
            file.write_all_at(&[7; 4096], 0).unwrap();
            volume.flush()
        };
        if is_short {
            (0..3).for_each(|_| write().unwrap());
            drop(file);
        } else {
            wait_for("a flush to fail", || write().err());
        }
        // A process that another test is just starting may have the file open for a moment.
        wait_for("a flush to fail", || volume.flush().err());
        volume.read_at(&mut [0; 4096], 0).unwrap_err();
    }
}

#[test]
fn a_run_of_changes_that_are_no_writes_raises_no_alarm() {
    let rig = Rig::on_image(&vec![0; MIB], "");
    let mut volume = rig.volume();
    let backup = File::open(rig.folder.path("disk.img")).unwrap();
    for _ in 0..4 {
        shell(&rig.folder, "touch --no-create -m disk.img");
        volume.flush().unwrap();
    }
    drop(backup);
    shell(&rig.folder, "touch disk.img");

    // As `fallocate --dig-holes` does it.
    let file = File::options().write(true).open(rig.folder.path("disk.img")).unwrap();
    for block in 0..40 {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(&file, punch, block * 16384, 8192).unwrap();
        volume.flush().unwrap();
    }
    drop(file);
    volume.flush().unwrap();
}

#[test]
#[ignore = "needs Linux 6.5, and ext4 or XFS: .ci/run"]
fn one_write_in_place_is_noticed_before_it_is_read() {
    let rig = Rig::on_image(&vec![1; MIB], "");
    let mut volume = rig.volume();
    shell(&rig.folder, "echo x | dd of=disk.img conv=notrunc");
    assert!(disk::has_dirty_pages(&File::open(rig.folder.path("disk.img")).unwrap(), 4096));
    volume.read_at(&mut [0; 4096], 0).unwrap_err();
}

#[test]
fn what_leaves_the_data_alone_raises_no_alarm() {
    for folder in [Folder::new(), Folder::under("/dev/shm")] {
        // Its pages are still dirty when the target starts.
        folder.write("disk.img", &vec![1; CAPACITY]);
        let rig = Rig::with(Wire::Shm, folder, crate::rig::VOLATILE_FILE);
        for change in [
            "touch disk.img",
            "for _ in 1 2 3 4; do touch -m disk.img; done",
            "chmod 640 disk.img",
            "cat disk.img >backup.img; touch -m disk.img",
            "cp --reflink=auto disk.img backup.img",
            "ln disk.img link.img; rm link.img",
            "true 3<>disk.img",
            "fallocate --length 8M disk.img",
            "truncate --size 8M disk.img",
            "truncate --size 9M disk.img",
            "fallocate --length 10M disk.img",
            "dd if=/dev/zero bs=4K count=256 >>disk.img",
            "dd if=/dev/zero of=disk.img bs=4K seek=2304 count=256 conv=notrunc",
            "touch -m disk.img",
        ] {
            let connection = rig.connect(Access::ReadWrite);
            shell(&rig.folder, change);
            assert_eq!(failures(connection), [false; 5], "{change}");
        }
        let mut volume = rig.volume();
        volume.discard(0, CAPACITY as u64).unwrap();
        volume.write_zeroes(0, CAPACITY as u64).unwrap();
        volume.flush().unwrap();
        assert_eq!(fs::metadata(rig.folder.path("disk.img")).unwrap().len(), 11 * MIB as u64);
    }
}
