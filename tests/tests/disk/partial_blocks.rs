//! A client without a claim never reads a block to write it back.

use zcstore_client::{Access, Cause, Disk, DiskFile, Request};

use crate::rig::{FILE, Rig};
use crate::{options, run};

const BLOCKS: &str = "--backing-file disk.img --capacity 8M --block-size 4096";

fn open_shared(rig: &Rig) -> Disk {
    let mut options = options(rig.options());
    options.connection.access = Access::ReadWrite;
    Disk::open(&options).unwrap()
}

#[test]
fn a_shared_disk_refuses_part_of_a_block_before_it_writes_anything() {
    let rig = Rig::new(BLOCKS);
    let disk = open_shared(&rig);
    let (mut queue, mut file) = (disk.open_queue(1).unwrap(), DiskFile::new(&disk).unwrap());
    file.write_at(&[1; 8192], 0).unwrap();
    let mut buffers = disk.lend(3, 4608).unwrap();
    for request in [
        Request::write(0, buffers.remove(0)),
        Request::write(512, buffers.remove(0)).length(4096),
        Request::write_zeroes(0, 4097),
    ] {
        let error = queue.submit(request).unwrap_err().error;
        assert!(error.cause() == Cause::Invalid && error.to_string().contains("4096"), "{error}");
    }
    assert_eq!(file.write_at(&vec![2; (1 << 20) + 1], 0).unwrap_err().cause(), Cause::Invalid);
    run(&mut queue, Request::read(1, buffers.remove(0))).result.unwrap();
    run(&mut queue, Request::discard(1, 4096)).result.unwrap();
    assert_eq!(rig.contents()[..8192], [1; 8192]);
}

#[test]
fn a_shared_disk_refuses_what_larger_blocks_have_made_partial() {
    let mut rig = Rig::new(&format!("{FILE} --block-size 512"));
    let mut file = DiskFile::new(&open_shared(&rig)).unwrap();
    file.write_at(&[1; 512], 512).unwrap();
    rig.restart_target(BLOCKS);
    assert_eq!(file.write_at(&[2; 512], 512).unwrap_err().cause(), Cause::Invalid);
    assert_eq!(rig.contents()[512..1024], [1; 512]);
}

#[test]
fn a_volume_claims_before_it_writes_part_of_a_block() {
    let rig = Rig::new(BLOCKS);
    let (mut volume, other) = (rig.volume(), rig.volume());
    assert_eq!(volume.write_at(&[1; 4097], 0).unwrap_err().cause(), Cause::Claimed);
    assert_eq!(volume.write_zeroes(1, 1).unwrap_err().cause(), Cause::Claimed);
    volume.write_at(&[2; 4096], 4096).unwrap();

    other.close().unwrap();
    volume.write_at(&[3], 1).unwrap();
    assert_eq!([0, 1, 4096].map(|offset| rig.contents()[offset]), [0, 3, 2]);
    let other =
        zcstore_client::Volume::open(&zcstore_harness::Deployment::options(&rig.servers.channel));
    assert_eq!(other.unwrap_err().cause(), Cause::Claimed);
}
