//! A file volume on a machine that lacks something, or on a disk that fails.

use rustix::process::Resource;
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};
use zcstore_client::{Access, Error, Failure};
use zcstore_harness::{BlockingIo, Wire, model, noise};

use crate::rig::{CAPACITY, FILE, Folder, MIB, Rig};

#[test]
fn a_file_on_tmpfs_has_to_be_asked_for_and_then_works() {
    let folder = Folder::under("/dev/shm");
    folder.target(FILE).wait().exited(2).logged("on tmpfs").logged("--volatile");
    assert!(!folder.path("disk.img").exists());

    let rig = Rig::with(Wire::Shm, Folder::under("/dev/shm"), crate::rig::VOLATILE_FILE);
    rig.servers.target.logs("using the page cache in place of O_DIRECT: it is on tmpfs");
    model::run(&rig.connect(Access::ReadWrite), 0..CAPACITY, 1, 1000);
}

#[test]
fn a_low_memlock_limit_works_and_says_so() {
    // Root's programs would ignore the limit. Any other user has no such capability to give up.
    let _ = remove_capability_from_bounding_set(CapabilitySet::IPC_LOCK);
    for (wire, most) in [(Wire::Shm, MIB), (Wire::Tcp, MIB), (Wire::Shm, 0)] {
        let rig = Rig::with(wire, Folder::new(), FILE);
        rig.servers.target.limit(Resource::Memlock, most as u64);
        model::run(&rig.connect(Access::ReadWrite), 0..CAPACITY, 1, 1000);
        // Some kernels count the ring itself against the limit.
        let warnings = ["using unregistered buffers", "using threads in place of io_uring"];
        let log = || rig.servers.target.log();
        zcstore_harness::wait_for("a warning", || warnings.iter().find(|it| log().contains(**it)));
    }
}

#[test]
fn a_full_disk_fails_only_the_writes_that_do_not_fit() {
    for wire in [Wire::Shm, Wire::Tcp] {
        let rig = Rig::with(wire, Folder::new(), FILE);
        let (mut disk, data) =
            (BlockingIo::new(rig.connect(Access::ReadWrite), 8192), noise(1, 8192));
        // The limit is on every file, so it must leave room for the next connection's rings.
        rig.servers.target.limit(Resource::Fsize, 4 * MIB as u64);
        for offset in [4 * MIB - 4096, 5 * MIB] {
            assert_eq!(disk.write(offset as u64, &data), Err(Error::Failed(Failure::NoSpace)));
        }
        disk.write(0, &data).unwrap();
        assert!(disk.read(0, 8192).unwrap() == data);
        rig.volume().flush().unwrap();

        rig.folder.write("in", &data);
        rig.run("put in --shared --offset 6M").exited(1).logged("cannot write at offset 6291456");
    }
}
