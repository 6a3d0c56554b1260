//! Asking where a volume has holes.

use zcstore_client::{Cause, Disk, DiskFile, Request};
use zcstore_harness::{Backend, PATIENCE, Stack, Store, extents_of};

const K: u64 = 4096;

fn zero(disk: &Disk, request: Request) {
    let (mut queue, mut completions) = (disk.open_queue(1).unwrap(), Vec::new());
    queue.submit(request).unwrap();
    queue.wait(&mut completions, PATIENCE);
    completions.remove(0).result.unwrap();
}

pub fn extents_follow_writes_and_zeroes(backend: Backend) {
    let stack = Stack::new(backend);
    let disk = stack.open_disk();
    let (mut file, end) = (DiskFile::new(&disk).unwrap(), Stack::CAPACITY as u64);
    assert_eq!(extents_of(&disk, 0..end), []);
    // More runs than one answer has room for.
    let mut written = Vec::from_iter((0..200).map(|it| (4 * it + 1) * K..(4 * it + 3) * K));
    written.iter().for_each(|it| file.write_at(&[1; 2 * K as usize], it.start).unwrap());
    zero(&disk, Request::write_zeroes(K, 2 * K as usize).only_if_fast());
    written.remove(0);
    // Its last byte makes a page data.
    file.write_at(&[1], end - 1).unwrap();
    written.push(end - K..end);
    if backend.store == Store::Late {
        return assert_eq!(extents_of(&disk, 1..end), std::slice::from_ref(&(1..end)));
    }
    assert_eq!(extents_of(&disk, 0..end), written);
    assert_eq!(extents_of(&disk, 7 * K - 1..9 * K + 1), [7 * K - 1..7 * K, 9 * K..9 * K + 1]);
    assert_eq!(disk.extents(end, 0).unwrap(), []);
    assert_eq!(disk.extents(end - 1, 2).unwrap_err().cause(), Cause::Invalid);
    assert_eq!(disk.outages().reconnects, 0);
}

pub fn a_stuck_volume_is_all_data_and_keeps_its_connection(backend: Backend) {
    let (stack, volume) = Stack::late(backend);
    let disk = stack.open_disk();
    volume.set_stalled(true);
    assert_eq!(extents_of(&disk, 0..K), std::slice::from_ref(&(0..K)));
    // The late answer must not be taken for this one's.
    volume.set_stalled(false);
    assert_eq!(
        disk.extents(0, 3 * K)
            .unwrap()
            .iter()
            .map(|it| (it.length, it.is_hole))
            .collect::<Vec<_>>(),
        [(3 * K, true)]
    );
    assert_eq!(disk.outages().reconnects, 0);
}
