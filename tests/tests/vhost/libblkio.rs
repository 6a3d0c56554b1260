//! libblkio's Rust core, which is somebody else's driver and front end.

use std::mem::MaybeUninit;
use std::ops::Range;

use blkio::{Blkio, Blkioq, MemoryRegion, ReqFlags};
use rustix::fs::MemfdFlags;
use zcstore_harness::{PATIENCE, Route, Wire};
use zcstore_os::{Memory, MemoryFile};

use crate::rig::{CAPACITY, FILE, MEMORY};
use crate::vm::Export;

const SECTOR: usize = 512;

/// Requests at a time. Each has a stripe of the volume, and sectors all over the memory.
const DEPTH: usize = 4;
const MOST_SEGMENTS: usize = 126;
const STRIPE_BYTES: usize = 2 * MOST_SEGMENTS * SECTOR;
const MEMORY_BYTES: usize = 1 << 20;

struct Client {
    queue: Blkioq,
    memory: Memory,
    _blkio: Blkio,
    _file: std::sync::Arc<std::fs::File>,
}

impl Client {
    fn connect(export: &Export) -> Self {
        let mut blkio = Blkio::new("virtio-blk-vhost-user").unwrap();
        blkio.set_str("path", export.socket().to_str().unwrap()).unwrap();
        blkio.connect().unwrap();
        assert_eq!(blkio.get_u64("capacity").unwrap(), CAPACITY as u64);
        assert_eq!(blkio.get_i32("max-segments").unwrap(), MOST_SEGMENTS as i32);
        blkio.set_i32("queue-size", 1024).unwrap();
        let queue = blkio.start().unwrap().queues.remove(0);

        let file = zcstore_harness::virtio::Ram::memfd(MemfdFlags::empty(), MEMORY_BYTES as u64);
        let whole = MemoryFile::borrow(file.try_clone().unwrap().into(), 0, MEMORY_BYTES as u64);
        let memory = Memory::shared(&whole.unwrap()).unwrap();
        let (addr, fd) =
            (memory.as_ptr().expose_provenance(), std::os::fd::AsRawFd::as_raw_fd(&file));
        blkio
            .map_mem_region(&MemoryRegion {
                addr,
                iova: 0,
                len: MEMORY_BYTES,
                fd,
                fd_offset: 0,
                flags: 0,
            })
            .unwrap();
        Self { queue, memory, _blkio: blkio, _file: file }
    }

    fn sector(&self, index: usize) -> zcstore_os::Span<'_> {
        self.memory.span((index * SECTOR) as u64, SECTOR).unwrap()
    }

    /// Asserts that `count` requests succeed.
    #[allow(unsafe_code, reason = "libblkio hands its completions over uninitialised")]
    fn complete(&mut self, count: usize) {
        let (mut completions, mut timeout) =
            (Vec::from_iter((0..count).map(|_| MaybeUninit::uninit())), PATIENCE);
        assert_eq!(
            self.queue.do_io(&mut completions, count, Some(&mut timeout), None).unwrap(),
            count
        );
        // SAFETY: it has filled as many as it said.
        assert!(completions.iter().all(|it| unsafe { it.assume_init_ref() }.ret == 0));
    }
}

/// A read or a write in flight.
struct Transfer {
    is_read: bool,
    range: Range<usize>,
    sectors: Vec<usize>,
    _vectors: Vec<libc::iovec>,
}

fn scattered_sectors_match_a_model(route: Route) {
    for (seed, volume) in (0..).zip([MEMORY, FILE, &format!("{FILE} --block-size 512")]) {
        let export = Export::new(route, volume, "");
        let (mut client, mut rng) = (Client::connect(&export), fastrand::Rng::with_seed(seed));
        let (mut model, mut places) =
            (vec![0; DEPTH * STRIPE_BYTES], Vec::from_iter(0..MEMORY_BYTES / SECTOR));
        for _ in 0..if zcstore_harness::is_guest() { 15 } else { 100 } {
            rng.shuffle(&mut places);
            let transfers = Vec::from_iter(
                (0..DEPTH).zip(places.chunks(MOST_SEGMENTS)).filter_map(|(stripe, places)| {
                    let (count, start) = (
                        rng.usize(1..=MOST_SEGMENTS),
                        stripe * STRIPE_BYTES + rng.usize(..MOST_SEGMENTS) * SECTOR,
                    );
                    submit(
                        &mut client,
                        &mut model,
                        &mut rng,
                        start..start + count * SECTOR,
                        &places[..count],
                    )
                }),
            );
            client.complete(DEPTH);
            for Transfer { range, sectors, .. } in transfers.into_iter().filter(|it| it.is_read) {
                let mut found = vec![0; range.len()];
                sectors
                    .into_iter()
                    .zip(found.chunks_mut(SECTOR))
                    .for_each(|(index, part)| client.sector(index).read(part));
                assert!(found == model[range], "seed {seed}");
            }
        }
        // Only the volume of 4 KiB blocks needs copies.
        assert_eq!(export.counter("copied_requests") > 0, volume == FILE);
    }
}

fn submit(
    client: &mut Client,
    model: &mut [u8],
    rng: &mut fastrand::Rng,
    range: Range<usize>,
    sectors: &[usize],
) -> Option<Transfer> {
    let (start, flags, choice) = (range.start as u64, ReqFlags::empty(), rng.usize(..10));
    let vector =
        |&index| libc::iovec { iov_base: client.sector(index).as_ptr().cast(), iov_len: SECTOR };
    let vectors = Vec::from_iter(sectors.iter().map(vector));
    match choice {
        0 => client.queue.flush(0, flags),
        1 => {
            model[range.clone()].fill(0);
            client.queue.write_zeroes(start, range.len() as u64, 0, flags);
        }
        2..6 => {
            rng.fill(&mut model[range.clone()]);
            sectors
                .iter()
                .zip(model[range.clone()].chunks(SECTOR))
                .for_each(|(&index, part)| client.sector(index).write(part));
            client.queue.writev(start, vectors.as_ptr(), vectors.len() as u32, 0, flags);
        }
        _ => client.queue.readv(start, vectors.as_ptr(), vectors.len() as u32, 0, flags),
    }
    (choice >= 2).then(|| Transfer {
        is_read: choice >= 6,
        range,
        sectors: sectors.into(),
        _vectors: vectors,
    })
}

crate::on_fabrics!([scattered_sectors_match_a_model]);
