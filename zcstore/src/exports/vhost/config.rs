//! What the guest is told of its disk: feature bits, and the configuration space.

use std::str::FromStr;

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_MQ,
    VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_TOPOLOGY, VIRTIO_BLK_F_WRITE_ZEROES,
    VIRTIO_BLK_ID_BYTES,
};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use zcstore_client::Geometry;
use zerocopy::{Immutable, IntoBytes};

use super::request::{MAX_DISCARD_SECTORS, SECTOR_BYTES};

/// A chain must fit its queue, and QEMU's has 128 entries by default. Header and status take two.
const OFFERED_SEGMENTS: u32 = 126;

#[derive(Clone, Copy)]
pub struct DeviceConfig {
    pub queues: u16,
    pub logical_block_size: u32,
    pub serial: Serial,
}

/// Padded with zeros.
#[derive(Clone, Copy, Debug)]
pub struct Serial(pub [u8; VIRTIO_BLK_ID_BYTES as usize]);

/// Virtio's feature bits.
#[derive(Clone, Copy, Default)]
pub struct Features(pub u64);

/// `struct virtio_blk_config`, up to the last field that we use.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Space {
    capacity: u64,
    size_max: u32,
    seg_max: u32,
    geometry: [u8; 4],
    blk_size: u32,
    physical_block_exp: u8,
    alignment_offset: u8,
    min_io_size: u16,
    opt_io_size: u32,
    writeback: u8,
    unused: u8,
    num_queues: u16,
    max_discard_sectors: u32,
    max_discard_seg: u32,
    discard_sector_alignment: u32,
    max_write_zeroes_sectors: u32,
    max_write_zeroes_seg: u32,
    write_zeroes_may_unmap: u8,
}

impl Features {
    pub fn offered(geometry: &Geometry) -> Self {
        let always = [
            VIRTIO_F_VERSION_1,
            VIRTIO_RING_F_INDIRECT_DESC,
            VIRTIO_RING_F_EVENT_IDX,
            VIRTIO_BLK_F_SEG_MAX,
            VIRTIO_BLK_F_BLK_SIZE,
            VIRTIO_BLK_F_TOPOLOGY,
            VIRTIO_BLK_F_FLUSH,
            VIRTIO_BLK_F_MQ,
        ];
        let changes: &[_] = match geometry.read_only {
            true => &[VIRTIO_BLK_F_RO],
            false => &[VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_WRITE_ZEROES],
        };
        Self(always.iter().chain(changes).map(|bit| 1 << bit).sum())
    }

    pub fn has(self, bit: u32) -> bool {
        self.0 & 1 << bit != 0
    }
}

impl DeviceConfig {
    /// The start of the configuration space. The rest is zeros.
    pub fn space(&self, geometry: &Geometry) -> Vec<u8> {
        let logical = self.logical_block_size;
        // A memory volume's block size need not be a power of two.
        let physical = (1 << geometry.block_size.trailing_zeros().min(16)).max(logical);
        let space = Space {
            capacity: (geometry.capacity - geometry.capacity % u64::from(logical)) / SECTOR_BYTES,
            seg_max: OFFERED_SEGMENTS,
            blk_size: logical,
            physical_block_exp: (physical / logical).ilog2() as u8,
            min_io_size: (physical / logical) as u16,
            writeback: 1,
            num_queues: self.queues,
            max_discard_sectors: MAX_DISCARD_SECTORS,
            max_discard_seg: 1,
            discard_sector_alignment: physical / SECTOR_BYTES as u32,
            max_write_zeroes_sectors: MAX_DISCARD_SECTORS,
            max_write_zeroes_seg: 1,
            write_zeroes_may_unmap: 1,
            ..Space::default()
        };
        space.as_bytes().into()
    }
}

impl Serial {
    pub fn of_volume(name: &str) -> Self {
        let mut bytes = Self::shorten(name).into_bytes().into_iter();
        Self(std::array::from_fn(|_| bytes.next().unwrap_or(0)))
    }

    /// As much of `name` as one can hold. Guests mount by it, so this must never change.
    pub fn shorten(name: &str) -> String {
        name.bytes()
            .filter(is_printable)
            .take(VIRTIO_BLK_ID_BYTES as usize)
            .map(char::from)
            .collect()
    }
}

impl FromStr for Serial {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > VIRTIO_BLK_ID_BYTES as usize || !text.as_bytes().iter().all(is_printable) {
            return Err(format!(
                "a serial number has up to {VIRTIO_BLK_ID_BYTES} printable ASCII characters"
            ));
        }
        Ok(Self::of_volume(text))
    }
}

fn is_printable(byte: &u8) -> bool {
    (b' '..=b'~').contains(byte)
}
