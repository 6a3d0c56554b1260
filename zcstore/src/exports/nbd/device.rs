//! What clients are told of the volume.

use zcstore_client::Geometry;
use zcstore_protocol::control::shown_name;

use super::header::Extensions;

const HAS_FLAGS: u16 = 1 << 0;
const READ_ONLY: u16 = 1 << 1;
const SEND_FLUSH: u16 = 1 << 2;
const SEND_FUA: u16 = 1 << 3;
const SEND_TRIM: u16 = 1 << 5;
const SEND_WRITE_ZEROES: u16 = 1 << 6;
const SEND_DONT_FRAGMENT: u16 = 1 << 7;
const CAN_MULTI_CONN: u16 = 1 << 8;
const SEND_FAST_ZERO: u16 = 1 << 11;

#[derive(Clone, Debug)]
pub struct Device {
    /// The export has this name, and also the empty one.
    pub name: String,
    pub capacity: u64,
    pub read_only: bool,
    pub minimum_size: u32,
    pub preferred_size: u32,
}

impl Device {
    pub fn new(name: String, geometry: Geometry, minimum_size: u32) -> Self {
        let preferred_size = geometry.block_size.max(512).next_power_of_two() as u32;
        let Geometry { capacity, read_only, .. } = geometry;
        Self { name, capacity, read_only, minimum_size, preferred_size }
    }

    pub fn is_named(&self, name: &[u8]) -> bool {
        // `/etc/nbdtab` has no way to write the empty name.
        name.is_empty() || name == shown_name(&self.name).as_bytes()
    }

    pub fn size_and_flags(&self, extensions: Extensions) -> Vec<u8> {
        let changes = if self.read_only {
            READ_ONLY
        } else {
            SEND_FUA | SEND_TRIM | SEND_WRITE_ZEROES | SEND_FAST_ZERO
        };
        let reads = if extensions.structured_replies { SEND_DONT_FRAGMENT } else { 0 };
        // All connections share one queue, and a flush is the whole volume's.
        let flags = HAS_FLAGS | SEND_FLUSH | CAN_MULTI_CONN | changes | reads;
        [&self.capacity.to_be_bytes()[..], &flags.to_be_bytes()].concat()
    }
}
