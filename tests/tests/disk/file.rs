//! A disk through `Read`, `Write` and `Seek`.

use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};

use zcstore_client::DiskFile;
use zcstore_harness::{Route, noise};
use zcstore_protocol::limits::MAX_REGIONS;

use crate::open;
use crate::rig::{CAPACITY, MEMORY, MIB, Rig};

fn it_moves_between_threads_and_ends_with_the_volume(route: Route) {
    let (rig, data) = (Rig::on(route, MEMORY), noise(1, 3 * MIB + 1));
    let disk = open(rig.options());
    let mut file = DiskFile::new(&disk).unwrap();
    let start = file.seek(SeekFrom::End(-(data.len() as i64))).unwrap();
    assert_eq!(start as usize, CAPACITY - data.len());
    std::thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut &data[..], &mut file).unwrap());
    });
    assert_eq!(file.write_all(b"x").unwrap_err().kind(), ErrorKind::WriteZero);
    assert!(!disk.is_flushed());
    file.flush().unwrap();
    assert!(disk.is_flushed());

    let mut found = Vec::new();
    file.seek(SeekFrom::Current(-(data.len() as i64))).unwrap();
    file.read_to_end(&mut found).unwrap();
    assert!(found == data && rig.contents()[start as usize..] == data);
    assert_eq!(file.seek(SeekFrom::Current(i64::MIN)).unwrap_err().kind(), ErrorKind::InvalidInput);
    file.seek(SeekFrom::Start(u64::MAX)).unwrap();
    assert_eq!(file.read(&mut [0]).unwrap(), 0);
}

fn a_handle_that_is_dropped_gives_its_memory_back(route: Route) {
    let rig = Rig::on(route, MEMORY);
    let disk = open(rig.options());
    for round in 0..=MAX_REGIONS as u64 {
        DiskFile::new(&disk).unwrap().write_at(&[1], round).unwrap();
    }
    assert_eq!(rig.contents()[..=MAX_REGIONS], [1; MAX_REGIONS + 1]);
}

zcstore_harness::both_ways!(
    Shm,
    Tcp,
    [
        it_moves_between_threads_and_ends_with_the_volume,
        a_handle_that_is_dropped_gives_its_memory_back,
    ]
);
