//! Requests, their data and their errors.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::thread;

use rustix::process::Resource;
use zcstore_harness::{Wire, noise, suite};

use super::Export;
use super::client::*;
use super::model::Load;
use crate::rig::{CAPACITY, FILE, Folder, MEMORY, MIB, Rig};

fn a_load_on_several_connections_matches_the_model((wire, volume): (Wire, &str)) {
    let rig = Rig::with(wire, Folder::new(), volume);
    let export = Export::new(&rig, "");
    let load = Load::start(&rig, &export);
    load.advance(30);
    load.finish(&rig);
}

fn the_longest_requests_work_unaligned_and_side_by_side((wire, volume): (Wire, &str)) {
    let rig = Rig::with(wire, Folder::new(), &volume.replace("8M", "33M"));
    let (export, mut data) = (Export::new(&rig, ""), noise(1, MAX_PAYLOAD));
    let client = export.client();
    client.write(777, &data);
    client.run(Request::new(WRITE_ZEROES, 777 + 5, 17 * MIB)).unwrap();
    data[5..][..17 * MIB].fill(0);
    // Together they need more memory than the export has lent.
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| assert!(export.client().read(777, MAX_PAYLOAD).unwrap() == data));
        }
    });
    assert_eq!(client.read(0, MAX_PAYLOAD + 1), Err(EINVAL));
    assert_eq!(client.run(Request::write(0, &vec![1; MAX_PAYLOAD + 1])), Err(EINVAL));
    assert_eq!(client.read(776, 2), Ok(vec![0, data[0]]));
}

fn writes_to_parts_of_one_block_all_land((wire, volume): (Wire, &str)) {
    const CLIENTS: usize = 4;
    let rig = Rig::with(wire, Folder::new(), volume);
    let (export, data) = (Export::new(&rig, ""), noise(1, 1200));
    thread::scope(|scope| {
        for first in 0..CLIENTS {
            let pieces = data.chunks(3).enumerate().skip(first).step_by(CLIENTS);
            let batch = Vec::from_iter(pieces.map(|(index, it)| Request::write(3 * index, it)));
            let client = export.client();
            scope.spawn(move || assert!(client.pipeline(&batch).iter().all(Result::is_ok)));
        }
    });
    assert!(export.client().read(0, data.len()).unwrap() == data);
}

macro_rules! on_volume {
    ($module:ident, $wire:expr, $volume:expr) => {
        suite!(
            $module,
            ($wire, $volume),
            [],
            [
                a_load_on_several_connections_matches_the_model,
                the_longest_requests_work_unaligned_and_side_by_side,
                writes_to_parts_of_one_block_all_land,
            ]
        );
    };
}

on_volume!(memory, Wire::Shm, MEMORY);
on_volume!(file, Wire::Shm, FILE);
on_volume!(file_over_tcp, Wire::Tcp, FILE);

#[test]
fn buffers_come_as_they_are_needed_and_a_lack_of_them_fails_only_long_requests() {
    let rig = Rig::new(MEMORY);
    let (export, data) = (Export::new(&rig, ""), noise(1, 4 * MIB));
    let (client, lent) = (export.client(), || export.process.memory("RssShmem:") as usize);
    client.write(0, &data[..4096]);
    assert!(lent() < 3 * MIB, "{}", lent());
    client.write(0, &data[..MIB]);
    assert!((3 * MIB..4 * MIB).contains(&lent()), "{}", lent());

    // Shared memory counts as a file.
    export.process.limit(Resource::Fsize, 512 << 10);
    assert_eq!(client.run(Request::write(0, &vec![1; 2 * MIB])), Err(EIO));
    export.process.logs("there are no more buffers");
    // What this one lacks is less than what has been refused.
    client.write(0, &data[..MIB + (512 << 10)]);
    let batch = [1, 2, 3].map(|index| Request::write(index * MIB, &data[index * MIB..][..MIB]));
    assert!(client.pipeline(&batch).iter().all(Result::is_ok));
    assert!(rig.contents()[..4 * MIB] == data);
}

#[test]
fn a_bad_request_gets_the_specifications_error_and_changes_nothing() {
    let rig = Rig::new(MEMORY);
    let export = Export::new(&rig, "");
    let (batch, expected): (Vec<_>, Vec<_>) = [
        (Request::new(READ, CAPACITY - 1, 2), Err(EINVAL)),
        (Request::new(READ, usize::MAX, 2), Err(EINVAL)),
        (Request::new(TRIM, CAPACITY, 4096), Err(EINVAL)),
        (Request::write(CAPACITY - 1, &[1; 50_000]), Err(ENOSPC)),
        (Request::write(usize::MAX, &[1; 2]), Err(ENOSPC)),
        (Request::new(WRITE_ZEROES, 1, u32::MAX as usize), Err(ENOSPC)),
        (Request::new(99, 0, 4096), Err(EINVAL)),
        (Request::write(0, &[1; 100]).with(NO_HOLE), Err(EINVAL)),
        (Request::new(READ, 0, 1).with(1 << 15), Err(EINVAL)),
        (Request::new(READ, CAPACITY - 1, 1).with(FUA), Ok(vec![0])),
        (Request::new(FLUSH, 0, 0).with(FUA), Ok(vec![])),
        (Request::new(READ, CAPACITY, 0), Ok(vec![])),
        (Request::write(5, &[]), Ok(vec![])),
    ]
    .into_iter()
    .unzip();
    assert_eq!(export.client().pipeline(&batch), expected);
    assert!(rig.contents() == [0; CAPACITY]);
}

#[test]
fn the_disks_errors_reach_the_client() {
    let rig = Rig::new(FILE);
    let export = Export::new(&rig, "");
    let client = export.client();
    rig.servers.target.limit(Resource::Fsize, MIB as u64);
    assert_eq!(client.run(Request::write(0, &vec![1; 2 * MIB])), Err(ENOSPC));
    client.write(1, b"still");
    assert_eq!(client.read(1, 5).unwrap(), b"still");
    let file = File::options().write(true).open(rig.folder.path("disk.img")).unwrap();
    file.set_len(MIB as u64).unwrap();
    assert_eq!(client.read(0, 2 * MIB), Err(EIO));
    assert_eq!(client.run(Request::write(2 * MIB, b"part of a block")), Err(EIO));
}

#[test]
fn trims_and_zeroes_free_space_unless_asked_not_to() {
    let rig = Rig::new(FILE);
    let export = Export::new(&rig, "");
    let client = export.client();
    client.write(0, &noise(1, CAPACITY));
    for (request, mebibytes_left) in [
        (Request::new(WRITE_ZEROES, 0, 2 * MIB).with(NO_HOLE | FUA), 8),
        (Request::new(WRITE_ZEROES, 2 * MIB, 2 * MIB).with(FUA), 6),
        (Request::new(TRIM, 4 * MIB, 4 * MIB).with(FUA), 2),
    ] {
        client.run(request).unwrap();
        let sectors = rig.folder.path("disk.img").metadata().unwrap().blocks();
        assert_eq!((sectors + 1024) / 2048, mebibytes_left);
    }
    assert!(rig.contents() == [0; CAPACITY]);
}

#[test]
fn requests_may_arrive_a_byte_at_a_time() {
    let rig = Rig::new(MEMORY);
    let export = Export::new(&rig, "");
    let client = export.client();
    let batch = [Request::new(READ, 0, 1), Request::write(62, b"abc"), Request::new(READ, 1, 1)];
    for byte in batch.iter().enumerate().flat_map(|(cookie, it)| it.encode(cookie)) {
        client.0.send(&[byte]);
        thread::sleep(std::time::Duration::from_millis(1));
    }
    assert_eq!(client.receive(&batch), [Ok(vec![0]), Ok(vec![]), Ok(vec![0])]);
    assert_eq!(client.read(61, 5).unwrap(), b"\0abc\0");
}

#[test]
fn a_goodbye_waits_for_every_reply_and_garbage_for_none() {
    let rig = Rig::new(MEMORY);
    let export = Export::new(&rig, "");
    let [polite, rude] = [(); 2].map(|()| export.client());
    rude.0.send(&[0xAA; 28]);
    assert!(rude.0.is_closed());

    let batch = [Request::write(3, b"bye"), Request::new(READ, MIB, 4 * MIB)];
    polite.send(&batch);
    polite.send(&[Request::new(DISC, 0, 0)]);
    assert!(polite.receive(&batch).iter().all(Result::is_ok) && polite.0.is_closed());
    assert_eq!(export.client().read(3, 3).unwrap(), b"bye");
}
